"""The default runtime: every site is a thread of this process. It opens no port and starts no child."""

import contextlib
import functools
import os
from typing import NamedTuple

import attrs
import numpy as np
import tensorflow_federated as tff

from program.runtimes import context
from program.runtimes.in_process import allocator, client_cache, graphs
from program.runtimes.values import Value
from program_logic.computations import clients
from program_logic.data import packing
from program_logic.data.svmlight import files

DEFAULT_CACHE_BYTES = 4 * 2**30
_LARGE_FILE_BYTES = 2**23


class EmbeddedContext(context.SiteContext):
    """Runs computations in this process.

    Args:
      sites: How many threads run clients, by default one for each core.
      cache_bytes: The memory for parsed clients. Those that do not fit are parsed each time.
    """

    supports_xla = True

    def __init__(self, sites: int | None = None, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.cache, shared = client_cache.ClientCache(cache_bytes), context.LocalSite()
        super().__init__([_EmbeddedSite(shared, self.cache) for _ in range(sites or len(os.sched_getaffinity(0)))])


@attrs.frozen(eq=False)
class _Later:
    """One field of the result of reading, or of reading and packing, files that have not been opened yet."""

    job: "_Job"
    field: int


class _Job(NamedTuple):
    paths: np.ndarray
    read: graphs.Graph
    pack: graphs.Graph | None


class _EmbeddedSite:
    """Puts off reading and packing until their result is used, and then takes what it can from the cache."""

    def __init__(self, local: context.LocalSite, cache: client_cache.ClientCache) -> None:
        self._local, self._cache, self._spare = local, cache, client_cache.ClientBuffer()

    def call(self, computation: tff.framework.CompiledComputation, argument: Value | None) -> Value:
        graph = self._local.graph(computation)
        if clients.READ_NODE in graph.node_names:
            job = _Job(self.fetch(argument), graph, None)
            return tuple([_Later(job, field) for field in range(len(files.Texts._fields))])
        if clients.PACK_NODE in graph.node_names and argument and isinstance(argument[0], _Later):
            job = argument[0].job._replace(pack=graph)
            return tuple([_Later(job, field) for field in range(len(packing.Clients._fields))])
        return self._detach(graph(self._resolve(argument, {}, self._spare)))

    def fetch(self, value: Value) -> Value:
        return self._resolve(value, {}, None)

    def _resolve(self, value: Value, done: dict[int, Value], spare: client_cache.ClientBuffer | None) -> Value:
        """`value` with its jobs done. The first may use `spare`, which lasts until the site's next call."""
        if isinstance(value, tuple):
            return tuple([self._resolve(part, done, spare) for part in value])
        if not isinstance(value, _Later):
            return value
        job = value.job
        if id(job) not in done:
            done[id(job)] = self._do(job, spare if spare and not done else client_cache.ClientBuffer())
        return done[id(job)][value.field]

    def _do(self, job: _Job, spare: client_cache.ClientBuffer) -> Value:
        if job.pack is None:
            return job.read(job.paths)
        if not len(job.paths):
            return spare.nobody(packing.Clients(*job.pack((job.paths,) * len(files.Texts._fields))))
        return self._cache.cohort(job.pack, job.paths.tolist(), functools.partial(_parse, job.pack), spare)

    def _detach(self, value: Value) -> Value:
        """Copies whatever is a view of the spare buffer."""
        if isinstance(value, tuple):
            return tuple([self._detach(part) for part in value])
        return value.copy() if isinstance(value, np.ndarray) and self._spare.holds(value) else value


def _parse(pack: graphs.Graph, path: bytes) -> packing.Clients:
    texts = files.read_client(os.fsdecode(path))
    with allocator.returning_freed_memory() if len(texts.contents) > _LARGE_FILE_BYTES else contextlib.nullcontext():
        return packing.Clients(*pack(tuple(np.array([text], object) for text in texts)))
