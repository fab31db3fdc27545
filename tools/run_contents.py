"""What two runs must have in common to count as the same."""

import csv
import pathlib
import struct
from typing import Any

from tensorboard.compat.proto import event_pb2


def read(folder: pathlib.Path, skip: tuple[str, ...] = ()) -> dict[str, Any]:
    """The files outside `skip`, by name: their bytes or, where they hold timings, the rest."""
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(name): _content(folder / name) for name in names if name.parts[0] not in skip}


def differing(expected: dict[str, Any], actual: dict[str, Any]) -> list[str]:
    return sorted(name for name in expected.keys() | actual.keys() if expected.get(name) != actual.get(name))


def _content(path: pathlib.Path) -> Any:
    if path.suffix == ".csv":
        text = path.read_text()
        rows = list(csv.reader(text.splitlines()))
        cells = [[cell for name, cell in zip(rows[0], row, strict=True) if name != "seconds"] for row in rows]
        return cells, text.endswith("\n")
    if "tfevents" in path.name:
        return _scalars(path.read_bytes())
    return path.read_bytes()


def _scalars(records: bytes) -> list[tuple[int, str, str]]:
    # Read here, and not by TensorFlow: the soak script forks, so its parent must start none of TensorFlow's threads.
    scalars = []
    while records:
        (length,) = struct.unpack_from("<Q", records)
        event = event_pb2.Event.FromString(records[12 : 12 + length])
        scalars += [(event.step, v.tag, repr(v.simple_value)) for v in event.summary.value if v.tag != "seconds"]
        records = records[16 + length :]
    return scalars
