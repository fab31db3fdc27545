"""The interpreter of `tff.Computation`s that every runtime shares.

Server-placed steps run in this process. TFF client `i` runs on site `i % len(sites)`, each site in its own thread.
A client-placed value is a function of the client's number, and so lazy: a site does all its work for an
aggregation in one go, and hands over only the value that is aggregated. Values merge in the order of the clients.
"""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow_federated as tff
from tensorflow_federated.proto.v0 import computation_pb2

from program.runtimes import values
from program.runtimes.in_process import allocator, graphs
from program.runtimes.values import Value
from program_logic import errors

BROADCASTS = "broadcast", "value_at_clients"
AGGREGATIONS = "sum", "mean", "weighted_mean", "aggregate", "secure_sum", "secure_sum_bitwidth", "secure_modular_sum"


class Site(Protocol):
    """Where clients run."""

    def call(self, computation: tff.framework.CompiledComputation, argument: Value | None) -> Value:
        """Runs a TensorFlow computation. The leaves of both values are NumPy values or this site's own handles."""

    def fetch(self, value: Value) -> Value:
        """`value` with NumPy values in place of handles."""


class LocalSite:
    """Runs computations in this process."""

    def __init__(self) -> None:
        self._graphs: dict[int, tuple[object, graphs.Graph]] = {}

    def graph(self, computation: tff.framework.CompiledComputation) -> graphs.Graph:
        if id(computation) not in self._graphs:
            self._graphs.setdefault(id(computation), (computation, graphs.graph_of(computation)))
        return self._graphs[id(computation)][1]

    def call(self, computation: tff.framework.CompiledComputation, argument: Value | None) -> Value:
        return self.graph(computation)(argument)

    def fetch(self, value: Value) -> Value:
        return value


class Place(NamedTuple):
    """Where an expression is evaluated, and how many clients the invocation has."""

    site: Site
    clients: int


_Expression = Callable[[dict[int, Value], Place], Value]


