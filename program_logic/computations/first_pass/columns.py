"""Each column's frequency, size and quantiles, for `feature_scaling=robust`.

Quantiles come from a radix search. The first histogram counts values by the leading bits of their float32, and each
later one splits the buckets that hold a quantile and are still too wide. Only counts leave a site.
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np
import tensorflow as tf

from program_logic.computations import clients, steps
from program_logic.computations.first_pass import counts, histograms, statistics
from program_logic.data import packing, site_rows
from program_logic.data import source as source_lib
from program_logic.models import scaling

_COLUMNS_AT_ONCE = 256
LEVELS = (np.arange(128) + 0.5) / 128
_STEP_BITS = (11, 7, 7, 7)  # Of a value's 32, the bits that each histogram settles.
_TOLERANCE = 0.005  # The widest that a quantile's bucket may be, over the column's interquartile range.
_NEARLY_ALL = 0.99


@attrs.frozen(eq=False)
class ColumnSummary:
    """What robust scaling is made from. All of it is about non-zero values.

    Attributes:
      frequency: float64[width], how many rows hold each column.
      size: float64[width], the geometric mean of each column's magnitudes; 1 where no row holds it.
      counts: Whether nearly all values are positive whole numbers.
      common: int64[K], the columns that `scaling.choose_dense` takes, ascending.
      quantiles: float64[K, 128], each common column's quantiles at `LEVELS`. A value that many rows share is exact.
      varies: bool[K], whether a common column is known to take several values, though its quantiles may not show it.
    """

    frequency: np.ndarray
    size: np.ndarray
    counts: bool
    common: np.ndarray
    quantiles: np.ndarray
    varies: np.ndarray | bool = False


async def summarise_columns(
    source: source_lib.SvmlightDataSource,
    loader: clients.ClientLoader,
    found: statistics.Statistics,
    width: int,
    kinds: Sequence[bool],
) -> ColumnSummary:
    """Visits the clients up to four more times for every 256 common columns.

    `found` is their statistics, less those with the `kinds` of fault.
    """
    columns, frequency, size = found.columns, np.zeros(width), np.ones(width)
    frequency[columns.keys], size[columns.keys] = columns.counts, np.exp2(found.log_sums / columns.counts)
    common, quantiles = scaling.choose_dense(frequency, size, found.totals.rows), np.zeros((0, len(LEVELS)))
    varies = np.zeros(0, bool)
    for start in range(0, len(common), _COLUMNS_AT_ONCE):
        part = common[start : start + _COLUMNS_AT_ONCE]
        values, held = await _quantiles(source, loader, kinds, part, frequency[part, None])
        quantiles, varies = np.r_[quantiles, values], np.r_[varies, held[:, 0] < frequency[part]]
    whole = found.totals.positive_whole_values >= _NEARLY_ALL * columns.counts.sum()
    return ColumnSummary(frequency, size, bool(whole), common, quantiles, varies)


class _Buckets(NamedTuple):
    """For each quantile, [K, 128]: a range of `sort_keys`, how many values it holds, and the quantile's rank in it."""

    start: np.ndarray
    length: np.ndarray
    held: np.ndarray
    rank: np.ndarray


async def _quantiles(
    source: source_lib.SvmlightDataSource,
    loader: clients.ClientLoader,
    kinds: Sequence[bool],
    common: np.ndarray,
    totals: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The quantiles, and how many values share the bucket of each."""
    ranks = np.floor(LEVELS * totals)
    buckets = _Buckets(*(np.broadcast_to(x, ranks.shape).copy() for x in (common[:, None] << 32, 2**32, totals, ranks)))
    unsettled, shift = np.ones(ranks.shape, bool), 32
    for step, bits in enumerate(_STEP_BITS):
        prefixes, parent = np.unique(buckets.start[unsettled] >> shift, return_inverse=True)
        argument = np.r_[kinds, shift, bits, prefixes]
        keys, sums = (await histograms.sum_histograms(source, loader, count_buckets, argument))["buckets"]
        shift, before = shift - bits, np.r_[0, np.cumsum(sums)]
        rank = before[np.searchsorted(keys, parent << bits)] + buckets.rank[unsettled]
        at = np.searchsorted(before, rank, side="right").clip(max=len(keys)) - 1
        buckets.start[unsettled] += keys[at] % 2**bits << shift
        buckets.length[unsettled], buckets.held[unsettled], buckets.rank[unsettled] = (
            1 << shift,
            sums[at],
            rank - before[at],
        )
        low, high = _values(buckets.start), _values(buckets.start + buckets.length - 1)
        if step:
            shared = buckets.held >= np.maximum(totals / 1024, 2)  # They may all be one value.
            unsettled &= shared | (high - low > _TOLERANCE * _least_spread(low, high))
        if not unsettled.any():
            break
    return np.where(high < 0, high, low), buckets.held  # The end nearer to 0, which is where a round number lies.


def _least_spread(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """[K, 1]: the interquartile range or, if that may be 0, the range of all quantiles; else infinity."""
    inner, outer = low[:, 96:97] - high[:, 31:32], low[:, -1:] - high[:, :1]
    return np.where(inner > 0, inner, np.where(outer > 0, outer, np.inf))


@steps.named
def count_buckets(_: tf.Tensor, data: packing.Clients, argument: tf.Tensor) -> histograms.Histograms:
    """Splits some ranges of `sort_keys` into 2**bits buckets each, and counts a site's non-zeros in them.

    `argument` is the three kinds of fault, `shift`, `bits`, and then each range's `key >> shift`, ascending.
    """
    rows, numbers = counts.usable_rows(data, argument[:3] > 0), tf.cast(argument[3:], tf.int64)
    shift, bits, prefixes = numbers[0], numbers[1], numbers[2:]
    pieces, right_shift, columns = 2**bits, tf.bitwise.right_shift, tf.cast(rows.columns, tf.int64)
    wanted = counts.find(right_shift(prefixes, 32 - shift), columns)[1]

    def add_block(block: site_rows.Block, so_far: tf.Tensor) -> tf.Tensor:
        positions, values = tf.reshape(block.positions, [-1]), tf.reshape(block.values, [-1])
        kept = tf.reshape(tf.where(tf.gather(wanted, positions) & tf.not_equal(values, 0)), [-1])
        keys = sort_keys(tf.gather(columns, tf.gather(positions, kept)), tf.gather(values, kept))
        place, inside = counts.find(prefixes, right_shift(keys, shift))
        at = place * pieces + tf.bitwise.bitwise_and(right_shift(keys, shift - bits), pieces - 1)
        return tf.tensor_scatter_nd_add(so_far, tf.expand_dims(at, 1), tf.cast(inside, tf.int32))

    dense = rows.fold_blocks(add_block, tf.zeros([tf.size(prefixes, tf.int64) * pieces], tf.int32))
    filled = tf.reshape(tf.where(dense), [-1])
    return {"buckets": histograms.Histogram(filled, tf.cast(tf.gather(dense, filled), tf.float64))}


def sort_keys(columns: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """int64 keys that sort by column, and then by value."""
    bits = counts.float32_bits(values)
    return columns * 2**32 + tf.where(bits < 2**31, bits + 2**31, 2**32 - 1 - bits)


def _values(sort_keys: np.ndarray) -> np.ndarray:
    order = sort_keys % 2**32
    return np.where(order < 2**31, 2**32 - 1 - order, order - 2**31).astype(np.uint32).view(np.float32).astype(float)
