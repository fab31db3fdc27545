"""Parsed clients, kept within a byte budget and read again when their file changes.

They lie end to end in a few long arrays, which a round reads in place: choosing a cohort copies only its headers.
"""

import math
import mmap
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from program_logic.data import packing
from program_logic.data.svmlight import files

# Untouched pages cost nothing, so the long arrays start out long enough for most: a new length is a compilation.
_FIRST_LENGTH, _FIRST_CLIENTS = 2**21, 2**8
_ENTRY_OVERHEAD = 512  # What a client's key and version take, which counts for tiny clients.
_MOST_BYTES = 2**33  # Positions are int32, and the shortest item takes 4 bytes.
_FEW_CLIENTS = 16  # So few files are looked at before every use.


class ClientBuffer:
    """Packed clients, numbered as they are added. What was handed out stays as it is until `clear`."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self.clear()

    def clear(self) -> None:
        self._used = [0] * len(packing.Clients._fields)

    def add(self, client: packing.Clients) -> int:
        """Copies one client in, and returns its number."""
        used = packing.Clients(*self._used)
        # Until a cohort is taken, `shifts` holds where the client starts.
        client = client._replace(shifts=np.array([[used.rows, used.slots, used.columns, used.labels]], np.int32))
        self._prepare(client)
        for field, part in enumerate(client):
            start, stop = used[field], used[field] + len(part)
            if stop > len(self._arrays[field]):
                self._grow(field, stop)
            self._arrays[field][start:stop] = part
            self._used[field] = stop
        return used.headers

    def take(self, numbers: Sequence[int]) -> packing.Clients:
        """These clients. The long arrays are the buffer's own."""
        chosen, first = np.array(numbers, np.intp), packing.FIRST_LONG_FIELD
        cohort = packing.Clients(*[array.take(chosen, axis=0) for array in self._arrays[:first]], *self._arrays[first:])
        sizes = cohort.headers[:, : packing.DIGEST]
        np.subtract(cohort.shifts, sizes.cumsum(axis=0, dtype=np.int32) - sizes, out=cohort.shifts)
        return cohort

    def nobody(self, layout: packing.Clients) -> packing.Clients:
        """No clients, in arrays of the usual lengths. `layout` gives their types."""
        self._prepare(layout)
        return self.take([])

    def holds(self, array: np.ndarray) -> bool:
        return any(np.may_share_memory(array, own) for own in self._arrays[packing.FIRST_LONG_FIELD :])

    def client(self, number: int) -> packing.Clients:
        """One client, with nothing of the others."""
        alone = self.take([number])
        starts, sizes = alone.shifts[0], alone.headers[0]
        parts = zip(alone[packing.FIRST_LONG_FIELD :], packing.COUNTED_BY, strict=True)
        own = (array[starts[count] : starts[count] + sizes[count]] for array, count in parts)
        return packing.Clients(*alone[: packing.FIRST_LONG_FIELD], *own)

    def _prepare(self, layout: packing.Clients) -> None:
        if not self._arrays:
            self._arrays = [part[:0] for part in layout]
            for field in range(len(layout)):
                self._grow(field, 1)

    def _grow(self, field: int, needed: int) -> None:
        old, is_long = self._arrays[field], field >= packing.FIRST_LONG_FIELD
        length = _FIRST_LENGTH if is_long else _FIRST_CLIENTS
        while length < needed:
            length *= 4
        self._arrays[field] = (untouched if is_long else np.empty)((length, *old.shape[1:]), old.dtype)
        self._arrays[field][: self._used[field]] = old[: self._used[field]]


class _Entry(NamedTuple):
    version: object
    number: int  # In the buffer.
    size: int


class ClientCache:
    """Shared by the sites. When full it keeps what it has: cohorts are random, so one client is as good as another.

    Args:
      budget: In bytes.
      seconds_unchecked: Looking at a file costs as much as training a small client. So after a site has looked at
        those of a large cohort, it takes what is cached as it is for this long.
    """

    def __init__(self, budget: int, seconds_unchecked: float = 0) -> None:
        self._budget, self._seconds_unchecked = min(budget, _MOST_BYTES), seconds_unchecked
        self._next_check: dict[int, float] = {}  # By thread.
        # Looking at a file lets go of the GIL for a moment. Two threads that do so at once spend their time handing
        # it over, so sites take turns at everything but parsing.
        self._lock = threading.Lock()
        self._forget_all()

    def _forget_all(self) -> None:
        self._buffer = ClientBuffer()
        self._entries: dict[Hashable, dict[bytes, _Entry]] = {}  # By parser and path.
        self.bytes = self._stale_bytes = 0

    def cohort(
        self, parser: Hashable, paths: list[bytes], parse: Callable[[bytes], packing.Clients], spare: ClientBuffer
    ) -> packing.Clients:
        """The clients at `paths`, on the `spare` buffer if some do not fit in here. `parser` identifies `parse`."""
        with self._lock:
            if self._stale_bytes > self._budget // 4:
                self._forget_all()
            buffer, entries = self._buffer, self._entries.setdefault(parser, {})
            found = list(map(entries.get, paths))
            if all(found) and not self._is_time_to_check(len(paths)):
                return buffer.take([entry.number for entry in found])  # type: ignore[union-attr]
            # Versions are taken first: if a file changes while it is read, the next call reads it again.
            versions = [files.version(os.fsdecode(path)) for path in paths]
            numbers = [e.number if e and e.version == now else None for e, now in zip(found, versions, strict=True)]
            if None not in numbers:
                return buffer.take(numbers)  # type: ignore[arg-type]
        spare.clear()
        places = []
        for path, version, number in zip(paths, versions, numbers, strict=True):
            if number is None:
                client = parse(path)
                number = self._keep(buffer, entries, path, version, client)
            places.append((spare, spare.add(client)) if number is None else (buffer, number))
        with self._lock:
            if all(place is buffer for place, _ in places):
                return buffer.take([number for _, number in places])
            return spare.take([n if place is spare else spare.add(buffer.client(n)) for place, n in places])

    def _is_time_to_check(self, clients: int) -> bool:
        now, thread = time.monotonic(), threading.get_ident()
        if clients > _FEW_CLIENTS and now < self._next_check.get(thread, now):
            return False
        self._next_check[thread] = now + self._seconds_unchecked
        return True

    def _keep(
        self, buffer: ClientBuffer, entries: dict[bytes, _Entry], path: bytes, version: object, client: packing.Clients
    ) -> int | None:
        size = sum(part.nbytes for part in client) + _ENTRY_OVERHEAD
        with self._lock:
            if path in entries:
                self._stale_bytes += entries.pop(path).size
            if buffer is not self._buffer or version is None or self.bytes + size > self._budget:
                return None
            self.bytes += size
            entries[path] = _Entry(version, buffer.add(client), size)
            return entries[path].number


def emptied(cohort: packing.Clients, which: np.ndarray) -> packing.Clients:
    """`cohort` as if the files of the clients in `which`, bool[clients], were empty."""
    short = packing.Clients(
        *[field.copy() for field in cohort[: packing.FIRST_LONG_FIELD]], *cohort[packing.FIRST_LONG_FIELD :]
    )
    for field in short[: packing.FIRST_LONG_FIELD]:
        field[which] = b"" if field.dtype == object else 0
    removed = (cohort.headers - short.headers)[:, : packing.DIGEST]
    return short._replace(shifts=cohort.shifts + removed.cumsum(axis=0, dtype=np.int32) - removed)


def untouched(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that takes memory only where it is written. NumPy's own may lie on huge or on used pages."""
    return np.ndarray(shape, dtype, mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE))
