"""Everything between decoded rows and the model's columns."""

from collections.abc import Callable, Mapping

import attrs
import tensorflow as tf

from program_logic.data import decoding, limits
from program_logic.data.feature_config import FeatureConfig, load_feature_config

__all__ = ["FeatureConfig", "Features", "load_feature_config"]


@attrs.frozen
class Features:
    """How rows become columns: index `i` is column `offset + i`, and hash bucket `b` is column `offset + b`."""

    num_features: int | None = None
    hash_buckets: int | None = None
    repeated_indices: str = "error"
    config: FeatureConfig = attrs.field(factory=FeatureConfig)
    preprocessing_keys_to_fns: Mapping[str, Callable] = attrs.field(factory=dict, hash=False)
    required_fields_only: bool = False
    ignore_high_indices: bool = False

    @property
    def decode_options(self) -> decoding.DecodeOptions:
        highest = limits.MAX_INDEX if self.num_features is None else self.num_features
        any_index = self.hash_buckets or self.ignore_high_indices
        return decoding.DecodeOptions(None if any_index else highest, self.repeated_indices)

    @property
    def offset(self) -> int:
        return 0

    @property
    def width(self) -> int | None:
        """The number of columns, where the settings alone fix it."""
        if self.hash_buckets:
            return self.offset + self.hash_buckets
        return None if self.num_features is None else self.offset + self.num_features + 1

    def transform(self, rows: decoding.Rows) -> tuple[decoding.Rows, decoding.Fault]:
        """Rows whose `indices` are columns, in any order within a row and perhaps repeated."""
        if self.hash_buckets:
            rows = rows._replace(indices=_fold(rows.indices, self.hash_buckets))
        elif self.ignore_high_indices:
            highest = limits.MAX_INDEX if self.num_features is None else self.num_features
            kept = tf.logical_and(rows.indices >= 0, rows.indices <= highest)
            count = tf.size(rows.row_lengths)
            owners = tf.repeat(tf.range(count), rows.row_lengths)
            lengths = tf.math.unsorted_segment_sum(tf.cast(kept, tf.int32), owners, count)
            rows = rows._replace(indices=rows.indices[kept], values=rows.values[kept], row_lengths=lengths)
        return rows, decoding.Fault(tf.constant(0, tf.int64), tf.constant(""))

    def column_name(self, column: int) -> str:
        return f"bucket {column}" if self.hash_buckets else f"f_{column}"


def _fold(indices: tf.Tensor, buckets: int) -> tf.Tensor:
    unsigned, size = tf.bitcast(indices, tf.uint64), tf.constant(buckets, tf.uint64)
    mixed = unsigned // size
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = tf.bitwise.bitwise_xor(mixed, tf.bitwise.right_shift(mixed, tf.constant(shift, tf.uint64)))
        mixed *= tf.constant(factor, tf.uint64)
    return tf.bitcast((unsigned + mixed) % size, tf.int64)
