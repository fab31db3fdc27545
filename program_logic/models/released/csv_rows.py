"""Predictions as CSV text. It is formatted in the graph, where it runs on all cores at once."""

import csv
import io
import re
from collections.abc import Iterable

import tensorflow as tf

from program_logic.models.model import ModelSpec

# How text begins if a spreadsheet would run it as a formula. It gets an apostrophe before it, and so does text that
# begins with one, so that the change can be undone.
_FORMULA, _DEFUSED = r"^([\t\r']|\s*[-=+@])", r"'\1"
_ONE_SCORE = ("regression", "ranking")


def header(spec: ModelSpec, logged_names: Iterable[str]) -> bytes:
    scores = ["score"] if spec.task in _ONE_SCORE else [f"score_{label}" for label in _labels(spec)]
    line = io.StringIO()
    names = ["line", "prediction", *scores, *(re.sub(_FORMULA, _DEFUSED, name) for name in logged_names)]
    csv.writer(line, lineterminator="\n").writerow(names)
    return line.getvalue().encode()


def rows(spec: ModelSpec, lines: tf.Tensor, outputs: dict[str, tf.Tensor], logged: Iterable[tf.Tensor]) -> tf.Tensor:
    """string[]: a row for each of `lines`, int64[n]. Each of `logged` is [n] or [n, columns]."""
    # Nine digits tell any two float32 apart.
    scores = _joined(_digits(outputs["scores"], 9 if outputs["scores"].dtype == tf.float32 else 15))
    if spec.task in _ONE_SCORE:
        prediction = scores
    elif spec.task == "multilabel":
        chosen = tf.where(outputs["prediction"] > 0, tf.constant([f"{label} " for label in _labels(spec)]), "")
        prediction = tf.strings.strip(tf.strings.reduce_join(chosen, axis=1))
    else:
        known = tf.constant(spec.labels, tf.float64)
        prediction = tf.gather(_labels(spec), tf.searchsorted(known, outputs["prediction"]))
    cells = [tf.strings.as_string(lines), prediction, scores, *(_joined(_as_written(values)) for values in logged)]
    return tf.strings.reduce_join(tf.concat([tf.strings.join(cells, ","), [""]], 0), separator="\n")


def _labels(spec: ModelSpec) -> list[str]:
    return [repr(label).removesuffix(".0") for label in spec.labels]


def _as_written(values: tf.Tensor) -> tf.Tensor:
    if values.dtype == tf.string:
        defused = tf.strings.regex_replace(values, _FORMULA, _DEFUSED, replace_global=False)
        return tf.strings.join(['"', tf.strings.regex_replace(defused, '"', '""'), '"'])
    if values.dtype.is_integer:
        return tf.strings.as_string(values)
    short = _digits(values, 7)  # 0.1, not 0.100000001.
    return tf.where(tf.equal(tf.strings.to_number(short), values), short, _digits(values, 9))


def _digits(values: tf.Tensor, count: int) -> tf.Tensor:
    return tf.strings.as_string(values, precision=count, shortest=True)


def _joined(cells: tf.Tensor) -> tf.Tensor:
    return tf.strings.reduce_join(cells, axis=1, separator=",") if cells.shape.rank == 2 else cells
