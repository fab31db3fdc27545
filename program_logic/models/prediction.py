"""Scores an svmlight file of any size with a released model, and gives the result as CSV."""

import collections
import concurrent.futures
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import tensorflow as tf

from program_logic import errors
from program_logic.data import decoding, files, grammar, limits
from program_logic.models import csv_rows, released

# A little under a piece of the decoder's, so that a chunk with its last line is usually one piece.
_CHUNK_BYTES = decoding.PIECE_BYTES - 2**14


class Predictor:
    """A released model, loaded once."""

    def __init__(self, model_dir: str | os.PathLike) -> None:
        self._record = released.read_record(model_dir)
        self._graph = released.load_graph(model_dir)
        self._score = tf.function(self._score_chunk, autograph=False).get_concrete_function(
            tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.int64)
        )

    def write_csv(self, path: str, write: Callable[[bytes], Any]) -> int:
        """Hands `write` the header, then a row for each example of the file, in order. Returns how many."""
        write(csv_rows.header(self._record.spec, itertools.chain(*self._record.logged.values())))
        threads = len(os.sched_getaffinity(0))
        rows = 0
        with files.open_stream(path) as stream, concurrent.futures.ThreadPoolExecutor(threads) as pool:
            chunks = _Chunks(stream)
            for text, count, fault in _in_order(pool, self._run, chunks, ahead=2 * threads):
                if fault.cause:
                    raise errors.DataError(os.fsdecode(decoding.describe_fault(os.fsencode(path), fault).numpy()))
                write(text)
                rows += count
        if chunks.declared_rows is not None and not rows <= chunks.declared_rows <= chunks.lines - 1:
            raise errors.DataError(f"{path}:1: {grammar.WRONG_COUNT}")
        return rows

    def _run(self, chunk: bytes, lines_before: int) -> tuple[bytes, int, decoding.Fault]:
        text, count, fault = self._score(tf.constant(chunk), tf.constant(lines_before, tf.int64))
        return text.numpy(), int(count), decoding.Fault(fault.line.numpy(), fault.cause.numpy())

    def _score_chunk(self, chunk: tf.Tensor, lines_before: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, decoding.Fault]:
        # A chunk opens with a line end, so that no row can pass for a count header: its first row is on line 2.
        shift = lines_before - 1

        def each(rows: decoding.Rows) -> tuple[tuple[tf.Tensor, tf.Tensor], decoding.Fault]:
            result = self._graph.score_rows(*released.scored_parts(rows))
            logged = [result["logged"][name] for name in self._record.logged]
            text = csv_rows.rows(self._record.spec, rows.lines + shift, result["outputs"], logged)
            return (text[None], tf.shape(rows.lines)), decoding.Fault(*result["fault"])

        options = decoding.DecodeOptions(None, self._record.features["repeated_indices"])
        (texts, counts), fault = decoding.decode_text(chunk, options, each)
        return tf.strings.reduce_join(texts), tf.reduce_sum(counts), fault._replace(line=fault.line + shift)


class _Chunks:
    """A stream as (whole lines after one line end, the number of lines before them), less its count header."""

    def __init__(self, stream: BinaryIO) -> None:
        # Latin-1 maps bytes to characters one to one: the wrapper only finds the line ends, of any kind.
        self._text = io.TextIOWrapper(stream, "latin-1")
        self.declared_rows: int | None = None
        self.lines = 0

    def __iter__(self) -> Iterator[tuple[bytes, int]]:
        while text := self._text.read(_CHUNK_BYTES):
            chunk = f"\n{text}{self._text.readline(limits.MAX_LINE_BYTES + 1)}".encode("latin-1")
            if not self.lines and (header := re.match(f"\n{grammar.COUNT_HEADER}(?=\n|$)", _opening(chunk), re.ASCII)):
                self.declared_rows = int(header[1])
                chunk = b"\n" + chunk[len(header[0].encode()) :]
            yield chunk, self.lines
            self.lines += chunk.count(b"\n") - chunk.endswith(b"\n")


def _opening(chunk: bytes) -> str:
    return chunk[:256].decode(errors="replace")


def _in_order(pool: concurrent.futures.Executor, function: Callable, jobs: Iterable, ahead: int) -> Iterator[Any]:
    """Like `pool.map`, which would read all of `jobs` at once."""
    pending: collections.deque[concurrent.futures.Future] = collections.deque()
    for job in jobs:
        pending.append(pool.submit(function, *job))
        if len(pending) > ahead:
            yield pending.popleft().result()
    for future in pending:
        yield future.result()
