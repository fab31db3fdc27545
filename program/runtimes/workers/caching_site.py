"""Keeps parsed clients on a worker, because parsing a file costs several times more than training on it.

No op tells when a file was modified, so a file is read each time and its fingerprint compared with the one it had
when parsed. That happens on the worker: the coordinator learns only whether the file changed.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program.runtimes.context import LocalSite
from program.runtimes.values import Value
from program.runtimes.workers.connection import Endpoint, RemoteValue
from program.runtimes.workers.remote_site import Handle, RemoteSite, handles
from program_logic import errors
from program_logic.computations import clients
from program_logic.data import packing

_ARITY = 32  # A computation takes a fixed number of values, so clients are split and joined this many at a time.
_ENTRY_OVERHEAD = 4096  # What the engine's own records of a value take, which counts for tiny clients.
_POSITIONS = tff.TensorType(np.int32, [None])

_Compiled: TypeAlias = tff.framework.CompiledComputation


class _Entry(NamedTuple):
    parsed: RemoteValue  # <packing.Clients of one client, int64[1] fingerprint of its text>
    size: int  # The mean of the clients parsed with it: one client's size is not for the coordinator to know.


class CachingSite(RemoteSite):
    """A worker that parses each file once. When `budget` bytes are taken, further files are parsed each time.

    Cohorts are random, so replacing one client with another would gain nothing.
    """

    def __init__(self, endpoint: Endpoint, budget: int, real_paths: Mapping[str, str] | None = None):
        """`real_paths` says where the worker finds a client, if not at its path."""
        super().__init__(endpoint)
        self._budget, self.cached_bytes, self._local = budget, 0, LocalSite()
        self._real_paths = {os.fsencode(path): os.fsencode(real) for path, real in (real_paths or {}).items()}
        self._entries: dict[tuple[int, bytes], _Entry] = {}
        self._reads: dict[RemoteValue, list[bytes]] = {}

    def call(self, computation: _Compiled, argument: Value | None) -> Value:
        if (graph := self._local.graph(computation)).needs_xla:
            raise errors.UserError("TFF's worker has no XLA. Build the process without `use_xla`.")
        names = graph.node_names
        if clients.READ_NODE in names and isinstance(argument, np.ndarray) and argument.size:
            paths = [self._real_paths.get(path, path) for path in map(os.fsencode, argument)]
            texts = super().call(computation, np.array(paths, object))
            self._reads[texts[0].root] = paths
            return texts
        first = argument[0] if clients.PACK_NODE in names and argument else None
        if isinstance(first, Handle) and first.root in self._reads:
            return handles(self._parse(computation, first.root, self._reads.pop(first.root)))[0]
        return super().call(computation, argument)

    def end_invocation(self) -> None:
        super().end_invocation()
        self._reads.clear()

    def close(self) -> None:
        super().close()
        self._entries, self.cached_bytes = {}, 0

    def _parse(self, pack: _Compiled, texts: RemoteValue, paths: list[bytes]) -> RemoteValue:
        """What `pack(texts)` gives, with the texts' fingerprints."""
        worker = self.connection
        with self.lock:
            steps = _steps(pack.type_signature)
        keys = [(id(pack), path) for path in paths]
        known = [self._entries.get(key) for key in keys]
        parts = [entry.parsed if entry else worker.constant(steps.unknown, steps.entry_type) for entry in known]
        stale = np.arange(len(paths), dtype=np.int32)
        if any(known):
            joined = self._join(steps, parts)
            stale = worker.compute(worker.call(steps.find_changed, worker.struct([texts, joined])))
            if not stale.size:
                return joined
        for start in range(0, len(stale), _ARITY):
            batch = stale[start : start + _ARITY]
            chosen = worker.call(steps.choose, worker.struct([texts, worker.value(batch, _POSITIONS)]))
            split = worker.call(steps.split, worker.struct([worker.call(pack, chosen), chosen]))
            size = int(worker.compute(worker.select(split, _ARITY))) // len(batch) + _ENTRY_OVERHEAD
            for index, position in enumerate(batch):
                parts[position] = worker.select(split, index)
                self._keep(keys[position], _Entry(parts[position], size))
        return self._join(steps, parts)

    def _join(self, steps: "_Steps", parts: Sequence[RemoteValue]) -> RemoteValue:
        worker = self.connection
        while len(parts) > 1:
            padded = [*parts, *[worker.constant(steps.empty, steps.entry_type)] * (-len(parts) % _ARITY)]
            groups = (padded[start : start + _ARITY] for start in range(0, len(padded), _ARITY))
            parts = [worker.call(steps.join, worker.struct(group)) for group in groups]
        return parts[0]

    def _keep(self, key: tuple[int, bytes], entry: _Entry) -> None:
        with self.lock:
            if key in self._entries:
                self.cached_bytes -= self._entries.pop(key).size
            if self.cached_bytes + entry.size <= self._budget:
                self._entries[key] = entry
                self.cached_bytes += entry.size


