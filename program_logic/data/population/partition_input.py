"""One large file's rows, validated, with the keys that a partition can go by: label, query and comment field."""

import codecs
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from program_logic import errors
from program_logic.data.features import feature_config, fields
from program_logic.data.svmlight import decoding, streaming

# What to do about high or repeated indices is for training to decide.
_LENIENT = decoding.DecodeOptions(max_index=None, repeated_indices="last")
_BEFORE_THE_PAIRS = re.compile(rb"(?:[^\w.+,:#-]*[\w.+,-]+(?![\w.+,:-]))*")  # Words with no colon after them.


class Keyed(NamedTuple):
    """A batch of rows."""

    path: str
    lines: list[bytes]  # As written, each with a line end.
    numbers: list[int]
    labels: np.ndarray  # Each row's first label, or 0 if it has none.
    qids: list[bytes]
    fields: list[bytes]

    def refuse(self, bad: Sequence[bool] | np.ndarray, cause: str) -> None:
        """Raises for the first row that `bad` marks, if any."""
        if np.any(bad):
            raise errors.DataError(f"{self.path}:{self.numbers[np.argmax(bad)]}: {cause}")


def read_keyed(path: str, field: str | None = None) -> Iterator[Keyed]:
    """The rows of `path`. Each must have the comment field `field`, if that is given."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def keys(lines: tf.Tensor) -> tuple[decoding.Fault, tf.Tensor, tf.Tensor, tf.Tensor]:
        rows, fault = decoding.decode_lines(lines, _LENIENT)
        values = tf.zeros([0], tf.string)
        if field:
            feature = feature_config.Feature(field, field, field, dtype="string", default_value="", required=True)
            found, field_fault = fields.read([feature], rows.qids, rows.comments, rows.lines)
            values, fault = found[field], decoding.first_fault(fault, field_fault)
        return fault, fields.firsts(rows.labels, rows.label_counts), rows.qids, values

    for lines, numbers in streaming.row_batches(path):
        fault, labels, qids, values = keys(tf.constant(np.array(lines, object)))
        if cause := fault.cause.numpy():
            raise errors.DataError(f"{path}:{numbers[int(fault.line) - 1]}: {cause.decode()}")
        lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
        if not lines[-1].endswith((b"\n", b"\r")):
            lines[-1] += b"\n"
        batch = Keyed(path, lines, numbers, labels.numpy(), qids.numpy().tolist(), values.numpy().tolist())
        # Bytes that are not UTF-8 all read as this character, which would merge different clients.
        batch.refuse(["\ufffd".encode() in value for value in batch.fields], f"the field {field} is not UTF-8 text")
        yield batch


def with_queries(batches: Iterator[Keyed], query_file: str) -> Iterator[Keyed]:
    """Groups rows as LightGBM's side file says. A client's file must stand alone, so each row gains `qid:N`."""
    qids = itertools.chain.from_iterable(
        itertools.repeat(b"%d" % query, size) for query, size in enumerate(_group_sizes(query_file), 1)
    )
    for batch in batches:
        batch.refuse([bool(qid) for qid in batch.qids], f"the row has a qid already, so do without {query_file}")
        found = list(itertools.islice(qids, len(batch.lines)))
        batch.refuse(np.arange(len(batch.lines)) >= len(found), f"the groups in {query_file} end before this row")
        yield batch._replace(qids=found, lines=list(map(_with_qid, batch.lines, found)))
    if next(qids, None):
        raise errors.DataError(f"{query_file}: its groups add up to more rows than the data has")


def _with_qid(line: bytes, qid: bytes) -> bytes:
    return _BEFORE_THE_PAIRS.sub(lambda labels: labels[0] + b" qid:%s" % qid + b" " * (not labels[0]), line, count=1)


def _group_sizes(path: str) -> Iterator[int]:
    for batch in streaming.row_batches(path):
        for line, number in zip(*batch, strict=True):
            size = re.fullmatch(rb"\s*(\d{1,15})(?:\.0*)?\s*", line.removeprefix(codecs.BOM_UTF8))
            if not size:
                raise errors.DataError(f"{path}:{number}: expected one whole number, the count of a query's rows")
            yield int(size[1])
