"""One connection to an engine: TFF's `RemoteExecutor` with deadlines, a byte count, and errors that quote no data."""

import collections
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import attrs
import grpc
import tensorflow_federated as tff

from program_logic import errors

RemoteValue = Any  # TFF does not export the class. The worker frees a value once this object has been dropped.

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


class Connection:
    """Values and calls on one engine, from any thread. Once `broken`, its values are gone and it is of no more use.

    Only `compute` waits for the engine's work, so that is where a computation's failure shows.
    """

    def __init__(self, endpoint: Endpoint, count_bytes: Callable[[int, int], None]):
        """Connects. `count_bytes(sent, received)` is called as messages pass."""
        self._channel = _Channel(endpoint, count_bytes)
        self._executor = tff.framework.RemoteExecutor(
            tff.framework.RemoteExecutorGrpcStub(self._channel), dispose_batch_size=1
        )
        self._constants: dict[int, tuple[object, RemoteValue]] = {}
        self._lock = threading.Lock()
        try:
            self._executor.set_cardinalities({tff.CLIENTS: 1})
        except errors.SiteError:
            self.close()
            raise

    @property
    def broken(self) -> bool:
        return self._channel.broken

    def value(self, value: object, value_type: tff.Type) -> RemoteValue:
        return _result(self._executor.create_value(value, value_type))

    def constant(self, value: object, value_type: tff.Type) -> RemoteValue:
        """Like `value`, but sent only the first time that this very object is given."""
        with self._lock:
            if id(value) not in self._constants:  # The entry keeps the object alive, and so its id unique.
                sendable = value.proto if isinstance(value, tff.framework.CompiledComputation) else value
                self._constants[id(value)] = value, self.value(sendable, value_type)
            return self._constants[id(value)][1]

    def struct(self, elements: Sequence[RemoteValue]) -> RemoteValue:
        return _result(self._executor.create_struct(list(elements)))

    def select(self, struct: RemoteValue, index: int) -> RemoteValue:
        return _result(self._executor.create_selection(struct, index))

    def call(
        self, computation: tff.Computation | tff.framework.CompiledComputation, argument: RemoteValue | None
    ) -> RemoteValue:
        """Starts a call. A computation is sent once, since the engine builds a session for each copy that it gets."""
        return _result(self._executor.create_call(self.constant(computation, computation.type_signature), argument))

    def compute(self, value: RemoteValue) -> Any:
        self._channel.free_dropped_values()
        return _result(value.compute())

    def close(self) -> None:
        self._channel.close()


def _result(call: Coroutine) -> Any:
    """Runs a method of `RemoteExecutor`. They are `async` in name only: each blocks, and none suspends."""
    try:
        call.send(None)
    except StopIteration as finished:
        return finished.value
    raise AssertionError("RemoteExecutor suspended.")


class _Channel:
    """The part of `grpc.Channel` that TFF's stub uses.

    Left alone, the stub waits for ever and passes on the engine's errors, which may quote data.
    """

    def __init__(self, endpoint: Endpoint, count_bytes: Callable[[int, int], None]):
        self._endpoint, self._count_bytes, self.broken = endpoint, count_bytes, False
        self._channel = grpc.insecure_channel(endpoint.address, _CHANNEL_OPTIONS)
        self._dropped: collections.deque = collections.deque()

    def subscribe(self, callback: Callable, try_to_connect: bool) -> None:
        """Nothing reads the stub's `is_ready`, so no thread need watch the channel for it."""

    def unary_unary(self, method: str, request_serializer: Callable, response_deserializer: Callable) -> Callable:
        send: Callable = self._channel.unary_unary(method)

        def call(request: object) -> object:
            message = request_serializer(request)
            try:
                reply = send(message, timeout=self._endpoint.deadline_seconds)
            except grpc.RpcError as error:
                failure = self._explain(error.code(), error.details() or "")
            except ValueError:  # Another thread has closed the channel.
                failure = self._explain(_Status.CANCELLED, "")
            else:
                self._count_bytes(len(message), len(reply))
                return response_deserializer(reply)
            raise failure  # Outside the handler, so that the engine's text is not even attached as context.

        if method.endswith("/Dispose"):
            # These come from the garbage collector, at any moment and on any thread, where nothing may block or fail.
            self._dispose = call
            return self._dropped.append
        return call

    def free_dropped_values(self) -> None:
        """Sends all the waiting requests to dispose of values as one."""
        merged = None
        try:
            merged = self._dropped.popleft()
            while True:
                merged.MergeFrom(self._dropped.popleft())
        except IndexError:
            if merged is not None:
                self._dispose(merged)

    def close(self) -> None:
        self.broken = True
        self._channel.close()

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
            return ComputationFailed(
                f"a computation failed at site {site} ({status.name}). {self._endpoint.advice}, which is not shown"
                " here because it may quote data."
            )
        self.broken = True
        return errors.SiteDown(f"the engine of site {site} {cause}")
