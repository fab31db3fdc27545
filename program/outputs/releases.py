"""The release managers: metrics, models, and the summary with the report."""

import inspect
import json
import math
import pathlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow_federated as tff

from program.outputs import durable
from program.outputs.metric_files import MetricFile, Row
from program_logic import training
from program_logic.training_rounds import materialize

_NUMBERS = (float, int, np.number)
_SECONDS_BETWEEN_WRITES = 1.0

Export = Callable[[pathlib.Path, Any], Awaitable[None] | None]
Describe = Callable[[], Mapping[str, Any]]
WriteReport = Callable[[pathlib.Path, training.TrainingResult], None]


class MetricsManager(tff.program.ReleaseManager[Mapping[str, Any], int]):
    """Releases the numbers of a dict, by round, to CSV and TensorBoard files.

    As with TFF's CSV manager, releasing a round again replaces it and all later ones. Rows are buffered for a second:
    `train_model` calls `flush`, and another caller must do so at the end.

    Args:
      files: Where the rows go, such as `[CsvFile(path), EventFile(folder)]`.
      show: `(round, row)`, called with each row.
    """

    def __init__(self, files: Sequence[MetricFile], show: Callable[[int, Row], None] | None = None):
        self._files = files
        self._show = show
        self._last_round = math.inf  # Unknown until the files have been read.
        self._next_write = 0.0

    async def release(self, value: Mapping[str, Any], key: int) -> None:
        if key <= self._last_round:
            self.rewind(key - 1)
        self._last_round = key
        row = _numbers(await materialize(value))
        for file in self._files:
            file.add(key, row)
        if (now := time.monotonic()) > self._next_write:
            self._next_write = now + _SECONDS_BETWEEN_WRITES
            for file in self._files:
                file.write()
        if self._show:
            self._show(key, row)

    def flush(self) -> None:
        for file in self._files:
            file.flush()

    def rewind(self, round_number: int) -> None:
        for file in self._files:
            file.rewind(round_number)
        self._last_round = round_number


@attrs.frozen
class ModelManager(tff.program.ReleaseManager[Any, str]):
    """Releases weights as a model folder, which a crash leaves whole or absent. Files that a user put there stay.

    Attributes:
      final_dir: The folder for the key "final".
      periodic_dir: Any other key becomes a folder in this one.
      export: `(empty folder, weights)`, which writes the model. It may be async.
      export_unfinished: Takes its place when a site has failed, if `export` needs the sites.
    """

    final_dir: pathlib.Path = attrs.field(converter=pathlib.Path)
    periodic_dir: pathlib.Path = attrs.field(converter=pathlib.Path)
    export: Export
    export_unfinished: Export | None = None

    async def release(self, value: Any, key: str) -> None:
        export = (key == training.UNFINISHED_MODEL_KEY and self.export_unfinished) or self.export
        target = self.final_dir if key == training.FINAL_MODEL_KEY else self.periodic_dir / key
        durable.make_folder(target.parent)
        with durable.updating_folder(target) as folder:
            if inspect.isawaitable(pending := export(folder, await materialize(value))):
                await pending


@attrs.frozen
class SummaryManager(tff.program.ReleaseManager[training.TrainingResult, int]):
    """Writes the report, and then summary.json, which marks the run as finished."""

    summary_path: pathlib.Path
    describe: Describe
    report_path: pathlib.Path
    write_report: WriteReport

    async def release(self, value: training.TrainingResult, key: int) -> None:
        with durable.replacing_path(self.report_path) as path:
            self.write_report(path, value)
        summary = {"round": key, **self.describe(), "test": value.evaluation and json_scores(value.evaluation)}
        durable.write_file(self.summary_path, json.dumps(summary, indent=2).encode() + b"\n")


def json_scores(scores: Mapping[str, Any]) -> dict[str, float | None]:
    """The numbers among `scores`, as JSON values."""
    return {name: _json_number(number) for name, number in _numbers(scores).items()}


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, _NUMBERS) and not isinstance(value, bool):
            row[name] = value
        elif isinstance(value, Mapping):
            row.update((f"{name}/{inner}", number) for inner, number in _numbers(value).items())
        elif np.ndim(value) == 0 and (scalar := np.asarray(value)).dtype.kind in "biuf":
            row[name] = int(scalar) if scalar.dtype == bool else scalar[()]
    return row


def _json_number(number: Any) -> float | None:
    """With the digits that the CSV shows. JSON has no NaN."""
    return json.loads(str(number)) if math.isfinite(number) else None