class SiteContext(tff.program.FederatedContext):
    """Runs computations over sites. `invoke` blocks, and returns NumPy values in the result's containers.

    Attributes:
      sites: The layout for a data source: how many sites there are, or their names.
      site_names: Those names, where each site holds its own clients. None where any site can read any client.
      supports_xla: Whether computations that were built with `use_xla` run here.
      secure_aggregation: Whether sites mask their shares, so that only totals are seen.
    """

    supports_xla = secure_aggregation = False

    def __init__(self, sites: Sequence[Site], site_names: tuple[str, ...] | None = None) -> None:
        allocator.reuse_large_buffers()
        self.sites, self.site_names = site_names or len(sites), site_names
        self._sites, self._server = sites, LocalSite()
        self._threads = concurrent.futures.ThreadPoolExecutor(len(sites), "site")
        self._programs: dict[int, tuple[object, Callable[[Any], Any]]] = {}
        self._compiled: dict[bytes, tff.framework.CompiledComputation] = {}
        self._slots = itertools.count()

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        if id(comp) not in self._programs:  # The entry keeps `comp` alive, and so its id unique.
            self._programs[id(comp)] = comp, self._program(comp)
        return self._programs[id(comp)][1](arg)

    def _program(self, comp: tff.Computation) -> Callable[[Any], Any]:
        parameter, result = comp.type_signature.parameter, comp.type_signature.result
        if not tff.program.contains_only_server_placed_data(result):
            raise ValueError(f"A result must be unplaced or at the server, but its type is {result}.")
        function = self._translate(tff.framework.serialize_computation(comp), {})
        take, give = (lambda *_: None) if parameter is None else values.importer(parameter), values.exporter(result)

        def run(argument: Any) -> Any:
            counts: set[int] = set()
            argument = take(argument, counts)
            if len(counts) > 1:
                raise ValueError(f"The arguments disagree on the number of clients: {sorted(counts)}.")
            place = Place(self._server, max(counts, default=0))
            self._begin(parameter, argument, place)
            return give(function({}, place)(argument, place))

        return run

    def _begin(self, parameter: tff.Type | None, argument: Value, place: Place) -> None:
        """Called as an invocation begins."""

    def _translate(self, node: computation_pb2.Computation, scope: dict[str, int]) -> _Expression:
        """Turns a syntax tree into closures, once. A function value is a callable of (argument, place).

        It reads the proto, since TFF's building blocks take a second to make: they decode every node's type twice.
        """
        match node.WhichOneof("computation"):
            case "reference":
                slot = scope[node.reference.name]
                return lambda bound, _: bound[slot]
            case "selection":
                source, index = self._translate(node.selection.source, scope), node.selection.index
                return lambda bound, place: source(bound, place)[index]
            case "struct":
                parts = [self._translate(part.value, scope) for part in node.struct.element]
                return lambda bound, place: tuple([part(bound, place) for part in parts])
            case "call":
                function, given = self._translate(node.call.function, scope), node.call.HasField("argument")
                argument = self._translate(node.call.argument, scope) if given else lambda *_: None
                return lambda bound, place: function(bound, place)(argument(bound, place), place)
            case "lambda":
                slot, inner = next(self._slots), getattr(node, "lambda")
                body = self._translate(inner.result, {**scope, inner.parameter_name: slot})
                # A copy, since a block goes on to add this function to `bound`. That cycle would keep a round's arrays.
                return lambda bound, _: functools.partial(_apply, body, slot, dict(bound))
            case "block":
                return self._translate_block(node.block, dict(scope))
        constant = self._constant(node)
        return lambda *_: constant

    def _translate_block(self, block: computation_pb2.Block, scope: dict[str, int]) -> _Expression:
        steps = []
        for local in block.local:
            steps.append((next(self._slots), self._translate(local.value, scope)))
            scope[local.name] = steps[-1][0]
        result = self._translate(block.result, scope)

        def run(bound: dict[int, Value], place: Place) -> Value:
            for slot, step in steps:
                bound[slot] = step(bound, place)
            return result(bound, place)

        return run

    def _constant(self, node: computation_pb2.Computation) -> Value:
        match kind := node.WhichOneof("computation"):
            case "tensorflow":
                # One object for equal computations, so that sites can keep what they know of each by its identity.
                if (key := node.SerializeToString(deterministic=True)) not in self._compiled:
                    self._compiled[key] = tff.framework.CompiledComputation(node)
                shared = self._compiled[key]
                if not self.supports_xla and graphs.graph_of(shared).needs_xla:
                    raise errors.UserError("TFF's worker has no XLA. Build the process without `use_xla`.")
                return lambda argument, place: place.site.call(shared, argument)
            case "literal":
                literal = tff.framework.Literal.from_proto(node)
                return values.importer(literal.type_signature)(literal.value, set())
            case "intrinsic":
                return self._intrinsic(node.intrinsic.uri, tff.types.deserialize_type(node.type.function.parameter))
        raise NotImplementedError(f"This runtime cannot run {kind} nodes.")

    def _intrinsic(self, uri: str, parameter: tff.Type) -> Callable[[Value, Place], Value]:
        def at(client: int, place: Place) -> Place:
            return Place(self._sites[client % len(self._sites)], place.clients)

        match uri.removeprefix("federated_"):
            case "value_at_server" | "zip_at_server":
                return lambda value, _: value
            case "apply":
                return lambda pair, place: pair[0](pair[1], place)
            case "eval_at_server":
                return lambda function, place: function(None, place)
            case "broadcast" | "value_at_clients":
                return lambda value, _: lambda _: value
            case "zip_at_clients":
                return lambda parts, _: functools.partial(_pick, parts)
            case "map" | "map_all_equal":
                return lambda pair, place: functools.cache(lambda i: pair[0](pair[1](i), at(i, place)))
            case "eval_at_clients":
                return lambda function, place: functools.cache(lambda i: function(None, at(i, place)))
        if uri.removeprefix("federated_") in AGGREGATIONS:
            return functools.partial(self._aggregate, uri.removeprefix("federated_"), parameter)
        raise NotImplementedError(f"This runtime cannot run {uri}.")

    def _aggregate(self, name: str, parameter: tff.Type, argument: Value, place: Place) -> Value:
        if name == "weighted_mean":
            member = tff.to_type([part.member for part in parameter])
            return _mean(self._gather(functools.partial(_pick, argument), member, place))
        value, member = (argument, parameter.member) if name in ("sum", "mean") else (argument[0], parameter[0].member)
        parts = self._gather(value, member, place)
        if name == "mean":
            return _mean([(part, 1) for part in parts])
        if name == "aggregate":
            _, total, accumulate, _, report = argument
            for part in parts:
                total = accumulate((total, part), place)
            return report(total, place)
        with np.errstate(all="ignore"):  # A round that overflows is caught by its result.
            return _sum(parts, member) if name == "sum" else _bounded_sum(name, parts, member, argument[1])

    def _gather(self, value: Callable[[int], Value], member: tff.Type, place: Place) -> list[Value]:
        """Every client's value. If sites fail, the first one's error is raised once all have stopped."""
        count = len(self._sites)

        def work(site: int) -> list[Value]:
            return [self._sites[site].fetch(value(client)) for client in range(site, place.clients, count)]

        others = [self._threads.submit(work, site) for site in range(1, min(count, place.clients))]
        try:
            by_site = [work(0)]
        finally:
            for future in others:
                future.exception()
        by_site += [future.result() for future in others]
        return [by_site[client % count][client // count] for client in range(place.clients)]


def _apply(body: _Expression, slot: int, bound: dict[int, Value], argument: Value, place: Place) -> Value:
    return body({**bound, slot: argument}, place)


def _pick(parts: Value, client: int) -> Value:
    return tuple([_pick(part, client) for part in parts]) if isinstance(parts, tuple) else parts(client)


def _sum(parts: Sequence[Value], type_spec: tff.Type) -> Value:
    if isinstance(type_spec, tff.StructType):
        return tuple([_sum([part[index] for part in parts], inner) for index, inner in enumerate(type_spec)])
    if len(parts) < 2:
        return parts[0] if parts else np.zeros(type_spec.shape, type_spec.dtype)
    first = np.asarray(parts[0])
    if first.nbytes > 2**24:
        allocator.reuse_huge_buffers()
    total = values.aligned_empty(first.shape, first.dtype) if first.size > 4096 else np.empty_like(first)
    np.add(first, parts[1], out=total)
    for part in parts[2:]:
        total += part
    return total


def _bounded_sum(name: str, parts: Sequence[Value], type_spec: tff.Type, bound: Value) -> Value:
    """The arithmetic of TFF's secure sums, in the clear. `bound` is a largest addend, a width in bits or a modulus."""
    if isinstance(type_spec, tff.StructType):
        bounds = bound if isinstance(bound, tuple) else [bound] * len(type_spec)
        return tuple(_bounded_sum(name, [p[i] for p in parts], t, bounds[i]) for i, t in enumerate(type_spec))
    if name == "secure_modular_sum":
        return (_sum([np.asarray(part, np.int64) % bound for part in parts], type_spec) % bound).astype(type_spec.dtype)
    most = int(bound) if name == "secure_sum" else 2 ** int(bound) - 1
    if any(np.size(part) and not 0 <= int(np.min(part)) <= int(np.max(part)) <= most for part in parts):
        raise ValueError(f"An addend of federated_{name} is outside [0, {most}].")
    return _sum(parts, type_spec)


def _mean(pairs: Sequence[tuple[Value, Any]]) -> Value:
    parts, weights = zip(*pairs, strict=True)
    if isinstance(parts[0], tuple):
        return tuple(_mean(list(zip(inner, weights, strict=True))) for inner in zip(*parts, strict=True))
    return np.asarray(np.average(parts, axis=0, weights=weights), parts[0].dtype)
