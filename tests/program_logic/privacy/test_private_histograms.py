import asyncio
import collections

import numpy as np
import pytest
import tensorflow as tf

from program_logic import UserError
from program_logic.computations.first_pass.counts import Counts
from program_logic.privacy import bounds
from program_logic.privacy.histograms import Bounds, PrivateHistogram


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize(("keys", "mechanism"), [(1, "laplace"), (64, "gaussian")])
def test_the_smaller_noise_is_picked_and_has_the_stated_scale(closed, keys, mechanism):
    sums = dict.fromkeys(range(20_000), 1e5)
    released = PrivateHistogram(1, 1e-5, Bounds(keys, 10), closed).release(sums, sums)
    noise = np.array(list(released["counts"].values())) - 1e5
    assert released["mechanism"] == mechanism
    assert released["noise_std"] <= np.sqrt(2) * keys * 10 * (1 + 1e-9)
    assert np.sqrt(np.mean(noise**2)) == pytest.approx(released["noise_std"], rel=0.06)


def test_a_closed_domain_reports_every_declared_key_and_no_other():
    released = PrivateHistogram(1, 0, Bounds(64, 1), closed=True).release({1: 5.0, 9: 1e6}, [1, 2])
    assert (released["mechanism"], released["delta"], list(released["counts"])) == ("laplace", 0, [1, 2])
    assert released["counts"][2] != 0


@pytest.mark.parametrize("epsilon", [1, 1e4])
def test_an_open_domain_hides_keys_of_one_client(epsilon):
    sums = {**dict.fromkeys(range(1000), 10.0), -1: 1e5}
    released = PrivateHistogram(epsilon, 1e-12, Bounds(4, 10), closed=False).release(sums)
    assert list(released["counts"]) == [-1]
    assert released["noise_std"] > 1e-3


def test_an_open_domain_needs_delta():
    with pytest.raises(UserError, match="`dp_delta`"):
        PrivateHistogram(1, 0, Bounds(1, 1), closed=False)


def test_each_client_keeps_its_largest_amounts_clamped():
    rng = np.random.default_rng(0)
    amounts = rng.normal(0, 3, (30, 7))
    amounts[0] = [np.nan, np.inf, -np.inf, 1, 2, 0, -1]
    owners, keys = np.indices(amounts.shape).reshape(2, -1)
    entries = Counts(tf.constant(owners, tf.int32), tf.constant(keys), tf.constant(amounts.ravel()))
    kept = collections.defaultdict(list)
    for owner, _, amount in zip(*bounds.clamp(entries, 3, 4, tf.range(30)), strict=True):
        kept[int(owner)].append(float(amount))
    for owner, row in enumerate(amounts):
        assert kept[owner] == sorted(np.minimum(row[row > 0], 4), reverse=True)[:3]


@pytest.mark.parametrize(
    ("of", "labels", "expected"),
    [
        ("labels", None, {-1: 2, 7: 2, 0.5: 1}),
        ("labels", (-1, 0, 0.5), {-1: 2, 0: 1, 0.5: 1}),
        ("features", None, {1: 3, 2: 2}),
        ("feature_values", None, {1: 0.5, 3: 3.5}),
    ],
)
def test_sums_are_bounded_for_each_client_of_a_site(in_process, population_of, private_loader, of, labels, expected):
    texts = "-1 1:-1 2:-1\n-1 2:-1\n-1 2:1 3:1.5\n", "7 1:-5 3:100\n7 1:1\n-0 5000:1\n", "0.5 1:0.5\n", "", "bad\n"
    source = population_of(*texts)
    assert asyncio.run(bounds.clamped_sums(source, private_loader, of, Bounds(1, 2), labels)) == expected


@pytest.mark.parametrize(("epsilon", "keys", "count"), [(5, 1, 16), (5, 16, 16), (1, 64, 1), (50, 4, 0.5)])
def test_neighbouring_populations_differ_by_no_more_than_epsilon_and_delta(epsilon, keys, count):
    """The client fills every key that it may: first keys that nobody else holds, and then keys at the threshold."""
    delta, draws = 0.01, 40_000 // (keys + 4)
    histogram = PrivateHistogram(epsilon, delta, Bounds(keys, count), closed=False)

    def shown(amount):
        sums = dict.fromkeys(range(keys), amount) if amount else {}
        return np.mean([bool(histogram.release(sums)["counts"]) for _ in range(draws)])

    threshold = histogram.release({})["threshold"]
    for others in 0, threshold / 2:
        without = shown(others)
        assert shown(others + count) <= np.exp(epsilon) * (without + bool(others) * 5 / draws) + delta + 5 * np.sqrt(
            delta / draws
        )
    assert shown(2 * threshold) > 0.95
