"""The weighted mean through `tff.federated_secure_sum`, which adds only bounded whole numbers from 0 up.

This is the arithmetic alone. The cryptography that hides each addend is the platform's.
"""

import collections
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations import averaging
from program_logic.computations.site_update import SiteSums

_ZERO = 2**31 - 1  # The code for 0. Codes run from 0 to twice this, and so fit 32 bits.
_TALLY_STEP = 2.0**-8  # A power of two keeps counts exact, up to 8 million rows a client.


class _Codes(NamedTuple):
    """One site's addends, all int64, or their sums."""

    update: tuple[tf.Tensor, ...]
    tallies: tf.Tensor
    sites: tf.Tensor  # 1, so that the server knows how many offsets the sum holds
    clipped: tf.Tensor
    non_finite: tf.Tensor


class SecureAveraging(averaging.Averaging):
    """Sends everything, metrics included, through one secure sum.

    Each coordinate of a site's `rows * update` is clipped to `bound` either way and rounded to a multiple of
    `bound / 2**31`. The metric `clipped_sites` counts those that had anything clipped.
    """

    def __init__(self, bound: float):
        if not 0 < bound < np.inf:
            raise ValueError(f"The bound must be positive and finite, not {bound}.")
        self._step = bound / _ZERO

    def aggregate(self, state: tff.Value, sums: tff.Value) -> tuple[tff.Value, tff.Value]:
        encode = tff.tensorflow.computation(self._encode, sums.type_signature.member)
        return state, tff.federated_secure_sum(tff.federated_map(encode, sums), np.int64(2 * _ZERO))

    def tallies(self, total: Any) -> tf.Tensor:
        return _decode(total.tallies, total.sites, _TALLY_STEP)

    def finish(self, state: Any, total: Any) -> averaging.Average:
        # No whole number stands for NaN. Put it back, so that the round is discarded as under the plain sum.
        poison = tf.where(total.non_finite > 0, np.nan, 0.0)
        update = tuple(tf.cast(_decode(part, total.sites, self._step), tf.float32) + poison for part in total.update)
        mean = super().finish(state, total._replace(update=update))
        return mean._replace(measurements=collections.OrderedDict(clipped_sites=total.clipped))

    def _encode(self, site: SiteSums) -> _Codes:
        steps = [*(tf.cast(part, tf.float64) / self._step for part in site.update), site.tallies / _TALLY_STEP]
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(part)) for part in steps])
        clipped = tf.reduce_any([tf.reduce_any(tf.abs(part) > _ZERO) for part in steps])
        *update, tallies = (
            tf.cast(tf.round(tf.clip_by_value(tf.where(tf.math.is_finite(part), part, 0), -_ZERO, _ZERO)), tf.int64)
            + _ZERO
            for part in steps
        )
        return _Codes(tuple(update), tallies, *(tf.cast(flag, tf.int64) for flag in (1, clipped, ~finite)))


def _decode(total: tf.Tensor, sites: tf.Tensor, step: float) -> tf.Tensor:
    return tf.cast(total - sites * _ZERO, tf.float64) * step
