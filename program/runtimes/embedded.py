"""The default runtime: every site is a thread of this process. It opens no port and starts no child."""

import contextlib
import functools
import os
import threading
from typing import Any, NamedTuple

import numpy as np
import tensorflow_federated as tff

from program.runtimes import allocator, client_cache, context, graphs, memory, values
from program.runtimes.values import Value
from program_logic.computations import clients
from program_logic.data import files, packing

DEFAULT_CACHE_BYTES = 4 * 2**30

# Untouched pages cost nothing, so the buffers start out long enough for most cohorts: a new length is a compilation.
_FIRST_BUFFER_LENGTH = 2**21
_LONG_COPY_BYTES = 2**14
_LARGE_FILE_BYTES = 2**23


class EmbeddedContext(context.SiteContext):
    """Runs computations in this process, with parsed clients cached within `cache_bytes`.

    Attributes:
        sites: how many threads run clients, by default one for each core. Give the data source the same number.
    """

    def __init__(self, sites: int | None = None, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.sites = sites or len(os.sched_getaffinity(0))
        self.cache = client_cache.ClientCache(cache_bytes)
        allocator.reuse_large_buffers()
        shared, turn = context.LocalSite(), threading.Lock()
        super().__init__([_EmbeddedSite(shared, self.cache, turn) for _ in range(self.sites)])


class _Later:
    """One field of the result of reading, or of reading and packing, files that have not been opened yet."""

    def __init__(self, job: "_Job", field: int) -> None:
        self.job, self.field = job, field


class _Job(NamedTuple):
    paths: np.ndarray
    read: graphs.Graph
    pack: graphs.Graph | None


class _EmbeddedSite:
    """Puts off reading and packing until their result is used, and then takes what it can from the cache."""

    def __init__(self, local: context.LocalSite, cache: client_cache.ClientCache, turn: threading.Lock) -> None:
        self._local, self._cache, self._turn = local, cache, turn
        self._buffers: dict[int, np.ndarray] = {}

    def call(self, computation: tff.framework.CompiledComputation, argument: Value | None) -> Value:
        graph = self._local.graph(computation)
        if clients.READ_NODE in graph.node_names:
            job = _Job(self.fetch(argument), graph, None)
            return _Later(job, 0), _Later(job, 1)
        if clients.PACK_NODE in graph.node_names and argument and isinstance(argument[0], _Later):
            job = argument[0].job._replace(pack=graph)
            return tuple([_Later(job, field) for field in range(len(packing.Clients._fields))])
        return self._detach(graph(self._resolve(argument, {})))

    def fetch(self, value: Value) -> Value:
        return self._detach(self._resolve(value, {})) if _holds_later(value) else value

    def _resolve(self, value: Value, done: dict[int, Value]) -> Value:
        if isinstance(value, tuple):
            return tuple([self._resolve(part, done) for part in value])
        if not isinstance(value, _Later):
            return value
        if id(value.job) not in done:
            job = value.job
            done[id(job)] = self._packed(job.paths, job.pack, not done) if job.pack else job.read(job.paths)
        return done[id(value.job)][value.field]

    def _detach(self, value: Value) -> Value:
        """Copies whatever is a view of a buffer, since the next call overwrites those."""
        if isinstance(value, tuple):
            return tuple([self._detach(part) for part in value])
        shared = isinstance(value, np.ndarray) and any(np.may_share_memory(value, b) for b in self._buffers.values())
        return value.copy() if shared else value

    def _packed(self, paths: np.ndarray, pack: graphs.Graph, reuse_buffers: bool) -> tuple[np.ndarray, ...]:
        def join(field: int, parts: tuple[np.ndarray, ...]) -> np.ndarray:
            roomy = reuse_buffers and field >= packing.FIRST_ROOMY_FIELD
            return self._into_buffer(field, parts) if roomy else np.concatenate(parts)

        # Looking at a file and copying an array each let go of the GIL for a moment. Two threads that do many of
        # those at once spend their time handing it over, so sites take turns, but for parsing and long copies.
        with self._turn:
            found = self._cache.get_all(pack, paths.tolist(), functools.partial(self._parse, pack))
            fields = list(zip(*found or [pack((paths, paths))], strict=True))
            short = sum(part.nbytes for part in fields[-1]) < _LONG_COPY_BYTES * len(paths)
            joined = [join(*pair) for pair in enumerate(fields if short else fields[:-2])]
        return (*joined, *(join(field, fields[field]) for field in range(len(joined), len(fields))))

    def _parse(self, pack: graphs.Graph, path: bytes) -> tuple[np.ndarray, ...]:
        self._turn.release()
        try:
            contents, cause = files.read_in_process(os.fsdecode(path))
            with memory.returning_freed_memory() if len(contents) > _LARGE_FILE_BYTES else contextlib.nullcontext():
                return pack((np.array([contents], object), np.array([cause.encode()], object)))
        finally:
            self._turn.acquire()

    def _into_buffer(self, field: int, parts: tuple[np.ndarray, ...]) -> np.ndarray:
        needed, length = sum(map(len, parts)), _FIRST_BUFFER_LENGTH
        if field not in self._buffers or len(self._buffers[field]) < needed:
            while length < needed:
                length *= 4
            self._buffers[field] = values.aligned_empty((length, *parts[0].shape[1:]), parts[0].dtype)
        np.concatenate(parts, out=self._buffers[field][:needed])
        return self._buffers[field]


def _holds_later(value: Any) -> bool:
    return any(map(_holds_later, value)) if isinstance(value, tuple) else isinstance(value, _Later)
