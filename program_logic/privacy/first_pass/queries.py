"""Noisy histograms over a population, in which one unit of privacy has a part of L2 norm at most 1."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from program_logic.computations import clients
from program_logic.computations.first_pass import counts, histograms
from program_logic.data import packing, site_rows
from program_logic.data import source as source_lib
from program_logic.privacy import gaussian

CLIENT, ROW, QUERY = range(3)  # The units of privacy.


@attrs.frozen
class Queries:
    """Each query is one pass over the clients, and spends `share` of what `noise` has left.

    Its `count` function is given `unit` and then `argument`, and returns one histogram, "bounded", with keys below
    `size`.
    """

    source: source_lib.SvmlightDataSource
    loader: clients.ClientLoader
    noise: gaussian.GaussianQueries
    unit: int = CLIENT

    async def noised(
        self, count: histograms.CountFn, argument: Sequence[Any], size: int, share: float
    ) -> tuple[np.ndarray, float]:
        """float64[size], and the noise's standard deviation."""
        found = await histograms.sum_histograms(self.source, self.loader, count, [self.unit, *argument])
        return self.noise.noised(found["bounded"].dense(size), share)

    async def thresholded(
        self, count: histograms.CountFn, argument: Sequence[Any], size: int, share: float
    ) -> np.ndarray:
        """float64[size], with 0 in the buckets that noise or a single unit could have filled."""
        return gaussian.above_threshold(*await self.noised(count, argument, size, share), size)


def unit_rows(data: packing.Clients, unit: tf.Tensor) -> tuple[site_rows.SiteRows, tf.Tensor]:
    """The rows of the readable clients, and int32[rows]: a number for the unit of privacy that each belongs to."""
    rows = counts.usable_rows(data)
    return rows, tf.gather([rows.client, tf.range(tf.size(rows.client)), rows.query], tf.cast(unit, tf.int32))
