import numpy as np
import pytest

from program_logic.models import candidates, scaling

LEVELS = (np.arange(128) + 0.5) / 128


def distribution(*columns):
    quantiles = [np.quantile(column[column != 0], LEVELS, method="lower") for column in columns]
    return scaling.Distribution.of(np.array(quantiles), np.array([np.mean(column != 0) for column in columns]))


def scaled(column):
    matrix = column[:, None].astype(np.float32)
    return scaling.scale_dense(matrix, scaling.fit_dense(distribution(column))).numpy()[:, 0]


@pytest.mark.parametrize("seed", range(10))
def test_scaling_undoes_units_and_ignores_a_stray_value(seed):
    rng = np.random.default_rng(seed)
    tidy = rng.normal(size=3000)
    unit = 10.0 ** rng.integers(-8, 9)
    written = (tidy + rng.uniform(-300, 300)) * unit
    written[0] = -1e6 * unit
    found = scaled(written)
    np.testing.assert_allclose(found[1:], tidy[1:], atol=0.25)
    assert -10 < found[0] <= -5


def test_indicators_constants_and_mostly_zero_columns():
    rng = np.random.default_rng(0)
    rare = (rng.random(2000) < 0.01) * 7.0
    assert np.ptp(scaled(rare)) == pytest.approx(2)
    assert scaled(rare).mean() == pytest.approx(0, abs=1e-6)
    assert not scaled(np.full(2000, 3.0)).any()
    assert scaled((rng.random(2000) < 0.1) * rng.exponential(1e4, 2000)).std() == pytest.approx(1, abs=0.1)


def test_ramps_are_centred_and_leave_out_indicators():
    rng = np.random.default_rng(0)
    columns = rng.lognormal(size=4000), rng.integers(2, size=4000) * 1.0, rng.integers(4, size=4000) * 1.0
    source, start, slope, mean = candidates.fit_ramps(distribution(*columns))
    assert np.bincount(source.astype(int)).tolist() == [24, 0, 3]
    heights = np.clip((np.array(columns)[source.astype(int)].T - start) * slope, 0, 1)
    np.testing.assert_allclose(heights.mean(axis=0), mean, atol=0.01)


def test_which_columns_are_dense():
    ranks = np.arange(1, 5001)
    words, counts = 9000 / ranks**0.7, 1 + 1 / ranks**0.1
    assert scaling.are_word_counts(words, counts, 10_000)
    assert not scaling.are_word_counts(words, np.ones(5000), 10_000)  # One-hot columns.
    assert not scaling.are_word_counts(words, counts / 20, 10_000)  # Already tf-idf.
    assert scaling.choose_dense(words, counts, 10_000).tolist() == []
    assert scaling.choose_dense(np.r_[words, 10_000], np.r_[counts, 40], 10_000).tolist() == [5000]  # An age.
    assert scaling.choose_dense(words, counts / 20, 10_000).tolist() == []
    assert scaling.choose_dense(words, np.ones(5000), 10_000).tolist() == np.flatnonzero(words >= 500).tolist()
    assert scaling.choose_dense(np.r_[words, np.ones(9000)], np.ones(14_000), 10_000).tolist() == []
    assert scaling.choose_dense(np.array([0, 1, 900]), np.ones(3), 1000).tolist() == [1, 2]
    assert len(scaling.choose_dense(np.full(784, 200), np.full(784, 120), 1000)) == 784  # Pixels.


def test_sparse_factors_keep_proportions_unless_units_differ():
    sizes = np.array([0.05, 0.1, 0.02, 5000, 1e-6, 1])
    factors = scaling.fit_sparse(np.array([900, 900, 900, 5, 5, 0]), sizes)
    np.testing.assert_allclose(factors[:3], 1)
    np.testing.assert_allclose(factors[3:] * sizes[3:], [0.046, 0.046, 0], atol=0.002)
