"""Scores an svmlight file of any size with a released model, and gives the result as CSV."""

import collections
import concurrent.futures
import csv
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from program_logic import errors
from program_logic.data.svmlight import streaming
from program_logic.models.model import ModelSpec
from program_logic.models.released import model_files

# With many classes, a batch's output is far larger than its text.
_MOST_CELLS = 2**21
# How text begins if a spreadsheet would run it as a formula. It gets an apostrophe before it, and so does text that
# begins with one, so that the change can be undone.
_FORMULA, _DEFUSED = r"^([\t\r']|\s*[-=+@])", r"'\1"
_ONE_SCORE = ("regression", "ranking")


class Predictor:
    """A released model, loaded once."""

    def __init__(self, model_dir: str | os.PathLike) -> None:
        record, graph = model_files.read_record(model_dir), model_files.load_graph(model_dir)

        def score(lines: tf.Tensor, numbers: tf.Tensor) -> tuple[tf.Tensor, ...]:
            result = graph.score_lines(lines)
            numbers = numbers[: tf.shape(result["outputs"]["scores"])[0]]  # After a fault there may be no rows.
            logged = [result["logged"][name] for name in record.logged]
            return _csv_rows(record.spec, numbers, result["outputs"], logged), *result["fault"]

        self._header = _csv_header(record.spec, itertools.chain(*record.logged.values()))
        self._most_rows = max(1, _MOST_CELLS // self._header.count(b","))
        self._graph = graph  # It owns the weights.
        self._score = tf.function(score, autograph=False).get_concrete_function(
            tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int64)
        )

    def write_csv(self, path: str, write: Callable[[bytes], Any]) -> int:
        """Hands `write` the header, then a row for each example of the file, in order. Returns how many."""

        def score(batch: streaming.Batch) -> tuple[bytes, int]:
            tensors = tf.constant(batch.lines, tf.string), tf.constant(np.array(batch.numbers, np.int64))
            text, position, cause = (value.numpy() for value in self._score(*tensors))
            if cause:
                raise errors.DataError(f"{path}:{batch.numbers[position - 1]}: {cause.decode()}")
            return text, len(batch.lines)

        write(self._header)
        rows = 0
        for text, count in _map_in_order(score, _batches(path, self._most_rows)):
            write(text)
            rows += count
        return rows


def _batches(path: str, most_rows: int) -> Iterator[streaming.Batch]:
    for lines, numbers in streaming.row_batches(path):
        for start in range(0, len(lines), most_rows):
            yield streaming.Batch(lines[start : start + most_rows], numbers[start : start + most_rows])


def _map_in_order(function: Callable, jobs: Iterable) -> Iterator:
    """On all cores. `Executor.map` would read all of `jobs` at once."""
    threads = len(os.sched_getaffinity(0))
    pending: collections.deque[concurrent.futures.Future] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pending.append(pool.submit(function, job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _csv_header(spec: ModelSpec, logged_names: Iterable[str]) -> bytes:
    scores = ["score"] if spec.task in _ONE_SCORE else [f"score_{label}" for label in _labels(spec)]
    line = io.StringIO()
    names = ["line", "prediction", *scores, *(re.sub(_FORMULA, _DEFUSED, name) for name in logged_names)]
    csv.writer(line, lineterminator="\n").writerow(names)
    return line.getvalue().encode()


def _csv_rows(
    spec: ModelSpec, lines: tf.Tensor, outputs: dict[str, tf.Tensor], logged: Iterable[tf.Tensor]
) -> tf.Tensor:
    """CSV text, formatted in the graph so that it uses all cores. Each of `logged` is [n] or [n, columns]."""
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
