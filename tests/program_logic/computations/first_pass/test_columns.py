import asyncio

import numpy as np
import pytest

import program_logic as fl
from program_logic.computations.first_pass import columns, statistics
from program_logic.data import source as source_lib


@pytest.fixture
def robust(in_process, plain_loader, population_of):
    def run(*texts, skip=False, **layout):
        declared = fl.Declared(feature_scaling="robust")
        return asyncio.run(fl.survey(population_of(*texts, **layout), plain_loader, declared, skip))

    return run


def pooled_quantiles(column):
    return np.quantile(column[column != 0].astype(np.float32), columns.LEVELS + 1e-12, method="inverted_cdf")


@pytest.mark.parametrize("rows", [40, 3000])
def test_quantiles_are_those_of_the_pooled_rows_in_any_units(robust, as_svmlight, rows):
    rng = np.random.default_rng(rows)
    z = rng.normal(size=(8, rows))
    x = np.c_[
        1995 + 8 * z[0],
        1e-3 + 1e-4 * z[1],
        -1.7e9 + 1e3 * z[2],
        np.exp(3 * z[3]),
        z[4] / z[5],
        np.r_[-999, z[6, 1:]],
        1e30 * z[7] * (z[0] > 0),
    ]
    found = robust(*(as_svmlight(x[part::3], np.arange(rows)[part::3] % 2) for part in range(3))).columns
    assert (found.common.tolist(), found.counts) == (list(range(7)), False)
    np.testing.assert_array_equal(found.frequency, (x != 0).sum(0))
    for quantiles, column in zip(found.quantiles, x.T, strict=True):
        right = pooled_quantiles(column)
        assert np.abs(quantiles - right).max() <= 0.01 * (right[96] - right[31])
    assert found.size[:3] == pytest.approx([1995, 1e-3, 1.7e9], rel=0.05)
    assert 0.3 < found.size[5] < 1


def test_columns_of_few_values_are_exact_in_every_layout(robust, as_svmlight):
    rng = np.random.default_rng(0)
    choices = [0, 1], [-1, 1], [1 / 3, -2 / 3, 0.1], range(1990, 2020), [7.7], [1, 1 + 2**-23]
    x = np.transpose([rng.choice(values, 400) for values in choices])
    texts = [as_svmlight(x[part::4], np.arange(100) % 2) for part in range(4)]
    found, again = (robust(*texts, sites=sites).columns for sites in (2, None))
    np.testing.assert_array_equal(found.quantiles, [pooled_quantiles(column) for column in x.T])
    np.testing.assert_equal((again.quantiles, again.size), (found.quantiles, found.size))
    assert found.size[:2].tolist() == [1, 1]


def test_wide_counts_get_quantiles_for_the_commonest_columns_only(robust):
    common = "".join(f"{row % 2} " + " ".join(f"{i}:{i}" for i in range(1, 301)) + "\n" for row in range(30))
    found = robust(f"{common}1 5000000:4\n0 350:2\n", "1 7:x 9:9\n", "1 400:1\n 401:1\n", skip=True).columns
    assert (found.common.tolist(), found.counts) == (list(range(1, 301)), True)
    np.testing.assert_array_equal(found.quantiles.T, np.tile(found.common, (128, 1)))
    assert found.frequency[[0, 7, 350, 400, 5000000]].tolist() == [0, 30, 1, 0, 1]
    assert found.size[[0, 350, 5000000]].tolist() == [1, 2, 4]


def test_sites_send_no_largest_value_unless_asked(in_process, plain_loader, population_of):
    found = asyncio.run(statistics.collect_statistics(population_of("1 1:5\n"), plain_loader, peaks=False))
    assert not len(found.columns.peaks)


def test_many_clients_give_their_sizes_in_the_order_of_the_source(robust, monkeypatch):
    monkeypatch.setattr(source_lib, "_GROUP_CLIENTS", 20)
    rows = np.random.default_rng(0).integers(1, 40, 51)
    texts = ["".join(f"{row % 2} 1:1\n" for row in range(count)) for count in rows]
    assert robust(*texts, "", "bad", skip=True).client_sizes.tolist() == [*2 ** np.ceil(np.log2(rows)), 0, 0]
    assert robust(*texts[:50], name="few").client_sizes is None
