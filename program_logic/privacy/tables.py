"""Federated sums by key, to which each client adds a bounded amount.

Amounts are rounded down to whole multiples of 1 / UNIT. So a sum does not depend on the order of its terms or on
the layout of the sites, and rounding never takes a client past its bound.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations import clients
from program_logic.computations.first_pass import statistics
from program_logic.data import packing, segments, site_rows
from program_logic.data import source as source_lib
from program_logic.training_rounds import materialize

UNIT = 2**20

T = TypeVar("T", bound=tuple)


class Table(NamedTuple):
    """Two int64 vectors: keys, each once, and their sums in units."""

    keys: Any
    sums: Any

    @property
    def amounts(self) -> np.ndarray:
        return self.sums / UNIT

    def dense(self, size: int) -> np.ndarray:
        """The amounts of the keys 0 to `size` - 1, which must be all there are."""
        return np.bincount(self.keys, self.amounts, size)


class Entries(NamedTuple):
    """What a site's clients hold: an amount for each pair of a client and a key, client by client."""

    owners: tf.Tensor  # int32
    keys: tf.Tensor  # int64
    amounts: tf.Tensor  # float64

    def where(self, condition: tf.Tensor) -> "Entries":
        kept = tf.reshape(tf.where(condition), [-1])
        return Entries(*(tf.gather(part, kept) for part in self))

    def own_totals(self, values: tf.Tensor) -> tf.Tensor:
        """For each entry, the sum of `values` over its client's entries."""
        return tf.gather(tf.math.segment_sum(values, self.owners), self.owners)


def table(keys: tf.Tensor, amounts: tf.Tensor) -> Table:
    return _merge(tf.cast(keys, tf.int64), tf.cast(amounts * UNIT, tf.int64))


def readable_rows(data: packing.Clients) -> site_rows.SiteRows:
    """A bad file counts as an empty one: to name it, or to stop, would say something of that client."""
    return site_rows.site_rows(data, clients.usable(data, statistics.ANY_TASK))


def label_entries(rows: site_rows.SiteRows) -> Entries:
    """How many of each client's rows have each label. A key is the label's float64, bit for bit."""
    labels, numbers = tf.unique(rows.flat_labels() + 0, tf.int64)  # Adding 0 turns -0 into 0.
    owners = tf.cast(tf.gather(rows.client, segments.owners(rows.label_count)), tf.int64)
    pairs, _, counts = tf.unique_with_counts(owners * 2**32 + numbers)
    keys = tf.bitcast(tf.gather(labels, pairs % 2**32), tf.int64)
    return Entries(tf.cast(pairs // 2**32, tf.int32), keys, tf.cast(counts, tf.float64))


def column_entries(rows: site_rows.SiteRows, term: Callable[[tf.Tensor], tf.Tensor], peak: bool = False) -> Entries:
    """For each client's columns, the sum of `term(values)`, or with `peak` its maximum. `term` must map 0 to 0."""
    size = tf.size(rows.columns)
    reduce, combine = (tf.math.unsorted_segment_max, tf.maximum) if peak else (tf.math.unsorted_segment_sum, tf.add)

    def add_block(block: site_rows.Block, so_far: tf.Tensor) -> tf.Tensor:
        terms = term(tf.cast(block.values, tf.float64))
        return tf.reshape(combine(so_far, reduce(terms, block.positions, size)), [-1])

    owners = segments.owners(tf.gather(rows.clients.headers, packing.COLUMNS, axis=1))
    return Entries(owners, tf.cast(rows.columns, tf.int64), rows.fold_blocks(add_block, tf.zeros([size], tf.float64)))


def hashes(*parts: tf.Tensor) -> tf.Tensor:
    """int64[n]: a hash of each of the n tuples that the integer vectors `parts` make."""
    stacked = tf.stack([tf.cast(part, tf.int64) for part in parts], axis=1)
    return tf.bitcast(tf.reshape(tf.fingerprint(stacked), [-1, 8]), tf.int64)


def build_tables(loader: clients.ClientLoader, at_site: Callable[[packing.Clients, tf.Tensor], T]) -> tff.Computation:
    """(<float64[?]@SERVER, {string[?]}@CLIENTS> -> T@SERVER), the sites' tables end to end.

    `at_site(clients, argument)` gives T, a tuple of `Table`s, and `argument` is the server's vector.
    """
    vector = tff.TensorType(np.float64, [None])
    site_step = tff.tensorflow.computation(lambda data, argument: at_site(data, argument), loader.type, vector)

    @tff.federated_computation(tff.FederatedType(vector, tff.SERVER), clients.PATHS_AT_CLIENTS)
    def sum_by_key(argument: tff.Value, paths: tff.Value) -> tff.Value:
        parts = tff.federated_map(site_step, (loader.load(paths), tff.federated_broadcast(argument)))
        return statistics.concatenate_at_server(parts)

    return sum_by_key


async def collect_tables(
    source: source_lib.SvmlightDataSource, computation: tff.Computation, argument: Any = ()
) -> list[Table]:
    """The tables of the whole population, by a computation from `build_tables`. They are exact: never release them."""
    parts: list[Any] = []
    merged = waiting = 0
    for group in source.everyone():
        parts.append(await materialize(computation(np.asarray(argument, np.float64), group)))
        waiting += sum(len(keys) for keys, _ in parts[-1])
        if waiting > merged + 2**22:  # Merging no more often than this keeps time and memory in proportion.
            parts = [_merged(parts)]
            merged, waiting = sum(len(keys) for keys, _ in parts[0]), 0
    return _merged(parts)


async def fingerprint(source: source_lib.SvmlightDataSource, loader: clients.ClientLoader) -> int:
    """A hash of every client's parsed data, the same on every runtime and wherever the files lie."""

    def at_site(data: packing.Clients, _: tf.Tensor) -> tuple[Table]:
        headers, rows = tf.unstack(data.headers, axis=1), readable_rows(data)
        faults = tf.unstack(tf.not_equal(data.fault_causes, ""), axis=1)
        own, counts = hashes(*headers, *faults), headers[packing.COLUMNS]
        places = segments.ranges(tf.zeros_like(counts), counts)
        columns = hashes(tf.gather(own, segments.owners(counts)), places, rows.columns)
        layout = tf.unstack(data.without_gaps(data.rows, packing.ROWS), axis=1)
        terms = tf.concat([own, columns, hashes(tf.gather(own, segments.owners(headers[packing.ROWS])), *layout)], 0)
        return (_merge(tf.zeros_like(terms), terms),)

    (found,) = await collect_tables(source, build_tables(loader, at_site))
    return int(found.sums[0])


def _merge(keys: tf.Tensor, units: tf.Tensor) -> Table:
    distinct, at = tf.unique(keys)
    return Table(distinct, tf.math.unsorted_segment_sum(units, at, tf.size(distinct)))


def _merged(parts: list[Any]) -> list[Table]:
    joined = (map(np.concatenate, zip(*same, strict=True)) for same in zip(*parts, strict=True))
    return [Table(*(part.numpy() for part in _merge(*each))) for each in joined]
