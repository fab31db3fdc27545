"""One connection to an engine, by TFF's executor protocol, with deadlines and errors that quote no data.

TFF's own `RemoteExecutor` waits for ever, passes on the engine's errors, and can dispose of a value twice when two
threads drop values at once, which fails the next call.
"""

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import grpc
import numpy as np
import tensorflow_federated as tff
from tensorflow_federated.proto.v0 import executor_pb2 as protocol

from program.runtimes.values import Value
from program_logic import errors

_SERVICE = protocol.DESCRIPTOR.services_by_name["ExecutorGroup"]
_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must be a new connection, to get a new engine.
    ("grpc.enable_http_proxy", 0),
    ("grpc.default_authority", "localhost"),
)
_Status = grpc.StatusCode


class ComputationFailed(errors.SiteError):
    """An engine refused or failed a computation. Its own words are left out, since they may quote data."""


@attrs.frozen
class Endpoint:
    """Where an engine is, and how to speak of it.

    Attributes:
      site: The name that messages give it.
      address: From `relay.serving_in_background`.
      deadline_seconds: The longest that any one call may take.
      advice: Where to learn why a computation failed.
    """

    site: str
    address: str
    deadline_seconds: float | None
    advice: str = "The worker's log has the cause"

    def failure(self, kind: str) -> ComputationFailed:
        return ComputationFailed(
            f"a computation failed at site {self.site} ({kind}). {self.advice}, which is not shown here because it may"
            " quote data."
        )


@attrs.define(eq=False)
class RemoteValue:
    """A value on an engine, which frees it once this object has been dropped. `dropped` is the connection's list."""

    reference: protocol.ValueRef
    type_signature: tff.Type | None  # None for a struct that was made only to be passed on.
    dropped: collections.deque

    def __del__(self) -> None:  # At any moment and on any thread, so nothing here may block or fail.
        self.dropped.append(self.reference)


