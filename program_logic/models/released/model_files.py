"""The format of a released model: what it records about itself, and how to read it back."""

import contextlib
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import attrs
import tensorflow as tf
from google.protobuf import message

from program_logic import errors
from program_logic.models.model import ModelSpec, Weights

FORMAT_VERSION = 2  # Version 1 has no dense columns or candidates, and reads as it is.
_RECORD = "assets.extra/fedlight.json"
_DAMAGE = ValueError, LookupError, TypeError, RuntimeError, AttributeError, OSError, message.DecodeError


@attrs.frozen
class Record:
    """What a model says about itself.

    Attributes:
        spec: its shape.
        features: the `Features.settings()` that it was trained with.
        logged: the CSV columns of each feature that is logged at inference, by node name.
        trainable: how many of its weights are trainable. They come first.
        non_trainable: how many follow.
    """

    spec: ModelSpec
    features: dict[str, Any]
    logged: dict[str, list[str]]
    trainable: int
    non_trainable: int


def write_record(directory: pathlib.Path, record: Record) -> None:
    path = directory / _RECORD
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"format_version": FORMAT_VERSION, **attrs.asdict(record)}, indent=2) + "\n")


def read_record(directory: str | os.PathLike) -> Record:
    folder = pathlib.Path(directory)
    if not (folder / _RECORD).is_file():
        inner = (folder / "model" / _RECORD).is_file()
        advice = f"Did you mean {folder / 'model'}?" if inner else "Name the folder OUTPUT_DIR/model of a finished run."
        raise errors.UserError(f"{directory} is not a model that fedlight released. {advice}")
    with _reading(directory):
        stored = json.loads((folder / _RECORD).read_bytes())
        if (version := stored.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise errors.UserError(
                f"{directory} has model format {version}, and this fedlight reads up to {FORMAT_VERSION}. Upgrade it."
            )
        return Record(**stored | {"spec": ModelSpec(**stored["spec"])})


def read_model(directory: str | os.PathLike) -> tuple[ModelSpec, Weights]:
    """The shape and NumPy weights of the model in `directory`. Raises `UserError` if it is absent or damaged."""
    record = read_record(directory)
    with _reading(directory):
        reader = tf.train.load_checkpoint(os.path.join(directory, "variables", "variables"))
        count = record.trainable + record.non_trainable
        values = tuple(reader.get_tensor(f"weights/{number}/.ATTRIBUTES/VARIABLE_VALUE") for number in range(count))
    return record.spec, Weights(values[: record.trainable], values[record.trainable :])


def load_graph(directory: str | os.PathLike) -> Any:
    """The SavedModel. Its `score_lines(lines)` never raises: it gives `outputs`, `logged` and `fault`."""
    with _reading(directory):
        return tf.saved_model.load(os.fspath(directory))


@contextlib.contextmanager
def _reading(directory: str | os.PathLike) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, tf.errors.OpError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise errors.UserError(f"The model in {directory} is damaged or incomplete: {cause}") from error
