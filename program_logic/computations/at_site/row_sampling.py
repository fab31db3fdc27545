"""Which of a site's rows are held out for validation, and which make up a round's batch.

Both depend on a client's own data and not on its site, so every layout and runtime takes the same rows.
"""

from typing import NamedTuple

import attrs
import tensorflow as tf

from program_logic.data import packing, segments, site_rows
from program_logic.models import tasks

_GOLDEN_RATIO = 0.6180339887498949


@attrs.frozen
class RowSampling:
    """How rows are sampled, and weighted by the inverse of their chance (Horvitz and Thompson, 1952).

    Attributes:
      row_rate: The chance that a row of the population is sampled.
      client_rate: The chance that a client is in the cohort. With `by_size`, that for each of its rows, rounded up to
        a power of 2, as in `population.sampling.BySize`.
      by_size: Whether cohorts are drawn by size.
      least_rows: A client gives at least this many rows, if it has them.
      total_weight: Of all the rows that are trained on.
    """

    row_rate: float
    client_rate: float = 1.0
    by_size: bool = False
    least_rows: int = 1
    total_weight: float = 1.0

    def chances(self, rows: tf.Tensor) -> tf.Tensor:
        """float64: the chance that clients with so many `rows` are in the cohort."""
        powers = tf.constant([2**power for power in range(31)])
        sizes = tf.gather(powers, tf.searchsorted(powers, rows)) if self.by_size else tf.ones_like(rows)
        return tf.minimum(tf.cast(sizes, tf.float64) * self.client_rate, 1)


class Sample(NamedTuple):
    rows: site_rows.SiteRows  # With their weights divided by their chances.
    keys: tf.Tensor  # int32[rows], random


def is_held_out(digests: tf.Tensor, numbers: tf.Tensor, fraction: float) -> tf.Tensor:
    """Whether the rows, or queries, with these `numbers` in clients with these `digests` are for validation.

    Multiples of the golden ratio fall evenly and without a period, so each client gives up just its `fraction`, from
    all over its file. A smaller fraction takes some of a larger one's rows.
    """
    return tf.cast(numbers + digests % 2**16, tf.float64) * _GOLDEN_RATIO % 1 < fraction


def held_out_rows(rows: site_rows.SiteRows, fraction: float | tf.Tensor, by_query: bool) -> tf.Tensor:
    """bool[rows]: `is_held_out`, for all that `site_rows.site_rows` gave."""
    numbers = (rows.query if by_query else tf.range(tf.size(rows.client))) - tf.searchsorted(rows.client, rows.client)
    return is_held_out(tf.gather(rows.clients.headers[:, packing.DIGEST], rows.client), numbers, fraction)


def training_rows(
    task: tasks.Task,
    sampling: RowSampling,
    validation_fraction: float,
    clients: packing.Clients,
    usable: tf.Tensor,
    seeds: tf.Tensor,
) -> Sample:
    """A batch from the `usable` clients, with whole queries for ranking. `seeds` is int32[clients].

    Apart from ranking, the cost follows the batch and not the clients' sizes.
    """
    sizes = clients.sizes()[packing.ROWS] * tf.cast(usable, tf.int32)
    chances, held = sampling.chances(sizes), tf.cast(sizes, tf.float64)
    wanted = tf.minimum(tf.maximum(tf.math.ceil(held * sampling.row_rate / chances), sampling.least_rows), held)
    strides = tf.math.divide_no_nan(held, wanted)

    counts = sizes if task.grouped else tf.cast(wanted, tf.int32)
    client, row = segments.owners(counts), segments.ranges(tf.zeros_like(counts), counts)
    seed, stride = tf.gather(seeds, client), tf.gather(strides, client)
    keys = hashes(seed, row)
    if task.grouped:
        number = tf.gather(clients.rows, tf.gather(clients.starts()[packing.ROWS], client) + row)[:, packing.QUERY]
        kept = _uniform(hashes(seed, -1 - number)) * stride < 1
    else:  # One row from each stretch of the file, which suits a file that is sorted by label too.
        number = row = tf.cast((tf.cast(row, tf.float64) + _uniform(keys)) * stride, tf.int32)
        kept = tf.ones_like(row, tf.bool)
    if validation_fraction:
        kept &= ~is_held_out(tf.gather(clients.headers[:, packing.DIGEST], client), number, validation_fraction)
    at = tf.reshape(tf.where(kept), [-1])
    if task.grouped:  # A long query is dealt into lists in this order, and so has other pairs in each round.
        at = tf.gather(at, tf.math.top_k(tf.gather(keys, at), tf.size(at)).indices)
    rows = site_rows.rows_at(clients, tf.gather(client, at), tf.gather(row, at))
    return Sample(weighted(rows, strides / chances), tf.gather(keys, at))


def weighted(rows: site_rows.SiteRows, factors: tf.Tensor) -> site_rows.SiteRows:
    """`rows`, with each one's weight multiplied by its client's factor."""
    return rows._replace(weight=rows.weight * tf.gather(tf.cast(factors, tf.float32), rows.client))


def hashes(*parts: tf.Tensor) -> tf.Tensor:
    """int32[n]: a fingerprint of the n tuples that the int32[n] `parts` make."""
    return tf.gather(tf.bitcast(tf.reshape(tf.fingerprint(tf.stack(parts, axis=1)), [-1, 2, 4]), tf.int32), 0, axis=1)


def _uniform(keys: tf.Tensor) -> tf.Tensor:
    """float64 in [0, 1), from the high bits of random int32."""
    return (tf.cast(keys // 2**8, tf.float64) + 2**23) / 2**24
