"""svmlight lines or files as a `SparseTensor` and labels, eagerly or in any graph.

An index is the column it names, so `x` has `num_features + 1` columns. Bad data raises `errors.DataError` when run
eagerly, and `tf.errors.InvalidArgumentError` in a graph; both say `PATH:LINE: cause`.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from program_logic import errors
from program_logic.data import segments
from program_logic.data.svmlight import decoding, files
from program_logic.data.svmlight.decoding import DecodeOptions, Fault, Rows

_Examples = dict[str, Any]
_Parts = tuple[tf.Tensor, ...]


def decode_libsvm(
    lines: tf.Tensor | str | bytes | Sequence[str | bytes],
    num_features: int,
    multilabel: bool = False,
    repeated_indices: str = "error",
) -> _Examples:
    """Decodes one line, or a vector of them, into a row each.

    Args:
      lines: string[] or string[rows].
      num_features: The highest index allowed.
      multilabel: Whether a row has a list of labels, possibly empty, and not exactly one.
      repeated_indices: What an index that occurs twice in a row means: "error", "sum" or "last".

    Returns:
      `{"x": SparseTensor float32[rows, num_features + 1], "y": float64[rows]}`; a multilabel `y` is ragged.
    """
    decode = _line_decoder(DecodeOptions(int(num_features), repeated_indices), multilabel)
    parts, fault = decode(tf.reshape(tf.convert_to_tensor(lines, tf.string), [-1]))
    return _examples(_checked("lines", parts, fault), num_features, multilabel)


def read_svmlight(
    path: tf.Tensor | str | os.PathLike, num_features: int, multilabel: bool = False, repeated_indices: str = "error"
) -> _Examples:
    """Reads a file into what `decode_libsvm` gives. It may be packed with gzip or, if run eagerly, bzip2 or xz."""
    path = tf.convert_to_tensor(path if tf.is_tensor(path) else os.fsencode(path), tf.string)
    if tf.executing_eagerly():
        contents, cause = files.read_in_process(os.fsdecode(path.numpy()))
    else:
        contents, (_, cause) = files.read_file(path)
    # Converting bare bytes copies them four times; in a list, once.
    text = tf.convert_to_tensor([contents, cause], tf.string)
    parts, fault = _text_decoder(DecodeOptions(int(num_features), repeated_indices), multilabel)(text)
    return _examples(_checked(path, parts, fault), num_features, multilabel)


@functools.lru_cache(maxsize=32)
def _line_decoder(options: DecodeOptions, multilabel: bool) -> Callable[[tf.Tensor], tuple[_Parts, Fault]]:
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def decode(lines: tf.Tensor) -> tuple[_Parts, Fault]:
        rows, fault = decoding.decode_lines(lines, options)
        parts, label_fault = _parts(rows, multilabel)
        return _with_cells(parts), decoding.first_fault(fault, label_fault)

    return decode


@functools.lru_cache(maxsize=32)
def _text_decoder(options: DecodeOptions, multilabel: bool) -> Callable[[tf.Tensor], tuple[_Parts, Fault]]:
    @tf.function(input_signature=[tf.TensorSpec([2], tf.string)], autograph=False)
    def decode(text: tf.Tensor) -> tuple[_Parts, Fault]:
        contents, read_fault = tf.unstack(text)
        parts, fault = decoding.decode_text(contents, options, lambda rows: _parts(rows, multilabel))
        return _with_cells(parts), decoding.first_fault(decoding.no_fault()._replace(cause=read_fault), fault)

    return decode


def _parts(rows: Rows, multilabel: bool) -> tuple[_Parts, Fault]:
    parts = rows.indices, rows.values, rows.row_lengths, rows.labels, rows.label_counts
    return parts, decoding.no_fault() if multilabel else decoding.label_faults(rows)


def _with_cells(parts: _Parts) -> _Parts:
    """Puts (row, index) pairs and the number of rows in place of the indices and the rows' lengths."""
    indices, values, row_lengths, *labels = parts
    cells = tf.stack([tf.cast(segments.owners(row_lengths), tf.int64), indices], axis=1)
    return cells, values, tf.size(row_lengths, tf.int64), *labels


def _checked(path: tf.Tensor | str, parts: _Parts, fault: Fault) -> _Parts:
    if not tf.executing_eagerly():
        with tf.control_dependencies([decoding.assert_no_fault(path, fault)]):
            return tuple(tf.identity_n(parts))
    if fault.cause.numpy():
        raise errors.DataError(os.fsdecode(decoding.describe_fault(path, fault).numpy()))
    return parts


def _examples(parts: _Parts, num_features: int, multilabel: bool) -> _Examples:
    cells, values, row_count, labels, label_counts = parts
    if multilabel:
        labels = tf.RaggedTensor.from_row_lengths(labels, tf.cast(label_counts, tf.int64), validate=False)
    # Each eager op costs as much as decoding a few kilobytes.
    shape = [row_count.numpy() if tf.executing_eagerly() else row_count, num_features + 1]
    return {"x": tf.SparseTensor(cells, values, shape), "y": labels}
