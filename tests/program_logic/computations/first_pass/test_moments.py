import asyncio

import numpy as np

from program_logic.computations.first_pass import histograms, moments
from program_logic.models import scaling


def test_a_sample_of_very_few_rows_gives_way_to_all_rows(in_process, plain_loader, population_of, as_svmlight):
    x = np.random.default_rng(0).normal(size=(200, 12)).round(3)
    source = population_of(as_svmlight(x, np.arange(200) % 2), sites=1)

    def sums(share):
        argument = np.r_[1, 1, 0, 1, share, np.arange(12), scaling.factors_only(np.ones(12)).ravel()]
        found = asyncio.run(histograms.sum_histograms(source, plain_loader, moments.count_moments, argument))
        return found["sampled"].sums[0], found["products"].dense(144).reshape(12, 12)

    weight, products = sums(0.01)  # Two rows, which could be read off their products.
    np.testing.assert_allclose(weight, 2, rtol=1e-6)
    np.testing.assert_allclose(products, 0.01 * x.T @ x, atol=1e-5)
    weight, products = sums(0.25)
    assert abs(weight - 50) <= 2 and np.abs(products - 0.25 * x.T @ x).max() > 1
