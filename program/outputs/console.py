"""What the terminal shows while rounds run: a progress bar or, in a log file, a line now and then."""

import contextlib
import logging
import math
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from program_logic.models.metrics import names

log = logging.getLogger("fedlight")

_BAR = "Round {n_fmt}/{total_fmt} |{bar}| {desc}"


def headline(metrics: Mapping[str, Any]) -> str:
    """The main metrics, such as "loss 0.3251, accuracy 0.85"."""
    main = names.headline(metrics)
    shown = ("loss", *([main.metric] if main else []), "epsilon")
    return ", ".join(f"{name} {metrics[name]:.4g}" for name in shown if metrics.get(name) is not None)


def result(evaluation: Mapping[str, Any], rows: str = "the test clients") -> str:
    """An evaluation's headline in a sentence, after a warning if it does not beat the baseline."""
    main = names.headline(evaluation)
    if main is None:
        return f"On {rows}: {headline(evaluation)}."
    doubtful = main.verdict != "better" and not math.isnan(main.baseline)
    return f"The model is {main.verdict} than a constant answer. " * doubtful + f"On {rows}: {main}."


class Progress:
    """Shows the first round, the last, and one every few moments; the others cost a look at the clock.

    A round's duration tells the size of its cohort. So a private run shows rounds at fixed steps, and no time left.
    """

    def __init__(self, total_rounds: int, bar: tqdm.tqdm | None, private: bool):
        self._private = private
        self._total = total_rounds
        self._bar = bar
        self._interval = 5.0 if bar is None else 0.1
        if private:  # Its clock counts rounds.
            self._interval = total_rounds / (10 if bar is None else 100)
        self._first: tuple[int, float] | None = None
        self._next_time = 0.0
        self._test = ""

    def trained(self, round_number: int, metrics: Mapping[str, Any]) -> None:
        now = float(round_number) if self._private else time.monotonic()
        if now < self._next_time and round_number < self._total:
            return
        self._next_time = now + self._interval
        # Timed from the end of the first round, which also compiles.
        first_round, first_time = self._first = self._first or (round_number, now)
        pace = (now - first_time) / max(1, round_number - first_round)
        left = (
            f"{tqdm.tqdm.format_interval(pace * (self._total - round_number))} left"
            if pace and not self._private
            else ""
        )
        # The last round's own evaluation is still to come, and an earlier one would pass for it.
        parts = (headline(metrics), self._test, left) if round_number < self._total else (headline(metrics),)
        status = "; ".join(filter(None, parts))
        if self._bar is None:
            log.info("Round %d/%d%s", round_number, self._total, f": {status}" if status else "")
        else:
            self._bar.n = round_number
            self._bar.set_description_str(status)

    def filter(self, record: logging.LogRecord) -> bool:
        """As a logging filter, shows in the bar what is logged with `extra={"progress": True}`, such as a slow site."""
        if self._bar is None or not getattr(record, "progress", False):
            return True
        self._bar.set_description_str(record.getMessage())
        return False

    def evaluated(self, round_number: int, metrics: Mapping[str, Any]) -> None:
        self._test = f"test {headline(metrics).rpartition(', ')[2]}"


@contextlib.contextmanager
def showing_progress(done_rounds: int, total_rounds: int, private: bool = False) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Progress(total_rounds, None, private)
        return
    columns, lines = shutil.get_terminal_size()  # tqdm would draw nothing on a terminal that has no size set.
    with (
        logging_redirect_tqdm([log]),
        tqdm.tqdm(initial=done_rounds, total=total_rounds, bar_format=_BAR, ncols=columns - 1, nrows=lines) as bar,
    ):
        log.addFilter(progress := Progress(total_rounds, bar, private))
        try:
            yield progress
        finally:
            log.removeFilter(progress)
