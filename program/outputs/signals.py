"""Turns SIGTERM and Ctrl-C into a request to stop between two rounds."""

import contextlib
import signal
from collections.abc import Iterator

import attrs


@attrs.define
class StopRequest:
    """A signal waits for the round's end only once a loop polls for it; a second signal never waits."""

    signal_number: int | None = None
    _polled: bool = False

    def poll(self) -> bool:
        self._polled = True
        return self.signal_number is not None

    def handle(self, number: int, frame: object) -> None:
        can_wait = self._polled and self.signal_number is None
        self.signal_number = number
        if not can_wait:
            raise KeyboardInterrupt


@contextlib.contextmanager
def catching_signals() -> Iterator[StopRequest]:
    """Must be entered on the main thread."""
    request = StopRequest()
    previous = {number: signal.signal(number, request.handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
