"""What two runs must have in common to count as the same."""

import csv
import pathlib
import struct
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorflow.core.protobuf import fingerprint_pb2, saved_model_pb2


def read(folder: pathlib.Path, skip: tuple[str, ...] = ()) -> dict[str, Any]:
    """The files outside `skip`, by name: their bytes or, where they hold timings or serial numbers, the rest."""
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
    # TensorFlow numbers a graph's functions from a counter that all its earlier work in the process has advanced.
    if path.name == "saved_model.pb":
        (graph,) = saved_model_pb2.SavedModel.FromString(path.read_bytes()).meta_graphs
        return sorted(_operations(function.node_def) for function in graph.graph_def.library.function)
    if path.name == "fingerprint.pb":  # Its other hashes leave those numbers out.
        fingerprint = fingerprint_pb2.FingerprintDef.FromString(path.read_bytes())
        fingerprint.ClearField("saved_model_checksum")
        return fingerprint
    return path.read_bytes()


def _operations(nodes: Any) -> list[tuple[str, str, list[str], bytes]]:
    """Each node with its inputs and, if it is a constant, its value."""
    return [(node.name, node.op, list(node.input), node.attr["value"].SerializeToString()) for node in nodes]


def _scalars(records: bytes) -> list[tuple[int, str, str]]:
    # Read here, and not by TensorFlow: the soak script forks, so its parent must start none of TensorFlow's threads.
    scalars = []
    while records:
        (length,) = struct.unpack_from("<Q", records)
        event = event_pb2.Event.FromString(records[12 : 12 + length])
        scalars += [(event.step, v.tag, repr(v.simple_value)) for v in event.summary.value if v.tag != "seconds"]
        records = records[16 + length :]
    return scalars
