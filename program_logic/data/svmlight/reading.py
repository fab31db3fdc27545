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
from program_logic.data import faults, segments
from program_logic.data.rows import Rows
from program_logic.data.svmlight import decoding, files


def decode_libsvm(
    lines: tf.Tensor | str | bytes | Sequence[str | bytes],
    num_features: int,
    multilabel: bool = False,
    repeated_indices: str = "error",
) -> dict[str, Any]:
    """Decodes one line, or a vector of them, into a row each.

    Args:
      lines: string[] or string[rows].
      num_features: The highest index allowed.
      multilabel: Whether a row has a list of labels, possibly empty, and not exactly one.
      repeated_indices: What an index that occurs twice in a row means: "error", "sum" or "last".

    Returns:
      `{"x": SparseTensor float32[rows, num_features + 1], "y": float64[rows]}`; a multilabel `y` is ragged.

    Raises:
      DataError: For a bad line, if run eagerly. In a graph, it is `tf.errors.InvalidArgumentError`.
    """
    decode = _decoder(int(num_features), repeated_indices, multilabel, whole_file=False)
    return _examples("lines", decode(tf.reshape(tf.convert_to_tensor(lines, tf.string), [-1])), num_features)


def read_svmlight(
    path: tf.Tensor | str | os.PathLike, num_features: int, multilabel: bool = False, repeated_indices: str = "error"
) -> dict[str, Any]:
    """Reads a file. The other arguments, the result and the errors are those of `decode_libsvm`.

    Args:
      path: string[]. The file may be packed with gzip or, if run eagerly, bzip2 or xz.
    """
    path = tf.convert_to_tensor(path if tf.is_tensor(path) else os.fsencode(path), tf.string)
    if tf.executing_eagerly():
        contents, cause = files.read_in_process(os.fsdecode(path.numpy()))
    else:
        contents, (_, cause) = files.read_file(path)
    decode = _decoder(int(num_features), repeated_indices, multilabel, whole_file=True)
    # Converting bare bytes copies them four times; in a list, once.
    return _examples(path, decode(tf.convert_to_tensor([contents, cause], tf.string)), num_features)


@functools.lru_cache(maxsize=64)
def _decoder(num_features: int, repeated_indices: str, multilabel: bool, whole_file: bool) -> Callable:
    """A graph from lines, or from a file's contents and why it cannot be read, to what `_examples` takes."""
    options = decoding.DecodeOptions(num_features, repeated_indices)

    def numbers(rows: Rows) -> tuple[tuple, faults.Fault]:
        return rows[:5], faults.no_fault() if multilabel else decoding.label_faults(rows)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def decode(text: tf.Tensor) -> tuple[tuple, faults.Fault]:
        if whole_file:
            fault = faults.no_fault()._replace(cause=text[1])
            parts, later_fault = decoding.decode_text(text[0], options, numbers)
        else:
            rows, fault = decoding.decode_lines(text, options)
            parts, later_fault = numbers(rows)
        indices, values, row_lengths, labels, label_counts = parts
        cells = tf.stack([tf.cast(segments.owners(row_lengths), tf.int64), indices], axis=1)
        y = (labels, tf.cast(label_counts, tf.int64)) if multilabel else (labels,)
        return (cells, values, tf.size(row_lengths, tf.int64), *y), faults.first_fault(fault, later_fault)

    return decode


def _examples(path: tf.Tensor | str, decoded: tuple[tuple, faults.Fault], num_features: int) -> dict[str, Any]:
    parts, fault = decoded
    if not tf.executing_eagerly():
        with tf.control_dependencies([faults.assert_no_fault(path, fault)]):
            parts = tuple(tf.identity_n(parts))
    elif fault.cause.numpy():
        raise errors.DataError(os.fsdecode(faults.describe_fault(path, fault).numpy()))
    cells, values, row_count, *y = parts
    # Each eager op costs as much as decoding a few kilobytes.
    x = tf.SparseTensor(cells, values, [row_count.numpy() if tf.executing_eagerly() else row_count, num_features + 1])
    return {"x": x, "y": tf.RaggedTensor.from_row_lengths(*y, validate=False) if len(y) > 1 else y[0]}
