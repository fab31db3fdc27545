"""Halves what sites send, by rounding their updates to bfloat16."""

from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations import averaging
from program_logic.computations.site_update import SiteSums


class Bfloat16Averaging(averaging.Averaging):
    """The weighted mean, from updates with 8 significant bits.

    Each site's sum is rounded once, and the server adds in float32, so the error does not pile up with the sites.
    It does depend on which clients share a site, so the model differs a little between layouts.
    """

    def aggregate(self, state: tff.Value, sums: tff.Value) -> tuple[tff.Value, tff.Value]:
        exact = sums.type_signature.member

        @tff.tensorflow.computation(exact)
        def shorten(site: SiteSums) -> SiteSums:
            return site._replace(update=tuple(tf.cast(part, tf.bfloat16) for part in site.update))

        @tff.tensorflow.computation
        def zero() -> SiteSums:
            return SiteSums(tuple(map(_zeros, exact.update)), _zeros(exact.tallies))

        def adder(addend: tff.Type) -> tff.Computation:
            return tff.tensorflow.computation(_add, exact, addend)

        report = tff.federated_computation(lambda total: total, exact)
        accumulate, merge = adder(shorten.type_signature.result), adder(exact)
        return state, tff.federated_aggregate(tff.federated_map(shorten, sums), zero(), accumulate, merge, report)


def _zeros(like: tff.TensorType) -> tf.Tensor:
    return tf.zeros(like.shape, like.dtype)


def _add(total: Any, addend: Any) -> Any:
    return tf.nest.map_structure(lambda so_far, more: so_far + tf.cast(more, so_far.dtype), total, addend)
