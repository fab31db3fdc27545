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
from program_logic.data import decoding, files, segments
from program_logic.data.decoding import DecodeOptions, Fault, Rows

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
        contents, file_fault = _read_eagerly(os.fsdecode(path.numpy()))
    else:
        contents, file_fault = files.read_file(path)
    parts, fault = _text_decoder(DecodeOptions(int(num_features), repeated_indices), multilabel)(contents)
    return _examples(_checked(path, parts, decoding.first_fault(file_fault, fault)), num_features, multilabel)


def _read_eagerly(path: str) -> tuple[tf.Tensor, Fault]:
    contents, cause = files.read_in_process(path)
    # Converting bare bytes copies them four times; in a list, once.
    return tf.squeeze(tf.constant([contents])), decoding.no_fault()._replace(cause=tf.constant(cause))


@functools.lru_cache(maxsize=32)
def _line_decoder(options: DecodeOptions, multilabel: bool) -> Callable[[tf.Tensor], tuple[_Parts, Fault]]:
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def decode(lines: tf.Tensor) -> tuple[_Parts, Fault]:
        rows, fault = decoding.decode_lines(lines, options)
        parts, label_fault = _parts(rows, multilabel)
        return parts, decoding.first_fault(fault, label_fault)

    return decode


@functools.lru_cache(maxsize=32)
def _text_decoder(options: DecodeOptions, multilabel: bool) -> Callable[[tf.Tensor], tuple[_Parts, Fault]]:
    @tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
    def decode(contents: tf.Tensor) -> tuple[_Parts, Fault]:
        return decoding.decode_text(contents, options, lambda rows: _parts(rows, multilabel))

    return decode


def _parts(rows: Rows, multilabel: bool) -> tuple[_Parts, Fault]:
    parts = rows.indices, rows.values, rows.row_lengths, rows.labels, rows.label_counts
    return parts, decoding.no_fault() if multilabel else decoding.label_faults(rows)


def _checked(path: tf.Tensor | str, parts: _Parts, fault: Fault) -> _Parts:
    if not tf.executing_eagerly():
        with tf.control_dependencies([decoding.assert_no_fault(path, fault)]):
            return tuple(tf.identity_n(parts))
    if fault.cause.numpy():
        raise errors.DataError(os.fsdecode(decoding.describe_fault(path, fault).numpy()))
    return parts


def _examples(parts: _Parts, num_features: int, multilabel: bool) -> _Examples:
    indices, values, row_lengths, labels, label_counts = parts
    row_ids = tf.cast(segments.owners(row_lengths), tf.int64)
    shape = [tf.size(row_lengths, tf.int64), num_features + 1]
    if multilabel:
        labels = tf.RaggedTensor.from_row_lengths(labels, tf.cast(label_counts, tf.int64), validate=False)
    return {"x": tf.SparseTensor(tf.stack([row_ids, indices], axis=1), values, shape), "y": labels}
