"""Private histograms. The noise is python-dp's, which draws its own secure randomness."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import attrs
from pydp.algorithms import numerical_mechanisms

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

    An open domain shows only the keys whose noised sum passes a threshold (Wilson et al., "Differentially Private
    SQL with Bounded User Contribution", 2020).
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
        keys = domain if self.closed else sorted(sums)  # type: ignore[type-var]
        noised = {key: mechanism.add_noise(sums.get(key, 0.0) / unit) * unit for key in keys}
        threshold = None if self.closed else self._threshold(name, deviation) * unit
        return {
            "epsilon": self.epsilon,
            "delta": 0.0 if self.closed and name == "laplace" else self.delta,
            "domain": "closed" if self.closed else "open",
            "mechanism": name,
            "noise_std": deviation * unit,
            "threshold": threshold,
            "max_keys_per_client": self.bounds.max_keys,
            "max_count_per_key": unit,
            "counts": {key: count for key, count in noised.items() if threshold is None or count > threshold},
        }

    def _threshold(self, name: str, deviation: float) -> float:
        """In units of `max_count`: what any of the keys that one client alone holds passes with a chance of delta.

        It has at most `max_keys` of them, each with a sum of at most 1.
        """
        chance = self.delta / self.bounds.max_keys
        if name == "laplace":
            return 1 + deviation / math.sqrt(2) * max(math.log(0.5 / chance), 0)
        return 1 - deviation * statistics.NormalDist().inv_cdf(chance / 2)

    def _mechanisms(self) -> Iterable[tuple[str, Any, float]]:
        """Each mechanism that applies, with its name and standard deviation."""
        laplace = numerical_mechanisms.LaplaceMechanism(self.epsilon, self.bounds.max_keys)
        yield "laplace", laplace, math.sqrt(2) * laplace.diversity
        # Once exp(epsilon) overflows, python-dp's Gaussian calibration comes out as no noise at all.
        if self.delta and self.epsilon <= 500:
            # In an open domain, half of delta goes to the threshold.
            delta = self.delta if self.closed else self.delta / 2
            gaussian = numerical_mechanisms.GaussianMechanism(self.epsilon, delta, math.sqrt(self.bounds.max_keys))
            yield "gaussian", gaussian, gaussian.std
