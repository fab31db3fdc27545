"""Parsed clients, kept within a byte budget and dropped when their file changes."""

import collections
import os
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

Parsed = tuple[np.ndarray, ...]
_ENTRY_OVERHEAD = 2048  # What the arrays' Python and TensorFlow objects take, which counts for tiny clients.


class _Entry(NamedTuple):
    version: tuple[int, ...] | None
    parsed: Parsed
    size: int


class ClientCache:
    """For one thread at a time. When full it drops the oldest entry: cohorts are random, so recency predicts nothing."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: collections.OrderedDict[tuple[Hashable, bytes], _Entry] = collections.OrderedDict()
        self.bytes = 0

    def get_all(self, parser: Hashable, paths: list[bytes], parse: Callable[[bytes], Parsed]) -> list[Parsed]:
        """`parse(path)` for each path. `parser` identifies `parse`."""
        found = []
        for path in paths:
            # The version is taken first: if the file changes while it is read, the next call reads it again.
            version, entry = _version(path), self._entries.get((parser, path))
            if entry is None or entry.version != version or version is None:
                parsed = parse(path)
                entry = _Entry(version, parsed, sum(array.nbytes for array in parsed) + _ENTRY_OVERHEAD)
                self._keep((parser, path), entry)
            found.append(entry.parsed)
        return found

    def _keep(self, key: tuple[Hashable, bytes], entry: _Entry) -> None:
        if key in self._entries:
            self.bytes -= self._entries.pop(key).size
        if entry.size > self._budget:
            return
        while self.bytes + entry.size > self._budget:
            self.bytes -= self._entries.popitem(last=False)[1].size
        self._entries[key] = entry
        self.bytes += entry.size


def _version(path: bytes) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
