"""The steps that round what a site sends: to halve it, or to fit a secure sum."""

from typing import Any, NamedTuple

import attrs
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations.aggregation import averaging
from program_logic.computations.at_site.site_update import SiteSums

_ZERO = 2**31 - 1  # The code for 0. Codes run from 0 to twice this, and so fit 32 bits.
_TALLY_STEP = 2.0**-8  # A power of two keeps counts exact, up to 8 million rows a client.


class Bfloat16(averaging.Step):
    """Halves what sites send, by rounding their updates to 8 significant bits.

    Each site's sum is rounded once, and the server adds in float32, so the error does not pile up with the sites.
    It does depend on which clients share a site, so the model differs a little between layouts.
    """

    rounds_sums = True

    def encode(self, sums: SiteSums) -> SiteSums:
        return sums._replace(update=tuple(tf.cast(part, tf.bfloat16) for part in sums.update))

    def add_up(self, state: tff.Value, sums: tff.Value) -> tuple[tff.Value, tff.Value]:
        short = sums.type_signature.member

        @tff.tensorflow.computation
        def zero() -> SiteSums:
            return SiteSums(tuple(tf.zeros(p.shape) for p in short.update), tf.zeros(short.tallies.shape, tf.float64))

        exact = zero.type_signature.result
        accumulate, merge = (tff.tensorflow.computation(_add, exact, addend) for addend in (short, exact))
        report = tff.federated_computation(lambda total: total, exact)
        return state, tff.federated_aggregate(sums, zero(), accumulate, merge, report)


def _add(total: Any, addend: Any) -> Any:
    return tf.nest.map_structure(lambda so_far, more: so_far + tf.cast(more, so_far.dtype), total, addend)


class _Codes(NamedTuple):
    """One site's addends, all int64, or their sums."""

    update: tuple[tf.Tensor, ...]
    tallies: tf.Tensor
    sites: tf.Tensor  # 1, so that the server knows how many offsets the sum holds
    clipped: tf.Tensor
    non_finite: tf.Tensor


@attrs.frozen
class SecureSum(averaging.Step):
    """Sends everything, metrics included, through `tff.federated_secure_sum`, which adds bounded whole numbers.

    Each coordinate of a site's `rows * update` is clipped to `bound` either way and rounded to a multiple of
    `bound / 2**31`. The metric `clipped_sites` counts those that had anything clipped. This is the arithmetic alone:
    the cryptography that hides each addend is the platform's.
    """

    bound: float = attrs.field(validator=attrs.validators.gt(0))

    rounds_sums = True

    def encode(self, sums: SiteSums) -> _Codes:
        steps = [*(tf.cast(p, tf.float64) / (self.bound / _ZERO) for p in sums.update), sums.tallies / _TALLY_STEP]
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(part)) for part in steps])
        clipped = tf.reduce_any([tf.reduce_any(tf.abs(part) > _ZERO) for part in steps])
        *update, tallies = (
            tf.cast(tf.round(tf.clip_by_value(tf.where(tf.math.is_finite(part), part, 0), -_ZERO, _ZERO)), tf.int64)
            + _ZERO
            for part in steps
        )
        return _Codes(tuple(update), tallies, *(tf.cast(flag, tf.int64) for flag in (1, clipped, ~finite)))

    def add_up(self, state: tff.Value, sums: tff.Value) -> tuple[tff.Value, tff.Value]:
        return state, tff.federated_secure_sum(sums, np.int64(2 * _ZERO))

    def decode(self, state: Any, total: _Codes, measurements: dict[str, Any]) -> tuple[Any, SiteSums]:
        def number(codes: tf.Tensor, step: float) -> tf.Tensor:
            return tf.cast(codes - total.sites * _ZERO, tf.float64) * step

        # No whole number stands for NaN. Put it back, so that the round is discarded as under the plain sum.
        poison = tf.where(total.non_finite > 0, np.nan, 0.0)
        update = tuple(tf.cast(number(part, self.bound / _ZERO), tf.float32) + poison for part in total.update)
        measurements["clipped_sites"] = total.clipped
        return state, SiteSums(update, number(total.tallies, _TALLY_STEP))
