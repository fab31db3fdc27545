"""The components that `train_model` needs to write an output folder."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from program.outputs import console, releases
from program.outputs.checkpoints import CheckpointManager
from program.outputs.folder import OutputFolder
from program.outputs.metric_files import CsvFile, EventFile, Row
from program.outputs.record import RunRecord
from program_logic import training

log = logging.getLogger("fedlight")


@contextlib.contextmanager
def open_managers(
    folder: OutputFolder,
    record: RunRecord,
    *,
    total_rounds: int,
    export: releases.Export,
    describe: releases.Describe,
    write_report: releases.WriteReport,
    keep_checkpoints: int = 3,
    keep_every_k: int = 1,
    private: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yields keyword arguments for `train_model`: its managers and `should_stop`. Shows progress meanwhile.

    Args:
      folder: From `open_folder`, whose block must enclose this one.
      record: Stored in each checkpoint, with its facts.
      total_rounds: For the progress bar.
      export: `(empty folder, weights)`: writes a model.
      describe: Called at the end for the rest of summary.json: "task" and "privacy".
      write_report: `(path, TrainingResult)`: writes report.html. The metrics files are complete by then.
      keep_checkpoints: How many to keep; 0 for all.
      keep_every_k: Apart from the newest, only checkpoints of rounds that are multiples of this are kept.
      private: As for `metrics_managers`.
    """
    with metrics_managers(folder, total_rounds, private) as (train, _, test):
        states = CheckpointManager(folder.checkpoints, keep_checkpoints, keep_every_k, record.to_bytes())
        yield {
            "program_state_manager": states,
            "train_metrics_manager": train,
            "evaluation_metrics_manager": test,
            "model_output_manager": releases.ModelManager(folder.model, folder.periodic_models, export),
            "result_manager": releases.SummaryManager(folder.summary, describe, folder.report, write_report),
            "should_stop": folder.stop_request.poll,
        }


@contextlib.contextmanager
def metrics_managers(
    folder: OutputFolder, total_rounds: int, private: bool = False
) -> Iterator[list[releases.MetricsManager]]:
    """Yields the managers of a run's training, validation and test metrics, which also show its progress.

    Args:
      folder: Its run counts as unfinished until the block ends well, with summary.json written.
      total_rounds: For the progress bar.
      private: Whether to keep the rounds' durations out of the log, TensorBoard and the files' times.
    """
    if folder.saved_round is not None:
        log.info("Resuming from round %d.", folder.saved_round)
    folder.mark_unfinished()
    start = time.time()

    def manager(name: str, show: Callable[[int, Row], None] | None) -> releases.MetricsManager:
        events = EventFile(folder.tensorboard / name, wall_times=not private)
        return releases.MetricsManager([CsvFile(folder.metrics / f"{name}.csv"), events], show)

    with console.showing_progress(folder.saved_round or 0, total_rounds, private) as progress:
        try:
            yield [manager("train", progress.trained), manager("validation", None), manager("test", progress.evaluated)]
        except training.TrainingInterrupted as interruption:
            raise KeyboardInterrupt from interruption
        finally:
            if private:
                folder.set_file_times(start)
    if folder.summary.exists():
        folder.mark_finished()
