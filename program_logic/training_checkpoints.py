"""What a checkpoint holds, and the order of writes that makes resuming exact.

The checkpoint of round r stands for everything released up to round r. So metrics reach the disk before it does,
and on resuming, whatever was released after round r is dropped.
"""

import asyncio
import concurrent.futures
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import tensorflow_federated as tff


class ProgramState(NamedTuple):
    """A checkpoint. Its version is its round number."""

    state: Any
    round_number: int
    data_iterator: np.int64 | bytes  # The iterator's `position` if it has one, or else its bytes.
    selection: Any = ()  # The validator's state, if there is one.


@runtime_checkable
class BufferedReleases(Protocol):
    """A release manager, keyed by round, that may hold values back."""

    def flush(self) -> None:
        """Makes all that was released durable. May be called from another thread."""

    def rewind(self, round_number: int) -> None:
        """Drops what was released after `round_number`, also by an earlier process."""


@runtime_checkable
class BlockingSaves(Protocol):
    """A program state manager whose saves can run in a thread, beside the next rounds."""

    def save_blocking(self, program_state: Any, version: int) -> None: ...


def bookmark(iterator: tff.program.FederatedDataSourceIterator) -> np.int64 | bytes:
    """Where `iterator` stands. A position, unlike bytes, still holds when the data has moved."""
    return np.int64(iterator.position) if hasattr(iterator, "position") else iterator.to_bytes()


def reopen(iterator: Any, mark: np.int64 | bytes) -> tff.program.FederatedDataSourceIterator:
    """An iterator like `iterator` that stands at the bookmark."""
    return iterator.from_bytes(mark) if isinstance(mark, bytes) else iterator.at(int(mark))


class Checkpointer:
    """Saves checkpoints one at a time. Leaving the `async with` waits for the last, and raises if it failed."""

    def __init__(self, manager: tff.program.ProgramStateManager, metrics_managers: Iterable[object]):
        self._manager = manager
        self._buffered = [each for each in metrics_managers if isinstance(each, BufferedReleases)]
        self._in_thread = isinstance(manager, BlockingSaves)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._pending: concurrent.futures.Future[None] | None = None
        self._saved_round = -1

    async def __aenter__(self) -> "Checkpointer":
        return self

    async def __aexit__(self, *exception: object) -> None:
        with self._thread:
            await self.wait()

    async def load_or_save(self, initial: ProgramState) -> ProgramState:
        """The newest checkpoint; in a new run, `initial`, which is on the disk before anything is released."""
        loaded, _ = await self._manager.load_latest(initial)
        current = initial if loaded is None else ProgramState(loaded[0], int(loaded[1]), *loaded[2:])
        for manager in self._buffered:
            manager.rewind(current.round_number)
        if loaded is None:
            await self.save(initial)
            await self.wait()
        self._saved_round = current.round_number
        return current

    async def save(self, checkpoint: ProgramState) -> None:
        """Starts to save a round that is not saved yet. Its arrays must not change afterwards."""
        await self.wait()
        if checkpoint.round_number == self._saved_round:
            return
        self._saved_round = checkpoint.round_number
        if self._in_thread:
            self._pending = self._thread.submit(self._save_blocking, checkpoint)
        else:
            self.flush()
            await self._manager.save(checkpoint, checkpoint.round_number)

    async def check(self) -> None:
        """Raises the failure of a save that has ended, without waiting for one that has not."""
        if self._pending and self._pending.done():
            await self.wait()

    async def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending and pending.done():
            pending.result()
        elif pending:
            await asyncio.wrap_future(pending)

    def flush(self) -> None:
        for manager in self._buffered:
            manager.flush()

    def _save_blocking(self, checkpoint: ProgramState) -> None:
        self.flush()
        self._manager.save_blocking(checkpoint, checkpoint.round_number)
