"""Draws clients with probability proportional to size, so that a large client is not left out of most rounds."""

from collections.abc import Sequence

import numpy as np


class BySize:
    """Draws without replacement from clients whose `sizes` take few different values. Size 0 is never drawn."""

    def __init__(self, sizes: Sequence[int] | np.ndarray) -> None:
        self._sizes = np.setdiff1d(sizes, [0])
        self._members = [np.flatnonzero(np.equal(sizes, size)) for size in self._sizes]
        self._counts = np.array([len(members) for members in self._members])

    def rate(self, count: int) -> float:
        """In a cohort of `count`, a client has the probability min(1, rate * size)."""
        # The expected cohort grows linearly between the rates at which one more size becomes certain.
        rates = np.r_[0, 1 / self._sizes[::-1]]
        return float(np.interp(count, np.minimum(np.outer(rates, self._sizes), 1) @ self._counts, rates))

    def draw(self, random: np.random.Generator, count: int) -> np.ndarray:
        """The ascending positions of `count` clients, at a cost that follows `count`."""
        expected = np.round(np.cumsum(np.minimum(self.rate(count) * self._sizes, 1) * self._counts), 9)
        # One random offset rounds all sizes' shares, which keeps both their means and their total.
        taken = np.minimum(np.diff(np.floor(np.r_[0, expected] + random.random())).astype(int), self._counts)
        parts = zip(self._members, taken, strict=True)
        return np.sort(np.concatenate([own[random.choice(len(own), some, replace=False)] for own, some in parts]))
