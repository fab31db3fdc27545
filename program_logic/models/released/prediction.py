"""Scores files of any size with a released model, and gives the result as CSV."""

import collections
import concurrent.futures
import csv
import io
import itertools
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from program_logic import errors
from program_logic.data.population import listing
from program_logic.data.svmlight import files, side_files, streaming
from program_logic.models.model import ModelSpec
from program_logic.models.released import label_column, model_files

# With many classes, a batch's output is far larger than its text.
_MOST_CELLS = 2**21
# How text begins if a spreadsheet would run it as a formula. It gets an apostrophe before it, and so does text that
# begins with one, so that the change can be undone.
_FORMULA, _DEFUSED = r"^([\t\r']|\s*[-=+@])", r"'\1"
_ONE_SCORE = ("regression", "ranking")
_QID = r"^(?:[^#]*?qid:[ \t]*([^\s:#\xa0]+))?\C*"


class _Scored(NamedTuple):
    """A batch of rows. Each field is a tensor with an element for each."""

    rows: Any  # CSV, without the line end.
    scores: Any  # The first score, by which a ranking goes.
    qids: Any  # Only for ranking.


def as_text(cell: str) -> str:
    """`cell` as a CSV file must hold it for a spreadsheet not to run it."""
    return re.sub(_FORMULA, _DEFUSED, cell)


class Predictor:
    """A released model, loaded once.

    Args:
      model_dir: The model's folder.
      weighted_labels: Whether rows begin with `LABEL:WEIGHT`. By default as in training, if the file can be so.

    Raises:
      UserError: If the model is absent or damaged.
    """

    def __init__(self, model_dir: str | os.PathLike, weighted_labels: bool | None = None) -> None:
        record, graph = model_files.read_record(model_dir), model_files.load_graph(model_dir)
        self._record, self._weighted_labels = record, weighted_labels
        self._graph = graph  # It owns the weights.
        self._ranks = record.spec.task == "ranking"
        self._names = _csv_names(record.spec, itertools.chain(*record.logged.values()))
        self._most_rows = max(1, _MOST_CELLS // len(self._names))

        def score(lines: tf.Tensor, numbers: tf.Tensor, weighted: tf.Tensor) -> tuple[_Scored, Any]:
            result = graph.score_lines(label_column.neutralise(lines, weighted))
            scores, logged = result["outputs"]["scores"], [result["logged"][name] for name in record.logged]
            numbers = numbers[: tf.shape(scores)[0]]  # After a fault there may be no rows.
            qids = tf.strings.regex_replace(lines, _QID, r"\1", replace_global=False) if self._ranks else ()
            return _Scored(_csv_rows(record.spec, numbers, result["outputs"], logged), scores[:, 0], qids), result[
                "fault"
            ]

        self._score = tf.function(score, autograph=False).get_concrete_function(
            tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int64), tf.TensorSpec([], tf.bool)
        )

    def write_csv(self, path: str, write: Callable[[bytes], Any]) -> int:
        """Hands `write` the header, then a row for each example, in order. Returns how many.

        `path` is a file, or a folder of them. Raises `DataError` for a bad line, by when some rows may be written.
        """
        named = {each.id: each.path for each in listing.list_clients(path)} if os.path.isdir(path) else {"": path}
        added = [name for name in ("qid", "rank") if self._ranks and (name == "rank" or name not in self._names)]
        if self._ranks and "rank" in self._names:  # A logged feature has that name.
            added[-1] = "predicted_rank"
        write(_csv_line(["file"] * os.path.isdir(path) + self._names + added))
        count = 0
        for name, file in named.items():
            batches = self._score_lines(file)
            prefix = _as_written(tf.constant(os.fsencode(name))) + "," if name else ""
            for rows in _ranked(batches, "qid" in added) if self._ranks else (batch.rows for batch in batches):
                write(tf.strings.reduce_join(tf.strings.join([prefix, rows, "\n"])).numpy())
                count += len(rows)
        return count

    def _score_lines(self, path: str) -> Iterator[_Scored]:
        batches = _batches(path, self._most_rows)
        first = list(itertools.islice(batches, 1))
        weighted = tf.constant(bool(first) and self._is_weighted(path, first[0].lines))

        def score(batch: streaming.Batch) -> _Scored:
            tensors = tf.constant(batch.lines, tf.string), tf.constant(np.array(batch.numbers, np.int64))
            scored, (position, cause) = self._score(*tensors, weighted)
            if cause.numpy():
                raise errors.DataError(f"{path}:{batch.numbers[int(position) - 1]}: {cause.numpy().decode()}")
            return scored

        scored = _map_in_order(score, itertools.chain(first, batches))
        groups = self._ranks and files.side_files(path)[0]
        return _with_groups(scored, side_files.load(groups, None), path) if groups else scored

    def _is_weighted(self, path: str, lines: list[bytes]) -> bool:
        if self._weighted_labels is not None:
            return self._weighted_labels
        trained = self._record.features.get("weighted_labels", False)
        if label_column.begins_with_weights(lines, self._record.spec.labels) == (not trained):
            seen = "a feature, where training had LABEL:WEIGHT" if trained else "LABEL:WEIGHT, and not with a feature"
            raise errors.DataError(
                f"{path}: its rows seem to begin with {seen}. Give `weighted_labels` if that word is LABEL:WEIGHT, "
                "or `weighted_labels=false` if it is a feature."
            )
        return trained


