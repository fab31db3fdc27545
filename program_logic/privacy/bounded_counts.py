"""The federated sums behind a private histogram, with each client's part bounded at its site."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from program_logic.computations import clients
from program_logic.data import packing
from program_logic.data import source as source_lib
from program_logic.privacy import histograms, tables

# What a value adds to its feature's count.
_TERMS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "features": lambda values: tf.abs(tf.sign(values)),
    "feature_values": tf.identity,
}


async def bounded_counts(
    source: source_lib.SvmlightDataSource,
    loader: clients.ClientLoader,
    of: str,
    bounds: histograms.Bounds,
    labels: Sequence[float] | None = None,
) -> dict[float, float]:
    """Exact sums by label or by column, for `histograms.PrivateHistogram` to release.

    Args:
        of: "labels" or "features" counts rows, and "feature_values" adds up the values.
        labels: if given, other labels are dropped before they can use up a client's keys.
    """

    def at_site(data: packing.Clients, _: tf.Tensor) -> tuple[tables.Table]:
        rows = tables.readable_rows(data)
        entries = tables.label_entries(rows) if of == "labels" else tables.column_entries(rows, _TERMS[of])
        if of == "labels" and labels is not None:
            declared = np.sort(np.add(labels, 0.0).view(np.int64))
            place = tf.minimum(tf.searchsorted(declared, entries.keys), len(declared) - 1)
            entries = entries.where(tf.equal(tf.gather(declared, place), entries.keys))
        bounded = bound(entries, bounds, tf.gather(data.headers, packing.DIGEST, axis=1))
        return (tables.table(bounded.keys, bounded.amounts),)

    (found,) = await tables.collect_tables(source, tables.build_tables(loader, at_site))
    keys = found.keys.view(np.float64) if of == "labels" else found.keys
    return dict(zip(keys.tolist(), found.amounts.tolist(), strict=True))


def bound(entries: tables.Entries, bounds: histograms.Bounds, seeds: tf.Tensor) -> tables.Entries:
    """Each client's `max_keys` largest amounts, each clamped to [0, max_count].

    `seeds`, an integer for each client, break ties, so that not every client drops the same keys.
    """
    entries = entries.where(entries.amounts > 0)  # Which also drops NaN.
    entries = entries._replace(amounts=tf.minimum(entries.amounts, bounds.max_count))
    ties = tables.hashes(entries.keys, tf.gather(seeds, entries.owners)) % 2**20
    count = tf.size(ties)
    order = tf.math.top_k(tf.cast(entries.amounts * tables.UNIT, tf.int64) * 2**20 + ties, count).indices
    order = tf.gather(order, tf.math.top_k(-tf.gather(entries.owners, order), count).indices)  # The sort is stable.
    entries = tables.Entries(*(tf.gather(part, order) for part in entries))
    return entries.where(tf.range(count) - tf.searchsorted(entries.owners, entries.owners) < bounds.max_keys)
