"""Scores an svmlight file of any size with a released model, and gives the result as CSV."""

import collections
import concurrent.futures
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from program_logic import errors
from program_logic.data.svmlight import streaming
from program_logic.models.released import csv_rows, model_files

# With many classes, a batch's output is far larger than its text.
_MOST_CELLS = 2**21


class Predictor:
    """A released model, loaded once."""

    def __init__(self, model_dir: str | os.PathLike) -> None:
        record, graph = model_files.read_record(model_dir), model_files.load_graph(model_dir)

        def score(lines: tf.Tensor, numbers: tf.Tensor) -> tuple[tf.Tensor, ...]:
            result = graph.score_lines(lines)
            numbers = numbers[: tf.shape(result["outputs"]["scores"])[0]]  # After a fault there may be no rows.
            logged = [result["logged"][name] for name in record.logged]
            return csv_rows.rows(record.spec, numbers, result["outputs"], logged), *result["fault"]

        self._header = csv_rows.header(record.spec, itertools.chain(*record.logged.values()))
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
