"""Feature scaling: how it is fitted to the first pass's histograms, and how it is applied.

A model reads its columns in two ways. The *dense* ones form a matrix, and each is centred, divided by its spread and
clipped. The *sparse* ones are only multiplied, so that a zero stays a zero and costs nothing.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

# How sparse values are scaled: by a factor for each column; by that and then clipped; as sublinear tf-idf in rows of
# unit length; or not at all, because every column in use is dense.
SPARSE_SCALINGS = ("factor", "clipped", "tf_idf", "unused")
SPARSE_CLIP = 8.0
_ALL_DENSE, MOST_DENSE, _VERY_WIDE = 256, 1024, 10_000  # In columns.
_COMMON = 0.05  # The share of the rows that hold a column that is not rare.
_DENSE_CLIP = 5.0  # In spreads. A column whose own quantiles reach further is clipped at three times those.
_IQR_OF_A_NORMAL = 1.35
_SAME_UNITS = 8  # Sparse columns whose sizes are within this factor of the usual one keep their proportions.


class Distribution(NamedTuple):
    """Columns as weighted samples, with their zeros. Both are float64[columns, points], and `values` ascends."""

    values: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, quantiles: np.ndarray, held: np.ndarray) -> "Distribution":
        """From evenly spaced `quantiles` of the non-zeros, and the share of the rows, [columns], that `held` one."""
        held = np.minimum(held, 1)[:, None]
        values = np.c_[quantiles, np.where(held < 1, 0, quantiles[:, :1])]
        shares = np.c_[np.broadcast_to(held / quantiles.shape[1], quantiles.shape), 1 - held]
        order = np.argsort(values, axis=1, kind="stable")
        return cls(np.take_along_axis(values, order, 1), np.take_along_axis(shares, order, 1))

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.sum(values * self.shares, axis=1)

    def quantiles(self, levels: np.ndarray | list[float]) -> np.ndarray:
        """[columns, levels]."""
        places = np.sum(np.cumsum(self.shares, axis=1)[:, :-1, None] < levels, axis=1)
        return np.take_along_axis(self.values, places, 1)

    def is_numeric(self) -> np.ndarray:
        """bool[columns]: whether a column takes more than two values."""
        return np.count_nonzero(np.diff(self.values), axis=1) > 1

    def scaled(self, dense_scaling: np.ndarray) -> "Distribution":
        centre, factor, low, high = dense_scaling[:, :, None]
        return self._replace(values=np.clip((self.values - centre) * factor, low, high))


def are_word_counts(frequency: np.ndarray, size: np.ndarray, rows: float) -> bool:
    """Whether there are many rare columns that each hold small counts, and not only ones.

    `frequency` is how many of the `rows` hold each column, and `size` the geometric mean of its values' magnitudes.
    """
    rare = (frequency > 0) & (frequency < _COMMON * rows)
    if not _is_sparse(frequency, rows) or np.mean(size[rare] >= 1) < 0.99:
        return False
    return bool(1.01 < _usual_size(frequency[rare], size[rare]) < 4)


def choose_dense(frequency: np.ndarray, size: np.ndarray, rows: float) -> np.ndarray:
    """The columns to read as a matrix, ascending. The arguments are those of `are_word_counts`.

    A narrow table is all dense, and a wide one has its common columns dense, one-hot codes too. Text and very wide data
    stay sparse, but for a common column whose values are unlike the rare ones': a measurement beside the words.
    """
    used = np.count_nonzero(frequency)
    chosen = frequency >= (_COMMON * rows if used > _ALL_DENSE else 1)
    if _is_sparse(frequency, rows):
        usual = _usual_size(frequency * ~chosen, size)
        if are_word_counts(frequency, size, rows):
            chosen &= (size < 1) | (size >= 4)
        elif abs(usual - 1) > 0.01:
            chosen &= np.abs(np.log(size / usual)) > np.log(_SAME_UNITS)
        elif used > _VERY_WIDE:
            chosen &= np.abs(size - 1) > 0.01
    columns = np.flatnonzero(chosen)
    return np.sort(columns[np.argsort(-frequency[columns], kind="stable")[:MOST_DENSE]])


def _usual_size(frequency: np.ndarray, size: np.ndarray) -> float:
    return float(np.exp(np.average(np.log(size), weights=frequency)))


def _is_sparse(frequency: np.ndarray, rows: float) -> bool:
    rare = frequency[frequency < _COMMON * rows]
    return np.count_nonzero(frequency) > _ALL_DENSE and rare.sum() >= frequency.sum() / 4


def fit_dense(columns: Distribution, varies: np.ndarray | bool = False) -> np.ndarray:
    """float32[4, columns]: each one's centre, the factor that follows, and the bounds that it is then clipped to.

    A column with one value gets the factor 0, unless `varies` says that it has others, too rare to be in `columns`.
    """
    lower, median, upper = columns.quantiles([0.25, 0.5, 0.75]).T
    mean, numeric = columns.mean(columns.values), columns.is_numeric()
    deviation = np.sqrt(columns.mean(np.square(columns.values - mean[:, None])))
    spread = np.where(upper > lower, np.maximum((upper - lower) / _IQR_OF_A_NORMAL, deviation / 50), deviation)
    # The two values of an indicator end up 2 apart, however rare one of them is.
    spread = np.where(numeric, spread, np.ptp(columns.values, axis=1) / 2)
    centre = np.where(numeric, median, mean).astype(np.float32)
    has_spread = np.ptp(columns.values, axis=1) > 0
    factor = (has_spread | varies) / np.maximum(np.where(has_spread, spread, np.abs(centre)), 1e-30)
    low, high = (3 * (columns.values[:, end] - centre) * factor for end in (0, -1))
    return np.array([centre, factor, np.minimum(low, -_DENSE_CLIP), np.maximum(high, _DENSE_CLIP)], np.float32)


def factors_only(factor: np.ndarray) -> np.ndarray:
    """What `fit_dense` gives, for dense columns that are neither centred nor clipped."""
    return np.array(np.broadcast_arrays(0, factor, -np.inf, np.inf), np.float32).clip(-3e38, 3e38)


def fit_sparse(frequency: np.ndarray, size: np.ndarray) -> np.ndarray:
    """A factor for each column that brings large values down to about 1. Small ones keep their proportions."""
    usual = _usual_size(frequency, size)
    alike = (np.abs(np.log(size / usual)) < np.log(_SAME_UNITS)) & (usual <= 1) & (size <= 2)
    return np.clip(usual, 0.02, 1) / np.where(alike, usual, size) * (frequency > 0)


def idf(frequency: np.ndarray, rows: float) -> np.ndarray:
    """The smoothed inverse document frequency of each column that `frequency` of the rows hold; 0 if none does."""
    return (1 + np.log((1 + rows) / (1 + np.minimum(frequency, rows)))) * (frequency > 0)


def dense_matrix(row_count: tf.Tensor, rows: tf.Tensor, places: tf.Tensor, values: tf.Tensor, size: Any) -> tf.Tensor:
    """float32[row_count, size] from entries at `rows` and `places`. Those whose place is `size` are left out."""
    cells = tf.where(places < size, tf.cast(rows, tf.int32) * size + places, -1)
    return tf.reshape(tf.math.unsorted_segment_sum(values, cells, row_count * size), [row_count, size])


def scale_dense(values: tf.Tensor, dense_scaling: tf.Tensor) -> tf.Tensor:
    """Scales float32[rows, columns] by what `fit_dense` gave."""
    centre, factor, low, high = tf.unstack(dense_scaling, 4)
    return tf.maximum(tf.minimum(tf.math.multiply_no_nan(values - centre, factor), high), low)


def scale_sparse(kind: str, values: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Scales entries by their columns' `factors`. Under tf-idf each row must then be divided by its `row_length`."""
    if kind == "tf_idf":
        sizes = tf.abs(values)
        values = tf.sign(values) * (tf.minimum(sizes, 1) + tf.math.log(tf.maximum(sizes, 1)))
    return tf.clip_by_value(values * factors, -SPARSE_CLIP, SPARSE_CLIP) if kind == "clipped" else values * factors


def length_terms(scaled: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """What entries add to their row's squared length. A warm start's new words have negative factors, and add 0."""
    return tf.square(scaled) * tf.cast(factors > 0, tf.float32)


def row_length(squares: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.maximum(squares, 1))
