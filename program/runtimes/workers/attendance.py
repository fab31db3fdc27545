"""Which sites were missing from which steps of a run, so that resuming it gives the same model."""

import contextlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_federated as tff
import xxhash

from program.outputs import durable
from program.runtimes import values


class Attendance:
    """A file of JSON lines, each a key and a list of names. A later line replaces an earlier one with its key.

    It holds the absent sites of each invocation that had any, and the clients that each site listed. An invocation's
    key is a hash of its argument, which a replayed round has again.
    """

    def __init__(self, path: str | os.PathLike | None) -> None:
        self._path = Path(path) if path else None
        lines = self._path.read_bytes().split(b"\n") if self._path and self._path.exists() else []
        self._known: dict[str, list[str]] = {}
        for line in lines:
            with contextlib.suppress(ValueError):  # Blank, or torn by a crash before its step was used.
                self._known.update(json.loads(line))

    def key_of(self, comp: tff.Computation, argument: Any) -> str:
        """The same for an argument that came from a checkpoint, whatever Python types hold it."""
        digest, counts = xxhash.xxh3_128(), set[int]()

        def add(value: values.Value) -> None:
            if isinstance(value, tuple) or callable(value):
                for part in value if isinstance(value, tuple) else map(value, range(min(counts, default=0))):
                    add(part)
            else:
                array = np.asarray(value)
                digest.update(repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes())

        if self._path and comp.type_signature.parameter is not None:
            add(values.importer(comp.type_signature.parameter)(argument, counts))
        return digest.hexdigest()

    def get(self, key: str) -> list[str] | None:
        return self._known.get(key)

    def record(self, key: str, names: Collection[str]) -> None:
        """Returns once the record is on the disk."""
        if self._path is None or self._known.get(key, []) == sorted(names):
            return
        self._known[key] = sorted(names)
        durable.make_folder(self._path.parent)
        with durable.writing(self._path), self._path.open("a") as file:
            file.write("\n" + json.dumps({key: self._known[key]}))
            file.flush()
            os.fdatasync(file.fileno())
