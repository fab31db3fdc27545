"""Private histograms. The noise and the thresholds are python-dp's, which draws its own secure randomness."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import attrs
from pydp.algorithms import numerical_mechanisms, partition_selection

from program_logic import errors

Key = TypeVar("Key")

MAX_BOUND = 1_000_000


@attrs.frozen
class Bounds:
    """What one client may add: at most `max_count` to each of at most `max_keys` keys."""

    max_keys: int
    max_count: float

    def __attrs_post_init__(self) -> None:
        for flag, bound in (("max_keys_per_client", self.max_keys), ("max_count_per_key", self.max_count)):
            if not 0 < bound <= MAX_BOUND:
                raise errors.UserError(f"`{flag}` must be above 0 and at most {MAX_BOUND:,}, not {bound}.")


@attrs.frozen
class PrivateHistogram:
    """Releases sums whose contributions respect `bounds`, with (epsilon, delta)-privacy for each client.

    Noise is scaled in units of `max_count`, in which a client adds at most 1 to a key, as python-dp's
    thresholds assume.
    """

    epsilon: float
    delta: float
    bounds: Bounds
    closed: bool  # Whether the keys are declared, rather than discovered.

    def __attrs_post_init__(self) -> None:
        if not 1e-6 <= self.epsilon <= 1e6:
            raise errors.UserError(f"`dp_epsilon` must be between 1e-6 and 1,000,000, not {self.epsilon}.")
        if not (self.delta == 0 or 1e-30 <= self.delta < 1):
            raise errors.UserError(f"`dp_delta` must be at least 1e-30 and below 1, not {self.delta}.")
        if not self.closed and not self.delta:
            raise errors.UserError(
                "Discovering keys needs `dp_delta`. Without it, declare them: `labels` for a histogram of labels, "
                "`num_features` or `hash_buckets` for one of features."
            )

    def release(self, sums: Mapping[Key, float], domain: Iterable[Key] = ()) -> dict[str, Any]:
        """The noised `counts`, of every key of `domain` if closed, and how they were made."""
        name, mechanism, deviation = min(self._mechanisms(), key=lambda candidate: candidate[2])
        unit = self.bounds.max_count
        if self.closed:
            threshold = None
            noised = {key: mechanism.add_noise(sums.get(key, 0.0) / unit) for key in domain}
        else:
            strategy = partition_selection.create_partition_strategy(
                name, self.epsilon, self.delta, self.bounds.max_keys
            )
            threshold = strategy.threshold * unit
            noised = {key: strategy.noised_value_if_should_keep(sums[key] / unit) for key in sorted(sums)}  # type: ignore[type-var]
        return {
            "epsilon": self.epsilon,
            "delta": 0.0 if self.closed and name == "laplace" else self.delta,
            "domain": "closed" if self.closed else "open",
            "mechanism": name,
            "noise_std": deviation * unit,
            "threshold": threshold,
            "max_keys_per_client": self.bounds.max_keys,
            "max_count_per_key": unit,
            "counts": {key: count * unit for key, count in noised.items() if count is not None},
        }

    def _mechanisms(self) -> Iterable[tuple[str, Any, float]]:
        """Each mechanism that applies, with its name and standard deviation."""
        laplace = numerical_mechanisms.LaplaceMechanism(self.epsilon, self.bounds.max_keys)
        yield "laplace", laplace, math.sqrt(2) * laplace.diversity
        # Once exp(epsilon) overflows, python-dp's Gaussian calibration comes out as no noise at all.
        if self.delta and self.epsilon <= 500:
            # In an open domain python-dp gives half of delta to the threshold.
            delta = self.delta if self.closed else self.delta / 2
            gaussian = numerical_mechanisms.GaussianMechanism(self.epsilon, delta, math.sqrt(self.bounds.max_keys))
            yield "gaussian", gaussian, gaussian.std
