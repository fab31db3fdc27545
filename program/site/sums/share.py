"""A site's share of a federated computation: what it adds to one aggregation, and nothing else.

The site runs the same computation as the coordinator. It skips the server's steps, and takes what they would
broadcast from the request. A request can name only an aggregation, so no other value has a way out.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_federated as tff

from program.runtimes import context, values
from program.runtimes.values import Value
from program.site.policy import Refused

ClientArgument = Callable[[tff.Type, Value], Value]


class _AtServer:
    """Stands for the server, and for any value that is there."""

    def __getitem__(self, index: int) -> "_AtServer":
        return self

    def call(self, computation: object, argument: object) -> "_AtServer":
        return self

    def fetch(self, value: Value) -> Value:
        return value


class _Reached(Exception):
    """Ends the computation at the aggregation that was asked for."""


class Shares(context.SiteContext):
    """Computes shares on `site`. An invocation's aggregations are asked for in order, from 0."""

    def __init__(self, site: context.Site) -> None:
        super().__init__([site])
        self._functions: dict[int, tuple[object, Any]] = {}
        self._computation: tff.Computation | None = None
        self._tensors: list[np.ndarray] = []
        self._mapped: dict[int, Value] = {}  # Kept through an invocation, so that a second aggregation trains no more.
        self._wanted = 0

    def check(self, computation: tff.Computation) -> None:
        """Raises `UserError` or `NotImplementedError` unless the computation can run here."""
        if id(computation) not in self._functions:
            function = self._translate(tff.framework.serialize_computation(computation), {})
            self._functions[id(computation)] = computation, function

    def share(
        self, computation: tff.Computation, aggregation: int, tensors: Sequence[np.ndarray], own: ClientArgument
    ) -> tuple[tff.Type, Callable[[], Value]]:
        """The type of this site's addend, and a function that computes it.

        Args:
          computation: One that has been checked.
          aggregation: Which, counted in the order that the computation runs them.
          tensors: The inputs since the previous aggregation: the client-placed arguments, then what is broadcast.
          own: Given each client-placed argument and its type, returns what the computation is to get.

        Raises:
          Refused: If there is no such aggregation, or the tensors do not fit.
        """
        if aggregation == 0:
            self._computation, self._tensors, self._mapped = computation, [], {}
        elif computation is not self._computation or aggregation != self._wanted + 1:
            raise Refused("sums", "only a computation's aggregations may leave, each once and in their order")
        self._tensors += tensors
        self._wanted, self._unused = aggregation, iter(self._tensors)
        self._maps, self._aggregations = itertools.count(), itertools.count()
        place = context.Place(_AtServer(), clients=1)
        try:
            argument = self._argument(computation.type_signature.parameter, own)
            self._functions[id(computation)][1]({}, place)(argument, place)
        except _Reached as reached:
            return reached.args[0], reached.args[1]
        raise Refused("sums", "only a computation's aggregations may leave, and it has no more of them")

    def _argument(self, type_spec: tff.Type | None, own: ClientArgument) -> Value:
        if isinstance(type_spec, tff.StructType):
            return tuple([self._argument(part, own) for part in type_spec])
        if isinstance(type_spec, tff.FederatedType) and type_spec.placement is tff.CLIENTS:
            value = own(type_spec.member, _checked(type_spec.member, self._unused))
            return lambda _: value
        return _AtServer()

    def _intrinsic(self, uri: str, parameter: tff.Type) -> Callable[[Value, context.Place], Value]:
        name, run = uri.removeprefix("federated_"), super()._intrinsic(uri, parameter)
        if name in context.BROADCASTS:
            member = getattr(parameter, "member", parameter)
            return lambda _, place: run(_checked(member, self._unused), place)
        if name in context.AGGREGATIONS:
            return lambda *given: _AtServer() if next(self._aggregations) < self._wanted else run(*given)
        if name in ("map", "map_all_equal", "eval_at_clients"):
            return lambda *given: self._mapped.setdefault(next(self._maps), run(*given))
        return run

    def _gather(self, value: Callable[[int], Value], member: tff.Type, place: context.Place) -> list[Value]:
        if next(self._unused, None) is not None:
            raise Refused("arguments", "there are more tensors than the computation takes")
        raise _Reached(member, lambda: self._sites[0].fetch(value(0)))


def _checked(type_spec: tff.Type, tensors: Iterator[np.ndarray]) -> Value:
    try:
        return values.assemble(type_spec, tensors)
    except ValueError as error:
        raise Refused("arguments", str(error)) from None
