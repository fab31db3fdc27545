"""What Gaussian mechanisms cost together, and how much noise a budget calls for, by `dp_accounting`'s PLDs."""

import collections
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import attrs
from dp_accounting.pld import privacy_loss_distribution

from program_logic import errors


class Mechanism(NamedTuple):
    """Gaussian noise on a sum over clients, each of which takes part with probability `sampling_rate`."""

    noise_multiplier: float  # The noise's standard deviation over the most that one client moves the sum.
    sampling_rate: float = 1.0


Events = Mapping[Mechanism, int]  # How many times each mechanism ran.


@attrs.frozen
class Budget:
    """An (epsilon, delta) guarantee between populations that differ by one client's whole data."""

    epsilon: float
    delta: float

    def __attrs_post_init__(self) -> None:
        # Beyond these bounds the accountant's floating-point error is no longer negligible.
        if not 1e-2 <= self.epsilon <= 1e6:
            raise errors.UserError(f"`dp_epsilon` must be between 0.01 and 1,000,000, not {self.epsilon}.")
        if not 1e-12 <= self.delta < 1:
            raise errors.UserError(f"`dp_delta` must be at least 1e-12 and below 1, not {self.delta}.")

    def spent(self, events: Events) -> float:
        """The epsilon of `events` at this delta. The grid of losses errs upward, typically by a part in 10,000."""
        happened = tuple(sorted((mechanism, count) for mechanism, count in events.items() if count))
        return _epsilon(happened, self.delta, self._grid)

    def calibrate(self, sampling_rate: float = 1.0, count: int = 1, after: Events | None = None) -> Mechanism:
        """The least noise, to 0.1%, with which `count` runs of a mechanism fit in what `after` has left."""
        earlier = collections.Counter(after)
        if self.spent(earlier) > 0.99 * self.epsilon:
            raise ValueError("Nothing is left of the budget.")

        def fits(noise: float) -> bool:
            return self.spent(earlier + collections.Counter({Mechanism(noise, sampling_rate): count})) <= self.epsilon

        # The search comes down from above and has a floor, because a PLD's size grows as 1 / noise**2.
        floor = min(0.3, 0.25 / math.sqrt(self.epsilon))
        high = max(floor, 8 * sampling_rate * math.sqrt(count) / self.epsilon, 2 / math.sqrt(self.epsilon))
        while not fits(high):
            high *= 2
        while high > floor and fits(high / 1.5):
            high /= 1.5
        low = high / 1.5
        while high > floor and high > 1.001 * low:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if fits(middle) else (middle, high)
        return Mechanism(high, sampling_rate)

    @property
    def _grid(self) -> float:
        return max(self.epsilon / 2000, 5e-5)


@functools.lru_cache(maxsize=64)
def _epsilon(events: tuple[tuple[Mechanism, int], ...], delta: float, grid: float) -> float:
    """What `PLDAccountant` computes, but with each mechanism's PLD built once."""
    total = privacy_loss_distribution.identity(grid)
    for mechanism, count in events:
        losses = _losses(mechanism, grid)
        total = total.compose(losses.self_compose(count) if count > 1 else losses)
    return float(total.get_epsilon_for_delta(delta))


@functools.lru_cache(maxsize=4)
def _losses(mechanism: Mechanism, grid: float) -> privacy_loss_distribution.PrivacyLossDistribution:
    return privacy_loss_distribution.from_gaussian_mechanism(
        mechanism.noise_multiplier, sampling_prob=mechanism.sampling_rate, value_discretization_interval=grid
    )
