"""Noisy questions about tallies of the clients, which together cost one Gaussian mechanism.

Gaussian mechanisms whose 1 / noise_multiplier**2 add up to a fixed total compose to one with that total, also
when each is chosen after seeing the answers before it.
"""

import math
import statistics
from collections.abc import Iterable, Iterator

import numpy as np

# The chance that a histogram shows a bucket which at most one client holds.
FALSE_ALARM = 2e-4


class Curator:
    """Answers about vectors that one client moves by at most 1 in L2 norm.

    Each question takes a `share` of the budget that is still left, so no sequence of them can overspend.
    """

    def __init__(self, noise_multiplier: float, rng: np.random.Generator) -> None:
        self._precision, self._rng = noise_multiplier**-2, rng

    def noised(self, values: np.ndarray, share: float) -> tuple[np.ndarray, float]:
        """`values` with noise, and the noise's standard deviation."""
        deviation = self._spend(share)
        return values + self._rng.normal(0, deviation, values.shape), deviation

    def significant(self, values: np.ndarray, share: float) -> np.ndarray:
        """`values` with noise, and 0 wherever noise or a single client could account for the result."""
        (found,) = self.significant_rows([values], values.size, share)
        return found

    def significant_rows(self, rows: Iterable[np.ndarray], size: int, share: float) -> Iterator[np.ndarray]:
        """`significant` for one vector of `size` values that is too large to hold, a part at a time."""
        deviation = self._spend(share)
        threshold = 1 - deviation * statistics.NormalDist().inv_cdf(FALSE_ALARM / size)
        for row in rows:
            noised = row + self._rng.normal(0, deviation, row.shape)
            yield np.where(noised > threshold, noised, 0)

    def quantile(self, histogram: np.ndarray, level: float, share: float) -> int | None:
        """The bucket at quantile `level` among the significant ones, if there are any."""
        cumulative = np.cumsum(self.significant(histogram, share))
        return int(np.searchsorted(cumulative, level * cumulative[-1])) if cumulative[-1] else None

    def _spend(self, share: float) -> float:
        if not 0 < share <= 1 or not self._precision:
            raise ValueError("A question needs a share in (0, 1] of a budget that is not used up.")
        spent = share * self._precision
        self._precision -= spent
        return 1 / math.sqrt(spent)
