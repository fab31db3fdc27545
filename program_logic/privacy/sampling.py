"""Poisson sampling of clients, the sampling that the accountant assumes."""

from collections.abc import Callable

import attrs
import numpy as np
import tensorflow_federated as tff

from program_logic.data import source as source_lib


@attrs.frozen
class PoissonDataSource(tff.program.FederatedDataSource):
    """Cohorts that hold each client of `source` independently, with probability `rate`. One may be empty.

    `randomness` gives the generator for the cohort that is about to be selected.
    """

    source: source_lib.SvmlightDataSource
    rate: float
    randomness: Callable[[], np.random.Generator]

    @property
    def federated_type(self) -> tff.FederatedType:
        return self.source.federated_type

    def iterator(self) -> "PoissonIterator":
        return PoissonIterator(self)


@attrs.define
class PoissonIterator(tff.program.FederatedDataSourceIterator):
    """Its state is `position`, the number of cohorts so far, which says nothing of who was in them."""

    _source: PoissonDataSource
    position: int = 0

    @property
    def federated_type(self) -> tff.FederatedType:
        return self._source.federated_type

    def at(self, position: int) -> "PoissonIterator":
        return PoissonIterator(self._source, position)

    def select(self, k: int | None = None) -> list[np.ndarray]:
        """A cohort of random size: `k` is ignored."""
        source, rng = self._source.source, self._source.randomness()
        population = len(source.clients)
        # The same distribution as a coin for each client, at a cost that follows the cohort.
        chosen = rng.choice(population, rng.binomial(population, self._source.rate), replace=False, shuffle=False)
        self.position += 1
        return source.arrange(np.sort(chosen).tolist())

    def to_bytes(self) -> bytes:
        raise TypeError(_NOT_SERIALISABLE)

    @classmethod
    def from_bytes(cls, buffer: bytes) -> "PoissonIterator":
        raise TypeError(_NOT_SERIALISABLE)


_NOT_SERIALISABLE = "Private cohorts depend on a secret, which is never serialised: keep `position`, and use `at`."
