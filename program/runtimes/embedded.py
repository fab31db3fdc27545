"""The default runtime: every site is a thread of this process. It opens no port and starts no child."""

import contextlib
import functools
import os
from typing import NamedTuple

import numpy as np
import tensorflow_federated as tff

from program.runtimes import allocator, client_cache, context, graphs
from program.runtimes.values import Value
from program_logic.computations import clients
from program_logic.data import packing
from program_logic.data.svmlight import files

DEFAULT_CACHE_BYTES = 4 * 2**30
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
        shared = context.LocalSite()
        super().__init__([_EmbeddedSite(shared, self.cache) for _ in range(self.sites)])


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

    def __init__(self, local: context.LocalSite, cache: client_cache.ClientCache) -> None:
        self._local, self._cache, self._spare = local, cache, client_cache.Shelf()

    def call(self, computation: tff.framework.CompiledComputation, argument: Value | None) -> Value:
        graph = self._local.graph(computation)
        if clients.READ_NODE in graph.node_names:
            job = _Job(self.fetch(argument), graph, None)
            return _Later(job, 0), _Later(job, 1)
        if clients.PACK_NODE in graph.node_names and argument and isinstance(argument[0], _Later):
            job = argument[0].job._replace(pack=graph)
            return tuple([_Later(job, field) for field in range(len(packing.Clients._fields))])
        return self._detach(graph(self._resolve(argument, {}, self._spare)))

    def fetch(self, value: Value) -> Value:
        return self._resolve(value, {}, None)

    def _resolve(self, value: Value, done: dict[int, Value], spare: client_cache.Shelf | None) -> Value:
        """`value` with its jobs done. The first may use `spare`, which lasts until the site's next call."""
        if isinstance(value, tuple):
            return tuple([self._resolve(part, done, spare) for part in value])
        if not isinstance(value, _Later):
            return value
        job = value.job
        if id(job) not in done:
            done[id(job)] = self._do(job, spare if spare and not done else client_cache.Shelf())
        return done[id(job)][value.field]

    def _do(self, job: _Job, spare: client_cache.Shelf) -> Value:
        if job.pack is None:
            return job.read(job.paths)
        if not len(job.paths):
            return spare.nobody(packing.Clients(*job.pack((job.paths, job.paths))))
        return self._cache.cohort(job.pack, job.paths.tolist(), functools.partial(_parse, job.pack), spare)

    def _detach(self, value: Value) -> Value:
        """Copies whatever is a view of the spare shelf."""
        if isinstance(value, tuple):
            return tuple([self._detach(part) for part in value])
        return value.copy() if isinstance(value, np.ndarray) and self._spare.holds(value) else value


def _parse(pack: graphs.Graph, path: bytes) -> packing.Clients:
    contents, cause = files.read_in_process(os.fsdecode(path))
    with allocator.returning_freed_memory() if len(contents) > _LARGE_FILE_BYTES else contextlib.nullcontext():
        return packing.Clients(*pack((np.array([contents], object), np.array([cause.encode()], object))))