def _with_groups(batches: Iterable[_Scored], sides: side_files.SideFiles, path: str) -> Iterator[_Scored]:
    """A row without a qid gets the number of its group, from 1."""
    done = 0
    for batch in batches:
        groups = sides.queries_of(np.arange(done, done := done + len(batch.rows))) + 1
        yield batch._replace(qids=tf.where(tf.equal(batch.qids, ""), tf.strings.as_string(groups), batch.qids))
    sides.require_fit(path, done)


def _ranked(batches: Iterable[_Scored], with_qids: bool) -> Iterator[tf.Tensor]:
    """Each row with its place in its query. A query's rows may lie apart, so all wait in a temporary file."""
    numbers: dict[bytes, int] = collections.defaultdict(itertools.count().__next__)
    queries, scores = [], []
    with tempfile.TemporaryFile() as waiting:
        for batch in batches:
            queries.append(np.array([numbers[qid] for qid in batch.qids.numpy()]))
            scores.append(batch.scores.numpy())
            pickle.dump((batch.rows + "," + _as_written(batch.qids) if with_qids else batch.rows).numpy(), waiting)
        if not queries:
            return
        query = np.concatenate(queries)
        order, ranks = np.lexsort((-np.concatenate(scores), query)), np.empty_like(query)
        ranks[order] = np.arange(len(order)) - np.searchsorted(query[order], query[order]) + 1
        waiting.seek(0)
        for part in np.split(ranks, np.cumsum([len(each) for each in queries])[:-1]):
            yield tf.strings.join([pickle.load(waiting), tf.strings.as_string(part)], ",")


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


def _csv_names(spec: ModelSpec, logged_names: Iterable[str]) -> list[str]:
    scores = ["score"] if spec.task in _ONE_SCORE else [f"score_{label}" for label in _labels(spec)]
    return ["line", "prediction", *scores, *logged_names]


def _csv_line(names: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(map(as_text, names))
    return line.getvalue().encode()


def _csv_rows(
    spec: ModelSpec, lines: tf.Tensor, outputs: dict[str, tf.Tensor], logged: Iterable[tf.Tensor]
) -> tf.Tensor:
    """string[n], formatted in the graph so that it uses all cores. Each of `logged` is [n] or [n, columns]."""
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
    return tf.strings.join(cells, ",")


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
