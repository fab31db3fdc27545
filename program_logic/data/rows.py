"""Sparse rows as flat vectors, and the operations that preprocessing needs on them."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from program_logic.data import segments


class Rows(NamedTuple):
    """Examples end to end, whatever the task: a row has no label, one, or many."""

    indices: tf.Tensor  # int64[nnz], ascending within a row and without repeats.
    values: tf.Tensor  # float32[nnz], finite and not 0.
    row_lengths: tf.Tensor  # int32[rows]
    labels: tf.Tensor  # float64[sum(label_counts)], without repeats within a row.
    label_counts: tf.Tensor  # int32[rows]
    qids: tf.Tensor  # string[rows], "" where absent.
    comments: tf.Tensor  # string[rows], without the `#` and outer spaces; "" where absent.
    lines: tf.Tensor  # int64[rows], counted from 1.
    weights: tf.Tensor  # float32[rows], finite and 0 or more; 1 where absent.


class Entries(NamedTuple):
    """Rows end to end: `keys` int64[n] (indices or columns), `values` float32[n], `lengths` int32[rows]."""

    keys: tf.Tensor
    values: tf.Tensor
    lengths: tf.Tensor

    def owners(self) -> tf.Tensor:
        """int64[n]: each entry's row."""
        return tf.cast(segments.owners(self.lengths), tf.int64)

    def count(self, mask: tf.Tensor) -> tf.Tensor:
        """int32[rows]: how many of each row's entries are in `mask`, bool[n]."""
        totals = tf.pad(tf.cumsum(tf.cast(mask, tf.int32)), [[1, 0]])
        ends = tf.cumsum(self.lengths)
        return tf.gather(totals, ends) - tf.gather(totals, ends - self.lengths)

    def select(self, mask: tf.Tensor) -> "Entries":
        kept = segments.positions(mask)
        return Entries(tf.gather(self.keys, kept), tf.gather(self.values, kept), self.count(mask))


def from_dense(matrix: tf.Tensor, keys: tf.Tensor) -> Entries:
    """The non-zeros of `matrix`, [rows, k], whose columns stand for `keys`, [k]."""
    present = tf.not_equal(matrix, 0.0)
    cells = tf.where(present)
    lengths = tf.reduce_sum(tf.cast(present, tf.int32), axis=1)
    return Entries(tf.gather(keys, cells[:, 1]), tf.gather_nd(matrix, cells), lengths)


def merge(parts: Sequence[Entries]) -> Entries:
    """Joins several sets of entries of the same rows, row by row, without sorting."""
    if len(parts) == 1:
        return parts[0]
    return interleave(Entries(*(tf.concat(pieces, 0) for pieces in zip(*parts, strict=True))), len(parts))


def interleave(stacked: Entries, parts: int) -> Entries:
    """`merge`, for parts that already lie end to end: all rows of the first, then all rows of the second."""
    ends = tf.cumsum(stacked.lengths)
    starts, ends = (tf.transpose(tf.reshape(edge, [parts, -1])) for edge in (ends - stacked.lengths, ends))
    order = segments.ranges(tf.reshape(starts, [-1]), tf.reshape(ends, [-1]))
    return Entries(tf.gather(stacked.keys, order), tf.gather(stacked.values, order), tf.reduce_sum(ends - starts, 1))