class _Steps(NamedTuple):
    """The cache's own computations. An *entry* is some packed clients and their fingerprints."""

    entry_type: tff.Type
    empty: Value  # The entry of no clients.
    unknown: Value  # Stands for a client that is not cached: it has a fingerprint that no text matches.
    find_changed: tff.Computation  # <texts, entry> -> the positions at which the fingerprints differ
    choose: tff.Computation  # <texts, positions> -> texts
    split: tff.Computation  # <packed clients, their texts> -> <an entry for each, ..., the bytes of all>
    join: tff.Computation  # <entry, ...> -> entry


@functools.cache
def _steps(pack_type: tff.FunctionType) -> _Steps:
    texts_type = tff.to_type(tuple(pack_type.parameter))
    packed_type = tff.to_type(tuple(pack_type.result))
    entry_type = tff.to_type((packed_type, tff.TensorType(np.int64, [None])))

    @tff.tensorflow.computation(texts_type, entry_type)
    def find_changed(texts: Any, entry: Any) -> tf.Tensor:
        return tf.cast(tf.where(tf.not_equal(_fingerprints(texts), entry[1]))[:, 0], tf.int32)

    @tff.tensorflow.computation(texts_type, _POSITIONS)
    def choose(texts: Any, positions: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(tf.gather(part, positions) for part in texts)

    @tff.tensorflow.computation(packed_type, texts_type)
    def split(fields: Any, texts: Any) -> tuple[Any, ...]:
        packed = packing.Clients(*fields)
        lengths = _lengths(packed.headers)
        pieces = [
            tf.split(field, tf.pad(length, [[0, _ARITY - tf.size(length)]]), num=_ARITY)
            for field, length in zip((*packed, _fingerprints(texts)), (*lengths, lengths.headers), strict=True)
        ]
        numeric = (field for field in packed if field.dtype != tf.string)
        size = tf.add_n([tf.size(field, tf.int64) * field.dtype.size for field in numeric])
        return *((entry[:-1], entry[-1]) for entry in zip(*pieces, strict=True)), size

    @tff.tensorflow.computation(tff.to_type((entry_type,) * _ARITY))
    def join(entries: Any) -> Any:
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *entries)

    nothing = tuple(np.zeros((0, *field.shape[1:]), field.dtype) for field in packed_type)
    empty, unknown = ((nothing, np.zeros(count, np.int64)) for count in (0, 1))
    return _Steps(entry_type, empty, unknown, find_changed, choose, split, join)


def _fingerprints(texts: Any) -> tf.Tensor:
    """int64[n], never 0: of each file's contents and of why it could not be read."""
    each = tf.concat([tf.fingerprint(part) for part in texts], axis=1)
    return tf.bitwise.bitwise_or(tf.bitcast(tf.reshape(tf.fingerprint(each), [-1, 8]), tf.int64), 1)


def _lengths(headers: tf.Tensor) -> packing.Clients:
    """For each field, int32[n]: how much of it belongs to each client."""
    counts, one = tf.unstack(headers, axis=1), tf.ones_like(headers[:, 0])
    return packing.Clients(*[one] * packing.FIRST_LONG_FIELD, *(counts[column] for column in packing.COUNTED_BY))
