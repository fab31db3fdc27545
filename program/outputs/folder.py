"""The output folder: its layout, its lock, and whether a command may go on in it. No TensorFlow."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import pathlib
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from program.outputs import checkpoint_files, console, durable
from program.outputs.record import RunRecord, differences
from program_logic import errors, job

log = logging.getLogger("fedlight")

_TABLES = ("coefficients.csv", "metrics/importance.csv", "metrics/sites.csv")  # Not every ending has each.
# What the last checkpoint can give again. A user's own files in model/ are not among them.
_FINAL_RELEASES = (
    *("model/*.pb", "model/variables/*", "model/assets/*", "model/assets.extra/fedlight.json"),
    *("report.html", "summary.json", *_TABLES),
)


@attrs.define
class StopRequest:
    """Turns SIGTERM and Ctrl-C into a stop between two rounds, once a loop polls. A second signal never waits."""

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


class OutputFolder:
    """A locked folder that is empty or holds one run. summary.json is there exactly when the run is finished."""

    def __init__(self, path: pathlib.Path, stop_request: StopRequest):
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics"
        self.tensorboard = path / "tensorboard"
        self.model = path / "model"
        self.periodic_models = path / "models"
        self.summary = path / "summary.json"
        self.sites = self.metrics / "sites.csv"
        self.report = path / "report.html"
        self._checksums = self.checkpoints / "released.json"
        self.stop_request = stop_request
        self.saved_round: int | None = None  # Of the newest good checkpoint when the folder was opened.
        self.saved_record: RunRecord | None = None

    def saved_facts(self, record: RunRecord, total_rounds: int | None) -> Mapping[str, Any] | None:
        """The facts of the run to resume, or None for a new run. Refuses a `record` that is of another run."""
        if self.saved_record is None or self.saved_round is None:
            return None
        found = differences(self.saved_record, record)
        if total_rounds is not None and total_rounds < self.saved_round:
            found.append(f"`total_rounds` is {total_rounds}, and the run has reached round {self.saved_round}")
        if found:
            raise errors.UserError(
                "\n  ".join([f"{self.path} holds a run that this command cannot resume:", *found])
                + "\nResume it with the settings and clients it had, or name another `output_dir`."
            )
        return self.saved_record.facts

    def is_finished(self, total_rounds: int | None) -> bool:
        """Whether the run has ended, and all that it released then is as it was written.

        It must have ended at `total_rounds`. With None it may have stopped early, or have reached its default length.
        """
        try:
            written = json.loads(self._checksums.read_bytes())
        except (FileNotFoundError, ValueError):
            return False
        if self.saved_record is None or self.saved_round != written["round"]:
            return False
        if total_rounds is None:
            usual = self.saved_record.facts["recipe"].get("default_rounds", job.DEFAULT_ROUNDS)
            total_rounds = written["round"] if written.get("stopped_early") else usual
        if written["round"] != total_rounds:
            return False
        changed = [name for name, checksum in written["files"].items() if _checksum(self.path / name) != checksum]
        if changed:
            log.warning("Warning: %s is damaged or missing. It is made again from the checkpoint.", changed[0])
        return not changed

    def mark_unfinished(self) -> None:
        """Comes before any change, so that a kill cannot leave the run looking finished."""
        for path in filter(os.path.lexists, (self._checksums, self.summary, *(self.path / name for name in _TABLES))):
            durable.remove(path)
            durable.sync(path.parent)

    def mark_finished(self) -> None:
        """Records the checksums of the final releases."""
        paths = sorted(path for pattern in _FINAL_RELEASES for path in self.path.glob(pattern))
        files = {str(path.relative_to(self.path)): _checksum(path) for path in paths}
        summary = self.read_summary()
        written = {
            "round": summary["round"],
            "stopped_early": summary.get("model", {}).get("stopped_early"),
            "files": files,
        }
        durable.write_file(self._checksums, json.dumps(written).encode())

    def set_file_times(self, seconds: float) -> None:
        """Gives all that may be handed out one modification time."""
        for folder in (self.metrics, self.tensorboard, self.model, self.periodic_models):
            for path in (*folder.glob("**/*"), folder):
                with contextlib.suppress(FileNotFoundError):
                    os.utime(path, (seconds, seconds), follow_symlinks=False)
        for path in (*(path for pattern in _FINAL_RELEASES for path in self.path.glob(pattern)), self.path):
            os.utime(path, (seconds, seconds))

    def closing_message(self) -> str:
        """The result of a finished run, and where it is."""
        summary = self.read_summary()
        lines = [f"Trained for {summary['round']} round{'' if summary['round'] == 1 else 's'}."]
        if summary.get("test"):
            lines[0] += f" {console.result(summary['test'])}"
        elif summary.get("validation"):
            lines[0] += f" {console.result(summary['validation'], 'the validation rows')}"
            lines.append("That is a little optimistic, since those rows steered the training.")
        if privacy := summary.get("privacy"):
            lines.append(f"Privacy spent: epsilon {privacy['epsilon']:.4g} at delta {privacy['delta']:g}.")
        return "\n".join([*lines, f"Model:   {self.model}", f"Report:  {self.report}", f"Metrics: {self.metrics}"])

    def read_summary(self) -> dict[str, Any]:
        return json.loads(self.summary.read_bytes())

    def _claim(self) -> None:
        """Changes nothing until the folder is known to be ours."""
        if any(path.is_dir() for path in self.checkpoints.glob(f"{checkpoint_files.PREFIX}*")):
            raise self._not_ours([self.checkpoints])  # Stock TFF's checkpoints are folders of the same name.
        if found := checkpoint_files.newest(self.checkpoints):
            self.saved_round, checkpoint = found
            if not checkpoint.record:
                raise self._not_ours([self.checkpoints])
            self.saved_record = RunRecord.from_bytes(checkpoint.record)
        elif strangers := self._strangers():
            raise self._not_ours(strangers)
        durable.make_folder(self.checkpoints, mode=0o700)
        for folder in (self.path, self.checkpoints, self.metrics, self.periodic_models):
            durable.clear_leftovers(folder)

    def _strangers(self) -> list[pathlib.Path]:
        """What a run cannot have written before its first checkpoint."""
        entries = {*self.path.glob("[!.]*"), *self.checkpoints.glob("[!.]*")}
        ours = {self.checkpoints, self.checkpoints / "privacy", self.path / "lost+found"}
        return sorted(entry for entry in entries if not (entry in ours and entry.is_dir()))

    def _not_ours(self, entries: list[pathlib.Path]) -> errors.UserError:
        names = ", ".join(repr(str(entry.relative_to(self.path))) for entry in entries[:3])
        return errors.UserError(
            f"{self.path} is not empty ({names}{', ...' if len(entries) > 3 else ''}) and holds no checkpoint of this "
            "command. Nothing was changed: name a new or empty `output_dir`."
        )


@contextlib.contextmanager
def open_folder(output_dir: durable.StrPath) -> Iterator[OutputFolder]:
    """Locks and checks `output_dir`, and on the main thread handles SIGTERM and Ctrl-C until the block ends.

    Raises:
      UserError: The folder is in use, or holds files that no run wrote.
    """
    if "://" in os.fspath(output_dir):
        raise errors.UserError(f"{output_dir} is a URL: `output_dir` needs a folder on a mounted file system.")
    path = pathlib.Path(os.path.expanduser(output_dir)).absolute()  # A shell leaves the ~ in --flag=~/name alone.
    if path.exists() and not path.is_dir():
        raise errors.UserError(f"{path} is a file: `output_dir` needs a folder.")
    durable.make_folder(path)
    with _locked(path), contextlib.ExitStack() as handlers:
        folder = OutputFolder(path, stop_request := StopRequest())
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            handlers.callback(signal.signal, number, signal.signal(number, stop_request.handle))
        try:
            folder._claim()
            yield folder
        except durable.WriteError as error:
            raise durable.WriteError(f"{error} Mend that first. {_how_to_go_on(folder)}") from error
        except (KeyboardInterrupt, Exception) as error:
            # A signal can surface as any error: a library may wrap it, and Ctrl-C also reaches child processes.
            if stop_request.signal_number is None and not isinstance(error, KeyboardInterrupt):
                raise
            log.warning("Interrupted. %s", _how_to_go_on(folder))
            sys.exit(128 + (stop_request.signal_number or signal.SIGINT))


def _checksum(path: pathlib.Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _how_to_go_on(folder: OutputFolder) -> str:
    if versions := checkpoint_files.versions(folder.checkpoints):
        return f"Round {versions[-1]} is saved: run the same command again to resume from there."
    return "No round was trained yet: run the same command again to start."


@contextlib.contextmanager
def _locked(path: pathlib.Path) -> Iterator[None]:
    # The kernel holds the lock on the folder itself: it ends with the process, and needs no file.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise errors.UserError(
                f"{path} is in use by another run. Wait for that to end, or name another `output_dir`."
            ) from None
        yield
    finally:
        os.close(descriptor)
