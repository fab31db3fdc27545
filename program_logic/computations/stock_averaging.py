"""Lets any `tff.aggregators` factory average the updates."""

import collections
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations import averaging, site_update


class StockAveraging(averaging.Averaging):
    """Averages with a factory such as `tff.learning.robust_aggregator()`.

    The factory sees one update for each TFF client, so give the data source `sites=None`: one client at each site.
    In another layout it would clip or zero whole sites. A weighted factory gets the client's rows as the weight.
    As in `tff.learning`, what the factory returns is the update, so it should be a mean.
    """

    def __init__(
        self, factory: tff.aggregators.WeightedAggregationFactory | tff.aggregators.UnweightedAggregationFactory
    ):
        self._factory = factory

    def initializer(self, update_type: tff.Type) -> tff.Computation:
        weighted = isinstance(self._factory, tff.aggregators.WeightedAggregationFactory)
        self._process = self._factory.create(update_type, *[tff.TensorType(np.float32)] * weighted)
        return self._process.initialize

    def aggregate(self, state: tff.Value, sums: tff.Value) -> tuple[tff.Value, tff.Value]:
        @tff.tensorflow.computation(sums.type_signature.member)
        def unweigh(site: site_update.SiteSums) -> tuple[tuple[tf.Tensor, ...], tf.Tensor]:
            weight = tf.cast(site.tallies[site_update.WEIGHT], tf.float32)
            return tuple(part / tf.maximum(weight, 1) for part in site.update), weight

        update, weight = tff.federated_map(unweigh, sums)
        output = self._process.next(state, update, *[weight] * self._process.is_weighted)
        return output.state, tff.federated_zip((output.result, tff.federated_sum(sums.tallies), output.measurements))

    def tallies(self, total: Any) -> tf.Tensor:
        return total[1]

    def finish(self, state: Any, total: Any) -> averaging.Average:
        mean, _, measurements = total
        return averaging.Average(state, tuple(mean), 1.0, collections.OrderedDict(factory=measurements))
