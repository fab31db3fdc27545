"""A site whose graphs run on the engine, while its files are read and cached in this process."""

import collections

import numpy as np

from program.runtimes.in_process import client_cache, loading
from program.runtimes.values import Value
from program.site.engine.runner import EngineRunner
from program_logic.data import packing

_COHORTS_KEPT = 2  # Where every round takes every client, these are the training and the test clients.


class EngineSite(loading.LoadingSite):
    """Hands each cohort to the engine, which keeps the latest, so that a cohort that recurs is not copied again."""

    def __init__(self, engine: EngineRunner, client_files: loading.ClientFiles) -> None:
        super().__init__(engine, client_files)
        self.engine = engine
        self._kept: collections.OrderedDict[tuple, Value] = collections.OrderedDict()

    def cohort(self, load: loading.Load, spare: client_cache.ClientBuffer) -> Value:
        return self.hand_over(load, super().cohort(load, spare))

    def hand_over(self, load: loading.Load, cohort: packing.Clients) -> Value:
        """`cohort` as a value on the engine."""
        assert load.pack
        short = short_fields(cohort)
        key = self.engine.connection, id(load.pack), key_of(short)
        if key not in self._kept:
            while len(self._kept) >= _COHORTS_KEPT:
                self._kept.popitem(last=False)
            self._kept[key] = self.engine.hold((*short, *without_gaps(cohort)), load.pack.type_signature.result)
        self._kept.move_to_end(key)
        return self._kept[key]


def short_fields(cohort: packing.Clients) -> tuple[np.ndarray, ...]:
    """The fields that come before those of `without_gaps`."""
    return cohort._replace(shifts=np.zeros_like(cohort.shifts))[: packing.FIRST_LONG_FIELD]


def key_of(short: tuple[np.ndarray, ...]) -> tuple:
    """Equal for equal cohorts, since their short fields hold a hash of each client."""
    return tuple(tuple(field.ravel().tolist()) for field in short)


def without_gaps(cohort: packing.Clients) -> list[np.ndarray]:
    """The clients' own parts of the cache's long arrays."""
    sizes = cohort.headers[:, : packing.DIGEST]
    stops = sizes.cumsum(axis=0) + cohort.shifts
    spans = [list(map(slice, *ends)) for ends in zip((stops - sizes).T.tolist(), stops.T.tolist(), strict=True)]
    return [
        np.concatenate([array[:0], *(array[span] for span in spans[count])])
        for array, count in zip(cohort[packing.FIRST_LONG_FIELD :], packing.COUNTED_BY, strict=True)
    ]
