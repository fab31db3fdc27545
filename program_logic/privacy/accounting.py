"""What Gaussian mechanisms cost together, and how much noise a budget calls for, by `dp_accounting`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import dp_accounting
import numpy as np

from program_logic import errors


class Mechanism(NamedTuple):
    """Gaussian noise on a sum over clients, each of which takes part with probability `sampling_rate`."""

    noise_multiplier: float  # The noise's standard deviation over the most that one client moves the sum.
    sampling_rate: float = 1.0


class Thresholded(NamedTuple):
    """A `Mechanism` over keys that are not declared. With chance `delta`, it shows one that a single client holds."""

    noise_multiplier: float
    sampling_rate: float
    delta: float


Events = Mapping[Any, int]  # How many times each `Mechanism` or `Thresholded` ran.


@attrs.frozen
class Budget:
    """An (epsilon, delta) guarantee, by privacy loss distributions. It is for mechanisms that are fixed in advance."""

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
        happened = tuple(sorted((Mechanism(*each[:2]), count) for each, count in events.items() if count))
        delta = self._delta_left(events)
        return _epsilon(happened, delta, self._grid) if delta > 0 else math.inf

    def calibrate(self, sampling_rate: float = 1.0, count: int = 1, after: Events | None = None) -> Mechanism:
        """The least noise, to 0.1%, with which `count` runs of a mechanism fit in what `after` has left."""
        if self.spent(after or {}) > 0.99 * self.epsilon:
            raise ValueError("Nothing is left of the budget.")
        # The search is over 1 / noise, up from 0, and has a floor, because a PLD's size grows as 1 / noise**2.
        floor = self.least_noise
        guess = max(8 * sampling_rate * math.sqrt(count) / self.epsilon, 2 / math.sqrt(self.epsilon))

        def event(inverse: float) -> dp_accounting.DpEvent:
            tried = [(Mechanism(max(guess / inverse, floor), sampling_rate), count)] if inverse else []
            return dp_accounting.ComposedDpEvent([_event(m, n) for m, n in (*(after or {}).items(), *tried)])

        try:  # The margin covers the rounding by which `spent` differs.
            found = dp_accounting.calibrate_dp_mechanism(
                self._accountant, event, 0.9998 * self.epsilon, self._delta_left(after or {}), tol=1e-3
            )
        except dp_accounting.mechanism_calibration.NoBracketIntervalFoundError:
            found = math.inf
        return Mechanism(max(guess / found, floor), sampling_rate)

    @property
    def least_noise(self) -> float:
        """The smallest noise multiplier that `calibrate` gives."""
        return min(0.3, 0.25 / math.sqrt(self.epsilon))

    def _accountant(self) -> dp_accounting.PrivacyAccountant:
        return dp_accounting.pld.PLDAccountant(value_discretization_interval=self._grid)

    def _delta_left(self, events: Events) -> float:
        return self.delta - sum(each.delta * count for each, count in events.items() if isinstance(each, Thresholded))

    @property
    def _grid(self) -> float:
        return max(self.epsilon / 2000, 5e-5)


@attrs.frozen
class AdaptiveBudget(Budget):
    """A `Budget` that also holds if each mechanism is chosen after seeing the answers before it.

    It is the Rényi filter of Feldman and Zrnic, "Individual Privacy Accounting via a Rényi Filter" (2021): divergences
    add up at one order, which the budget alone sets. That takes about a tenth more noise, and more
    where the sampling rate is below about 0.01.
    """

    def spent(self, events: Events) -> float:
        order, delta = _best_order(self.epsilon, self.delta), self._delta_left(events)
        total = sum(count * _divergence(Mechanism(*each[:2]), order) for each, count in events.items() if count)
        return float(dp_accounting.rdp.compute_epsilon([order], [total], delta)[0]) if delta > 0 else math.inf

    def _accountant(self) -> dp_accounting.PrivacyAccountant:
        return dp_accounting.rdp.RdpAccountant([_best_order(self.epsilon, self.delta)])


@functools.cache
def _best_order(epsilon: float, delta: float) -> int:
    """The order at which one Gaussian mechanism needs the least noise, by Canonne, Kamath and Steinke's conversion."""
    orders = np.arange(2, 10_000)
    allowed = epsilon - np.log1p(-1 / orders) + np.log(delta * orders) / (orders - 1)
    return int(orders[np.argmax(allowed / orders)])


@functools.lru_cache(maxsize=2**14)
def _divergence(mechanism: Mechanism, order: int) -> float:
    # With very much noise, rounding can take it just below 0.
    return abs(float(dp_accounting.rdp.RdpAccountant([order]).compose(_event(mechanism, 1)).rdp[0]))


def _event(mechanism: Mechanism | Thresholded, count: int) -> dp_accounting.DpEvent:
    noise = dp_accounting.GaussianDpEvent(mechanism.noise_multiplier)
    return dp_accounting.SelfComposedDpEvent(dp_accounting.PoissonSampledDpEvent(mechanism.sampling_rate, noise), count)


@functools.lru_cache(maxsize=64)
def _epsilon(events: tuple[tuple[Mechanism, int], ...], delta: float, grid: float) -> float:
    """What `PLDAccountant` computes, but with each mechanism's PLD built once."""
    total = dp_accounting.pld.privacy_loss_distribution.identity(grid)
    for mechanism, count in events:
        losses = _losses(mechanism, grid)
        total = total.compose(losses.self_compose(count) if count > 1 else losses)
    return float(total.get_epsilon_for_delta(delta))


@functools.lru_cache(maxsize=4)
def _losses(mechanism: Mechanism, grid: float) -> dp_accounting.pld.privacy_loss_distribution.PrivacyLossDistribution:
    return dp_accounting.pld.privacy_loss_distribution.from_gaussian_mechanism(
        mechanism.noise_multiplier, sampling_prob=mechanism.sampling_rate, value_discretization_interval=grid
    )
