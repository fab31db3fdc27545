"""How the sites' sums become one update at the server."""

import collections
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations import site_update


class Average(NamedTuple):
    """The round's update is `update / denominator`."""

    state: Any
    update: tuple[tf.Tensor, ...]
    denominator: tf.Tensor | float
    measurements: collections.OrderedDict


class Averaging:
    """The mean of the clients' updates, weighted by their rows. A subclass overrides the steps that it changes.

    Attributes:
        private: whether clients are clipped and weighted equally. The round's metrics are then only what
            `finish` measures, and a bad client counts as an empty one.
    """

    private = False

    def initializer(self, update_type: tff.Type) -> tff.Computation:
        """( -> state@SERVER). `update_type` is the type of `SiteSums.update`."""
        return tff.federated_computation(lambda: tff.federated_value((), tff.SERVER))

    def clip(self, state: tff.Value) -> tff.Value:
        """state@SERVER -> float32@SERVER, the bound on each client's update. Asked only when `private`."""
        raise NotImplementedError

    def aggregate(self, state: tff.Value, sums: tff.Value) -> tuple[tff.Value, tff.Value]:
        """Federated: (state@SERVER, {SiteSums}@CLIENTS) -> (state@SERVER, total@SERVER)."""
        return state, tff.federated_sum(sums)

    def tallies(self, total: Any) -> tf.Tensor:
        """TensorFlow: the sum of `SiteSums.tallies`, out of what `aggregate` returned."""
        return total.tallies

    def finish(self, state: Any, total: Any) -> Average:
        """TensorFlow, inside the server's step."""
        weight = tf.cast(self.tallies(total)[site_update.WEIGHT], tf.float32)
        return Average(state, total.update, tf.maximum(weight, 1), collections.OrderedDict())
