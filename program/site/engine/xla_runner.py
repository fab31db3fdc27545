"""Runs graphs on an `xla_engine`."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import attrs
import tensorflow_federated as tff

from program.runtimes import values
from program.runtimes.in_process import graphs
from program.runtimes.values import Value
from program.runtimes.workers import messages
from program.site.engine import engine_site
from program.site.engine.connection import Endpoint
from program.site.engine.sandbox import Sandbox
from program_logic import errors
from program_logic.data import packing

log = logging.getLogger("fedlight")


@attrs.frozen
class _Held:
    """One of the long arrays of the cohort that the engine holds."""

    field: int


class XlaRunner:
    """A `context.Site` for one thread, which the engine does not outlive. Any thread may `close` it."""

    def __init__(self, endpoint: Endpoint, sandbox: Sandbox) -> None:
        """Starts the engine, and does not wait for it."""
        self._endpoint, self._stack = endpoint, contextlib.ExitStack()
        self._engine = self._stack.enter_context(sandbox.xla_engine())
        self._numbers: dict[int, tuple[object, int]] = {}  # An entry keeps its graph alive, and so its id unique.
        self._cohort: tuple | None = None
        self._has_answered = False

    def hold(self, cohort: packing.Clients) -> Value:
        """`cohort` as a value on the engine, until the next. One that recurs is not copied again."""
        short, lengths = engine_site.short_fields(cohort), list(map(len, cohort[packing.FIRST_LONG_FIELD :]))
        if (key := engine_site.key_of(short)) != self._cohort:
            with self._talking():
                self._engine.send_bytes(messages.encode({"lengths": lengths}, engine_site.without_gaps(cohort)))
            self._cohort = key
        return *short, *map(_Held, range(len(lengths)))

    def call(self, computation: tff.framework.CompiledComputation, argument: Value | None) -> Value:
        leaves = [] if argument is None else graphs.flatten(argument)
        held = [(position, leaf.field) for position, leaf in enumerate(leaves) if isinstance(leaf, _Held)]
        tensors: list[Any] = [leaf for leaf in leaves if not isinstance(leaf, _Held)]
        if id(computation) not in self._numbers:
            self._numbers[id(computation)] = computation, len(self._numbers)
            tensors.append(computation.proto.tensorflow.SerializeToString())
        with self._talking():
            self._engine.send_bytes(
                messages.encode({"graph": self._numbers[id(computation)][1], "held": held}, tensors)
            )
            answer, self._has_answered = messages.decode(self._engine.recv_bytes()), True
        if "fault" in answer.fields:
            raise errors.DataError(answer.get("fault", str))
        if "failed" in answer.fields:
            raise self._endpoint.failure(answer.get("failed", str))
        return values.assemble(computation.type_signature.result, iter(answer.tensors))

    def fetch(self, value: Value) -> Value:
        return value

    def close(self) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            if not self._has_answered:
                log.error("The engine for local epochs ended before its first answer. --check tests that it starts.")
            raise errors.SiteDown(f"the engine of site {self._endpoint.site} is down") from None
