"""What a site adds up for the private first pass.

In every table, a client's part has an L2 norm of at most 1, and an empty client has no part.
"""

from typing import NamedTuple

import tensorflow as tf

from program_logic.computations import clients
from program_logic.data import packing, site_rows
from program_logic.privacy import tables
from program_logic.privacy.tables import Table

KINDS = ("classes", "regression", "multilabel", "ranking")
CLASSES = range(-100, 10_000)  # The labels that can be found without being declared.
OCTAVES, OCTAVE_OF_ONE = 256, 126
DROPPED_LABEL_BITS = 8


class SurveyTables(NamedTuple):
    """A magnitude's octave is OCTAVE_OF_ONE + ceil(log2(magnitude))."""

    kinds: Table  # A vote for the place in KINDS that the client's rows suggest.
    classes: Table  # By place in CLASSES: 1 / sqrt(k) for each of the client's k labels.
    labels: Table  # By the leading bits of the label's float32: its share of the client's labels.
    columns: Table  # By column * OCTAVES + the octave of its peak: 1 / sqrt(k) for each of the client's k columns.
    typical: Table  # By the octave of a column's peak: 1 / k for each of the k.
    peaks: Table  # A vote for the octave of the client's largest value.
    norms: Table  # A vote for the octave of its mean squared row norm, with 1 for the bias.


def survey_site(data: packing.Clients, scale: tf.Tensor) -> SurveyTables:
    """`scale`, float64[width] or one number for all, multiplies the values first."""
    rows = tables.readable_rows(data)
    sizes = tf.cast(tf.math.unsorted_segment_sum(tf.ones_like(rows.client), rows.client, _count(rows)), tf.float64)
    return SurveyTables(*_label_tables(rows, sizes), *_feature_tables(rows, sizes, scale))


def _label_tables(rows: site_rows.SiteRows, sizes: tf.Tensor) -> tuple[Table, Table, Table]:
    entries = tables.label_entries(rows)
    labels = tf.bitcast(entries.keys, tf.float64)
    whole = tf.equal(labels, tf.round(labels))

    def highest(values: tf.Tensor, owners: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_max(tf.cast(values, tf.int32), owners, _count(rows))

    signs = {
        "regression": highest(~whole, entries.owners) > 0,
        "multilabel": highest(rows.label_count, rows.client) > 1,
        "ranking": clients.usable(rows.clients, [kind == packing.NO_QID for kind in range(3)]),
    }
    kinds = tf.reduce_max([tf.cast(sign, tf.int32) * KINDS.index(kind) for kind, sign in signs.items()], axis=0)

    classes = entries._replace(amounts=labels).where(whole & (labels >= CLASSES.start) & (labels < CLASSES.stop))
    held = classes.own_totals(tf.ones_like(classes.amounts))
    bits = tf.cast(tf.bitcast(tf.cast(labels, tf.float32), tf.uint32), tf.int64)
    return (
        tables.table(kinds, tf.sign(sizes)),
        tables.table(classes.amounts - CLASSES.start, tf.math.rsqrt(held)),
        tables.table(bits // 2**DROPPED_LABEL_BITS, entries.amounts / entries.own_totals(entries.amounts)),
    )


def _feature_tables(rows: site_rows.SiteRows, sizes: tf.Tensor, scale: tf.Tensor) -> tuple[Table, Table, Table, Table]:
    factors = tf.gather(scale, tf.minimum(rows.columns, tf.size(scale) - 1))
    peaks, squares = tables.column_entries(rows, tf.abs, peak=True), tables.column_entries(rows, tf.square)
    peaks = peaks._replace(amounts=peaks.amounts * factors).where(peaks.amounts > 0)
    octaves, held = _octave(peaks.amounts), peaks.own_totals(tf.ones_like(peaks.amounts))
    top = tf.math.unsorted_segment_max(octaves, peaks.owners, _count(rows))
    total = tf.math.unsorted_segment_sum(squares.amounts * tf.square(factors), squares.owners, _count(rows))
    return (
        tables.table(peaks.keys * OCTAVES + octaves, tf.math.rsqrt(held)),
        tables.table(octaves, 1 / held),
        tables.table(tf.maximum(top, 0), tf.cast(top >= 0, tf.float64)),
        tables.table(_octave(1 + total / tf.maximum(sizes, 1)), tf.sign(sizes)),
    )


def _count(rows: site_rows.SiteRows) -> tf.Tensor:
    return tf.shape(rows.clients.headers)[0]


def _octave(magnitudes: tf.Tensor) -> tf.Tensor:
    """From the float32's exponent, which is exact where a logarithm is not."""
    bits = tf.cast(tf.bitcast(tf.cast(magnitudes, tf.float32), tf.int32), tf.int64)
    return tf.clip_by_value((bits - 1) // 2**23, 0, OCTAVES - 1)
