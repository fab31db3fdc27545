"""Sparse rows as flat vectors, and the few operations that preprocessing needs on them."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from program_logic.data import segments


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
        kept = tf.reshape(tf.where(mask), [-1])
        return Entries(tf.gather(self.keys, kept), tf.gather(self.values, kept), self.count(mask))


def from_dense(matrix: tf.Tensor, keys: tf.Tensor) -> Entries:
    """The non-zeros of `matrix`, [rows, k], whose columns stand for `keys`, [k]."""
    present = tf.not_equal(matrix, 0.0)
    cells = tf.where(present)
    lengths = tf.reduce_sum(tf.cast(present, tf.int32), axis=1)
    return Entries(tf.gather(keys, cells[:, 1]), tf.gather_nd(matrix, cells), lengths)


def merge(parts: Sequence[Entries]) -> Entries:
    """Joins several views of the same rows, row by row, without sorting."""
    if len(parts) == 1:
        return parts[0]
    return interleave(Entries(*(tf.concat(pieces, 0) for pieces in zip(*parts, strict=True))), len(parts))


def interleave(stacked: Entries, views: int) -> Entries:
    """`merge`, for views that already lie end to end: all rows of the first, then all rows of the second."""
    ends = tf.cumsum(stacked.lengths)
    starts, ends = (tf.transpose(tf.reshape(edge, [views, -1])) for edge in (ends - stacked.lengths, ends))
    order = spans(tf.reshape(starts, [-1]), tf.reshape(ends, [-1]))
    return Entries(tf.gather(stacked.keys, order), tf.gather(stacked.values, order), tf.reduce_sum(ends - starts, 1))


def spans(starts: tf.Tensor | int, ends: tf.Tensor) -> tf.Tensor:
    """The ranges from each start to its end, joined."""
    return tf.raw_ops.RaggedRange(starts=starts, limits=ends, deltas=1).rt_dense_values


def fold(indices: tf.Tensor, buckets: int) -> tf.Tensor:
    """Hashes 64-bit indices into [0, buckets): (i + mix(i // buckets)) mod 2^64 mod buckets.

    `mix` is SplitMix64's finaliser. It maps 0 to 0, so an index below `buckets` keeps its place, while indices that
    differ only in their high bits, which a plain remainder would pile up, are spread out.
    """
    unsigned, size = tf.bitcast(indices, tf.uint64), tf.constant(buckets, tf.uint64)
    mixed = unsigned // size
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        shifted = tf.bitwise.right_shift(mixed, tf.constant(shift, tf.uint64))
        mixed = tf.bitwise.bitwise_xor(mixed, shifted) * tf.constant(factor, tf.uint64)
    return tf.bitcast((unsigned + mixed) % size, tf.int64)