class Connection:
    """Values and calls on one engine, from any thread. Once `broken`, its values are gone and it is of no more use.

    Only `compute` waits for the engine's work, so that is where a computation's failure shows.
    """

    def __init__(self, endpoint: Endpoint, count_bytes: Callable[[int, int], None]):
        """Connects. `count_bytes(sent, received)` is called as messages pass."""
        self._endpoint, self._count_bytes, self.broken = endpoint, count_bytes, False
        self._channel = grpc.insecure_channel(endpoint.address, _CHANNEL_OPTIONS)
        self._methods: dict[str, Callable] = {
            method.name: self._channel.unary_unary(f"/{_SERVICE.full_name}/{method.name}")
            for method in _SERVICE.methods
        }
        self._dropped: collections.deque[protocol.ValueRef] = collections.deque()
        self._constants: dict[int, tuple[object, RemoteValue]] = {}
        self._lock = threading.Lock()
        request = protocol.GetExecutorRequest()
        request.cardinalities.add(cardinality=1).placement.uri = tff.CLIENTS.uri
        try:
            self._executor = protocol.GetExecutorResponse.FromString(self._ask("GetExecutor", request)).executor
        except errors.SiteError:
            self.close()
            raise

    def value(self, value: Value, value_type: tff.Type) -> RemoteValue:
        request = protocol.CreateValueRequest(executor=self._executor)
        _write(value, value_type, request.value)
        return self._create("CreateValue", request, value_type)

    def struct(self, elements: Sequence[RemoteValue]) -> RemoteValue:
        parts = [protocol.CreateStructRequest.Element(value_ref=each.reference) for each in elements]
        return self._create("CreateStruct", protocol.CreateStructRequest(executor=self._executor, element=parts), None)

    def select(self, struct: RemoteValue, index: int) -> RemoteValue:
        request = protocol.CreateSelectionRequest(executor=self._executor, source_ref=struct.reference, index=index)
        return self._create("CreateSelection", request, struct.type_signature and struct.type_signature[index])

    def call(
        self, computation: tff.Computation | tff.framework.CompiledComputation, argument: RemoteValue | None
    ) -> RemoteValue:
        """Starts a call. A computation is sent once, since the engine builds a session for each copy that it gets."""
        with self._lock:
            if id(computation) not in self._constants:  # The entry keeps the object alive, and so its id unique.
                sendable = (
                    computation.proto if isinstance(computation, tff.framework.CompiledComputation) else computation
                )
                self._constants[id(computation)] = computation, self.value(sendable, computation.type_signature)
        request = protocol.CreateCallRequest(
            executor=self._executor,
            function_ref=self._constants[id(computation)][1].reference,
            argument_ref=argument and argument.reference,
        )
        return self._create("CreateCall", request, computation.type_signature.result)

    def compute(self, value: RemoteValue) -> Value:
        with self._lock:
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        if dropped:  # While the engine works.
            self._ask("Dispose", protocol.DisposeRequest(executor=self._executor, value_ref=dropped))
        request = protocol.ComputeRequest(executor=self._executor, value_ref=value.reference)
        return _read(protocol.ComputeResponse.FromString(self._ask("Compute", request)).value, value.type_signature)

    def close(self) -> None:
        self.broken = True
        self._channel.close()

    def _create(self, method: str, request: Any, value_type: tff.Type | None) -> RemoteValue:
        response = getattr(protocol, f"{method}Response").FromString(self._ask(method, request))
        return RemoteValue(response.value_ref, value_type, self._dropped)

    def _ask(self, method: str, request: Any) -> bytes:
        message = request.SerializeToString()
        try:
            reply = self._methods[method](message, timeout=self._endpoint.deadline_seconds)
        except grpc.RpcError as error:
            failure = self._explain(error.code(), error.details() or "")
        except ValueError:  # Another thread has closed the channel.
            failure = self._explain(_Status.CANCELLED, "")
        else:
            self._count_bytes(len(message), len(reply))
            return reply
        raise failure  # Outside the handler, so that the engine's text is not even attached as context.

    def _explain(self, status: grpc.StatusCode, details: str) -> errors.UserError:
        """Our own words for a failure. Of the engine's, only a fault that the decoder marked is passed on."""
        site = self._endpoint.site
        if fault := errors.data_error_in(details):
            return fault
        if status == _Status.DEADLINE_EXCEEDED:
            cause = f"did not answer within {self._endpoint.deadline_seconds:g} s (`worker_deadline`)"
        elif status == _Status.FAILED_PRECONDITION and "xecutor" in details:  # gRPC reconnected, to a new engine.
            cause = "was restarted"
        elif status in (_Status.UNAVAILABLE, _Status.CANCELLED):
            cause = "is down"
        else:
            return self._endpoint.failure(status.name)
        self.broken = True
        return errors.SiteDown(f"the engine of site {site} {cause}")


def _write(value: Value, value_type: tff.Type, into: protocol.Value) -> None:
    """`tff.framework.serialize_value`, which would copy an array once more for each struct around it."""
    if isinstance(value_type, tff.StructType):
        into.struct.SetInParent()
        for part in zip(value, value_type, strict=True):
            _write(*part, into.struct.element.add().value)
    elif isinstance(value_type, tff.TensorType) and value_type.dtype.type is not np.str_ and np.ndim(value):
        array = np.asarray(value, value_type.dtype)
        into.array.dtype = _dtype_number(value_type.dtype)
        into.array.shape.dim.extend(array.shape)
        into.array.content = array.tobytes()
    else:
        into.CopyFrom(tff.framework.serialize_value(value, value_type)[0])


@functools.cache
def _dtype_number(dtype: np.dtype) -> int:
    return tff.framework.serialize_value(np.zeros(1, dtype), tff.TensorType(dtype, [1]))[0].array.dtype


def _read(value: protocol.Value, value_type: tff.Type | None) -> Value:
    if not value.HasField("struct"):
        return tff.framework.deserialize_value(value, value_type)[0]
    return tuple([_read(each.value, value_type and value_type[at]) for at, each in enumerate(value.struct.element)])
