"""Kills `program.main` at random moments, and checks that the same command then gives the unbroken run's files.

    python -m tools.soak --kills=100 [flags for program.main]

Each process is forked from this one after TFF is imported, which saves most of the time. It reports the phases that
it enters, and gets SIGKILL a random time into one of them, so that short phases are hit as often as long ones.
"""

import argparse
import collections
import contextlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import pkgutil
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from tools import run_contents

# The function whose calls are the phase. A kill is counted under the last of these that it finds running.
PHASES = {
    "elsewhere": "program.main:main",
    "first pass": "program_logic.computations.first_pass.statistics:collect_statistics",
    "round": "program_logic.training_rounds:RoundRunner.run",
    "retry": "program_logic.training_rounds:RoundRunner._retry",
    "evaluation": "program_logic.training:_Evaluator.evaluate",
    "metrics write": "program.outputs.releases:MetricsManager.flush",
    "checkpoint": "program.outputs.checkpoints:CheckpointManager.save_blocking",
    "model release": "program.outputs.releases:ModelManager.release",
    "summary": "program.outputs.releases:SummaryManager.release",
}
_KILLS_PER_RUN = 4
_LONGEST_SILENCE_SECONDS = 300

Durations = dict[str, list[float]]


class Aim(NamedTuple):
    phase: str
    occurrence: int  # From 1.
    delay: float


def write_job(folder: pathlib.Path) -> list[str]:
    """Writes small clients, and a rule that discards about a third of the attempts. Returns the flags."""
    generator = np.random.default_rng(0)
    for part, clients in (("train", 20), ("test", 4)):
        (folder / part).mkdir()
        for client in range(clients):
            rows = generator.normal(size=(generator.integers(5, 40), 6))
            lines = (f"{int(x[0] > x[1])} " + " ".join(f"{i}:{v:.3f}" for i, v in enumerate(x, 1)) for x in rows)
            (folder / part / f"{client}.svm").write_text("\n".join(lines) + "\n")
    (folder / "rule.py").write_text(
        "def odd(output):\n    return output.metrics['client_work']['train']['rows'] % 3 == 0\n"
    )
    flags = {
        "train_data": folder / "train",
        "test_data": folder / "test",
        "output_dir": folder / "output",
        "model": "linear",
        "validation_fraction": 0.2,
        "total_rounds": 45,
        "clients_per_round": 4,
        "checkpoint_every_k_rounds": 6,
        "evaluate_every_n_rounds": 4,
        "release_every_n_rounds": 25,
        "should_discard_round": f"{folder / 'rule.py'}:odd",
        "max_round_retries": 20,
    }
    return [f"--{name}={value}" for name, value in flags.items()]


def run(flags: list[str], log: pathlib.Path, durations: Durations, aim: Aim | None = None) -> str | None:
    """Runs the command, adding to `durations`. Returns the phase in which it was killed, or None if it finished."""
    events, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_child, args=(flags, log, sender.send))
    process.start()
    sender.close()
    entered: dict[str, float] = {}
    seen: collections.Counter[str] = collections.Counter()
    with events, contextlib.suppress(EOFError):
        while events.poll(_LONGEST_SILENCE_SECONDS):
            phase, entering, when = events.recv()
            if not entering:
                durations[phase].append(when - entered.pop(phase))
                continue
            entered[phase] = when
            seen[phase] += 1
            if aim and (aim.phase, aim.occurrence) == (phase, seen[phase]):
                multiprocessing.connection.wait([process.sentinel], max(0, when + aim.delay - time.monotonic()))
                process.kill()
        process.kill()
        sys.exit(f"program.main hangs:\n{log.read_text()[-2000:]}")
    process.join()
    if process.exitcode == -signal.SIGKILL and aim:
        return max(entered, key=list(PHASES).index, default="elsewhere")
    if process.exitcode:
        sys.exit(f"program.main ended with status {process.exitcode}:\n{log.read_text()[-2000:]}")
    return None


def _child(flags: list[str], log: pathlib.Path, send: Callable[[object], None]) -> None:
    with log.open("w") as stream:
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)
    for phase, name in PHASES.items():
        owner, _, attribute = name.replace(":", ".").rpartition(".")
        setattr(pkgutil.resolve_name(owner), attribute, _reporting(pkgutil.resolve_name(name), phase, send))
    sys.argv = ["program.main", *flags]
    pkgutil.resolve_name("program.main:main")()


def _reporting(function: Callable[..., Any], phase: str, send: Callable[[object], None]) -> Callable[..., Any]:
    @contextlib.contextmanager
    def in_phase() -> Iterator[None]:
        send((phase, True, time.monotonic()))
        try:
            yield
        finally:
            send((phase, False, time.monotonic()))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with in_phase():
            return await function(*args, **kwargs)

    return coroutine if inspect.iscoroutinefunction(function) else in_phase()(function)


def soak(folder: pathlib.Path, kills: int, seed: int, more_flags: list[str]) -> int:
    """Prints what happens, and returns the number of runs that differ from the unbroken one."""
    flags, output, log = [*write_job(folder), *more_flags], folder / "output", folder / "log"
    durations: Durations = {phase: [] for phase in PHASES}
    run(flags, log, durations)
    counts = {phase: len(seen) for phase, seen in durations.items() if seen}
    expected = run_contents.read(output)
    generator = random.Random(seed)
    aimed = collections.Counter(dict.fromkeys(counts, 0))
    landed: collections.Counter[str] = collections.Counter()
    runs = different = 0
    while landed.total() < kills:
        shutil.rmtree(output)
        # The phases least aimed at, in the order in which a run meets them.
        phases = sorted(aimed, key=lambda phase: (aimed[phase], generator.random()))
        phases = sorted(phases[: min(_KILLS_PER_RUN, kills - landed.total())], key=list(PHASES).index)
        hits = []
        for phase in phases:
            occurrence = generator.randint(1, max(1, counts[phase] * 2 // 3))  # A resumed run has fewer.
            hit = run(
                flags, log, durations, Aim(phase, occurrence, generator.random() * generator.choice(durations[phase]))
            )
            if hit is None:
                break
            aimed[phase] += 1
            hits.append(hit)
        else:
            run(flags, log, durations)
        landed.update(hits)
        names = run_contents.differing(expected, run_contents.read(output))
        runs, different = runs + 1, different + bool(names)
        print(f"Killed in {hits}: {f'DIFFERENT: {names}' if names else 'the same'}", flush=True)
    print(", ".join(f"{phase} {landed[phase]}" for phase in PHASES))
    print(f"{landed.total()} kills in {runs} runs; {different} runs differ from the unbroken one.")
    return different


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--soak_seed", type=int, default=0, help="Fixes where the kills are aimed.")
    options, more_flags = parser.parse_known_args()
    warnings.simplefilter("ignore")
    for name in (*PHASES.values(), "program_logic.processes", "program.outputs.report", "program_logic.models.serving"):
        pkgutil.resolve_name(name)  # Imports it.
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(bool(soak(pathlib.Path(folder), options.kills, options.soak_seed, more_flags)))


if __name__ == "__main__":
    main()
