"""Lets any `tff.aggregators` factory average the updates."""

from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program_logic import errors
from program_logic.computations.aggregation import averaging
from program_logic.computations.at_site.site_update import CLIENTS, SKIPPED, WEIGHT, SiteSums

Factory: TypeAlias = tff.aggregators.WeightedAggregationFactory | tff.aggregators.UnweightedAggregationFactory
_NOT_ALONE = (
    f"{errors.FAULT_START}StockAveraging needs one client at each site, or it would take a site's sum for a client's "
    f"update. Give the data source `sites=None`.{errors.FAULT_END}"
)


class StockAveraging(averaging.Averaging):
    """Averages with a `factory` such as `tff.learning.robust_aggregator()`.

    The factory sees one update for each TFF client, so each site must hold one client. `train_model` deals cohorts out
    in that way where clients can move, and otherwise the round raises `UserError`. A weighted factory gets the
    client's rows as the weight.
    As in `tff.learning`, what the factory returns is the update, so it should be a mean.
    """

    one_client_a_site = True

    def __init__(self, factory: Factory) -> None:
        super().__init__(_FactoryStep(factory))

    def initializer(self, update_type: tff.Type) -> tff.Computation:
        return self.steps[0].create(update_type).initialize  # type: ignore[attr-defined]


class _FactoryStep(averaging.Step):
    def __init__(self, factory: Factory) -> None:
        self._factory = factory

    def create(self, update_type: tff.Type) -> tff.templates.AggregationProcess:
        weighted = isinstance(self._factory, tff.aggregators.WeightedAggregationFactory)
        self._process = self._factory.create(update_type, *[tff.TensorType(np.float32)] * weighted)
        return self._process

    def encode(self, sums: SiteSums) -> tuple[Any, ...]:
        alone = tf.equal(sums.tallies[CLIENTS] + sums.tallies[SKIPPED], 1)
        with tf.control_dependencies([tf.raw_ops.Assert(condition=alone, data=[_NOT_ALONE])]):
            weight = tf.cast(tf.identity(sums.tallies)[WEIGHT], tf.float32)
        return tuple(part / tf.where(weight > 0, weight, 1) for part in sums.update), weight, sums.tallies

    def add_up(self, state: tff.Value, sums: tff.Value) -> tuple[tff.Value, tff.Value]:
        update, weight, tallies = sums
        output = self._process.next(state, update, *[weight] * self._process.is_weighted)
        return output.state, tff.federated_zip((output.result, tff.federated_sum(tallies), output.measurements))

    def decode(self, state: Any, total: Any, measurements: dict[str, Any]) -> tuple[Any, SiteSums]:
        mean, tallies, measurements["factory"] = total
        return state, SiteSums(tuple(mean), tf.tensor_scatter_nd_update(tallies, [[WEIGHT]], [1]))
