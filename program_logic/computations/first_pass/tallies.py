"""What the first pass counts at a site, in a form that merges across sites without knowing the width or labels."""

from typing import Any, NamedTuple

import tensorflow as tf

from program_logic.computations import clients as clients_lib
from program_logic.data import limits, packing, segments, site_rows
from program_logic.data.svmlight import decoding

MOST_FAULTS = 20  # Of each kind, that are named.


class Totals(NamedTuple):
    """Sums, each float64[1]."""

    clients: Any
    rows: Any
    rows_with_qid: Any
    rows_with_several_labels: Any  # And with features: a line of CSV looks like labels alone.
    label_sum: Any
    label_square_sum: Any
    fractional_labels: Any


class Columns(NamedTuple):
    """For each column in use: how many non-zeros, their sum of squares and their largest magnitude."""

    keys: Any
    counts: Any
    squares: Any
    peaks: Any


class Labels(NamedTuple):
    """How many rows have each label. Past `limits.MAX_CLASSES`, only that there are more is true."""

    keys: Any
    counts: Any


class Faults(NamedTuple):
    """Faults of each of the kinds in `packing`: how many files have one, int32[1, 3], and the first few."""

    counts: Any
    kinds: Any
    messages: Any


class Widest(NamedTuple):
    """The highest column and a file that holds it: vectors of one element, or of none."""

    columns: Any
    paths: Any


class Tallies(NamedTuple):
    """Concatenating two of these, field by field, and then `merge` gives the tallies of both."""

    totals: Totals
    columns: Columns
    labels: Labels
    faults: Faults
    widest: Widest


def tally_site(paths: tf.Tensor, clients: packing.Clients, kinds: tf.Tensor) -> Tallies:
    """Lists every kind of fault, and counts the clients that are free of `kinds`, a bool[3]."""
    usable = clients_lib.usable(clients, kinds)
    rows = site_rows.site_rows(clients, usable)
    labels, size = rows.flat_labels(), tf.size(rows.columns)

    def add_block(block: site_rows.Block, so_far: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        at, magnitudes = tf.reshape(block.positions, [-1]), tf.abs(tf.reshape(block.values, [-1]))
        counts, squares = (
            tf.raw_ops.DenseBincount(input=at, size=size, weights=tf.cast(part, tf.float64))
            for part in (magnitudes > 0, tf.square(tf.cast(magnitudes, tf.float64)))
        )
        peaks = tf.math.unsorted_segment_max(magnitudes, at, size)
        sums = so_far[0] + counts, so_far[1] + squares, tf.maximum(so_far[2], peaks)
        return tuple(tf.reshape(part, [-1]) for part in sums)

    zeros = tf.zeros([size], tf.float64)
    columns = Columns(rows.columns, *rows.fold_blocks(add_block, (zeros, zeros, tf.zeros([size]))))
    in_use = tf.reshape(tf.where(columns.counts > 0), [-1])
    column_owners = segments.owners(tf.gather(clients.headers, packing.COLUMNS, axis=1))
    columns = Columns(*(tf.gather(part, in_use) for part in columns))

    faulty = tf.not_equal(clients.fault_causes, "")
    # Files that lack a qid somewhere count as without: that is enough to tell ranking data from the rest.
    with_qid = ~tf.gather(tf.gather(faulty, packing.NO_QID, axis=1), rows.client)
    several = (rows.label_count > 1) & (rows.chunk_count > 0)
    fractional = tf.not_equal(labels, tf.round(labels))
    totals = usable, rows.client >= 0, with_qid, several, labels, tf.square(labels), fractional
    found = tf.where(faulty)
    files, kinds_found = tf.unstack(found, axis=1)
    faults = decoding.Fault(tf.gather_nd(clients.fault_lines, found), tf.gather_nd(clients.fault_causes, found))
    return merge(
        Tallies(
            Totals(*(tf.reshape(tf.reduce_sum(tf.cast(part, tf.float64)), [1]) for part in totals)),
            columns,
            Labels(labels + 0, tf.ones_like(labels)),  # Adding 0 turns -0 into 0.
            Faults(tf.cast(faulty, tf.int32), kinds_found, decoding.describe_fault(tf.gather(paths, files), faults)),
            Widest(columns.keys, tf.gather(column_owners, in_use)),
        ),
        paths,
    )


def merge(tallies: Tallies, paths: tf.Tensor | None = None) -> Tallies:
    """Makes each key occur once. With `paths`, `widest.paths` holds positions in it."""
    totals, columns, labels, faults, widest = tallies
    keys, at = tf.unique(columns.keys)
    counts, squares = (tf.math.unsorted_segment_sum(part, at, tf.size(keys)) for part in columns[1:3])
    columns = Columns(keys, counts, squares, tf.math.unsorted_segment_max(columns.peaks, at, tf.size(keys)))

    keys, at = tf.unique(labels.keys)
    counts = tf.math.unsorted_segment_sum(labels.counts, at, tf.size(keys))
    labels = Labels(*(part[: limits.MAX_CLASSES + 1] for part in (keys, counts)))

    of_kind = tf.cast(tf.equal(tf.expand_dims(faults.kinds, 1), tf.range(3, dtype=tf.int64)), tf.int32)
    first = tf.reshape(tf.where(tf.reduce_sum(tf.cumsum(of_kind) * of_kind, axis=1) <= MOST_FAULTS), [-1])
    faults = Faults(tf.reduce_sum(faults.counts, 0, keepdims=True), *(tf.gather(part, first) for part in faults[1:]))

    top = tf.math.top_k(widest.columns, tf.minimum(tf.size(widest.columns), 1))
    holder = tf.gather(widest.paths, top.indices)
    widest = Widest(top.values, holder if paths is None else tf.gather(paths, holder))
    return Tallies(Totals(*(tf.reduce_sum(part, keepdims=True) for part in totals)), columns, labels, faults, widest)
