"""What training needs to know about a population, found by the first pass so that nobody has to type it."""

import logging
from collections.abc import Sequence

import attrs
import numpy as np

from program_logic import errors
from program_logic.computations import clients
from program_logic.computations.first_pass import statistics
from program_logic.data import limits, packing
from program_logic.data import source as source_lib
from program_logic.models import model as model_lib
from program_logic.models import tasks

log = logging.getLogger("fedlight")

MOST_GUESSED_CLASSES = 20  # More whole-number labels than this could as well be counts, ages or years.


@attrs.frozen(eq=False)
class PopulationSummary:
    """A population as a model sees it.

    Attributes:
        spec: the model's shape.
        scale: float32[width], what multiplies each column's values; None for 1.
        used: bool[width], the columns that some client holds; None if that is not known.
        row_square: the mean squared norm of a scaled row.
        rows: how many rows there are in all.
        clients: how many clients hold them.
        warm: whether training begins from a trained model.
    """

    spec: model_lib.ModelSpec
    scale: np.ndarray | None
    used: np.ndarray | None
    row_square: float
    rows: float
    clients: float
    warm: bool = False


@attrs.frozen
class Declared:
    """What the user says of the model. "auto" and None leave it to the data."""

    task: str = "auto"
    labels: tuple[float, ...] | None = None
    loss: str = "auto"
    architecture: str = "linear"
    hidden_units: int = 64
    feature_scaling: str = "max_abs"


async def survey(
    source: source_lib.SvmlightDataSource,
    loader: clients.ClientLoader,
    declared: Declared | None = None,
    skip_bad_clients: bool = False,
) -> PopulationSummary:
    """Makes the first pass in the current context. Raises `DataError` with the bad files, unless they are skipped."""
    declared = declared or Declared()
    if declared.task != "auto":
        task, found = declared.task, await _statistics_for(declared.task, source, loader, skip_bad_clients)
    else:
        found = await statistics.collect_statistics(source, loader)
        try:
            task, reason = _guess_task(found, declared.labels)
        except errors.UserError:
            report_faults(found, statistics.ANY_TASK, skip_bad_clients)  # They may be why there is nothing to go by.
            raise
        kinds = clients.fault_kinds(tasks.TASKS[task])
        report_faults(found, kinds, skip_bad_clients)
        if any(np.compress(kinds[1:], found.fault_counts[1:])):  # Only now is it known that these do not count.
            found = await statistics.collect_statistics(source, loader, kinds)
        log.info("Task: %s, since %s. `task` sets another.", task, reason)
    return _profile(found, attrs.evolve(declared, task=task), loader.features.width)


async def check_test_clients(
    source: source_lib.SvmlightDataSource,
    loader: clients.ClientLoader,
    spec: model_lib.ModelSpec,
    skip_bad_clients: bool = False,
) -> None:
    """Finds bad test files before round 1, and warns of labels that the model cannot predict."""
    found = await _statistics_for(spec.task, source, loader, skip_bad_clients)
    if not found.totals.rows:
        raise errors.UserError("The test clients hold no rows.")
    unseen = ~np.isin(found.labels.keys, spec.labels)
    if spec.labels and unseen.any():
        log.warning(
            "Warning: the test clients use labels that training does not have (%s) %d times. Each counts as a miss.",
            show_labels(found.labels.keys[unseen]),
            found.labels.counts[unseen].sum(),
        )


def show_labels(labels: Sequence[float] | np.ndarray) -> str:
    return ", ".join(f"{label:.15g}" for label in labels[:10]) + (", ..." if len(labels) > 10 else "")


async def _statistics_for(
    task: str, source: source_lib.SvmlightDataSource, loader: clients.ClientLoader, skip: bool
) -> statistics.Statistics:
    kinds = clients.fault_kinds(tasks.TASKS[task])
    found = await statistics.collect_statistics(source, loader, kinds)
    report_faults(found, kinds, skip)
    return found


def report_faults(found: statistics.Statistics, kinds: Sequence[bool], skip: bool) -> None:
    lines = []
    for counts, count, named in zip(kinds, found.fault_counts, found.faults, strict=True):
        if counts:
            lines += [*named, *([f"... and {count - len(named):,} more files"] if count > len(named) else [])]
    if lines and not skip:
        raise errors.DataError("\n".join([*lines, "Mend the data, or go on without it with `on_bad_client=skip`."]))
    if lines:
        log.warning("\n  ".join(["Warning: these clients are skipped:", *lines]))


def _guess_task(found: statistics.Statistics, declared_labels: Sequence[float] | None) -> tuple[str, str]:
    """The task, and the reason for it."""
    totals = found.totals
    count = len(found.labels.keys if declared_labels is None else declared_labels)
    if not totals.rows:
        raise errors.UserError("The training clients hold no rows.")
    if totals.rows_with_several_labels:
        return "multilabel", f"{totals.rows_with_several_labels:,.0f} of {totals.rows:,.0f} rows have several labels"
    if totals.rows_with_qid and declared_labels is None:
        return "ranking", "the rows have a qid"
    if count <= 2 or found.fault_counts[packing.NOT_ONE_LABEL] == totals.clients:  # Then the faults say more.
        return "binary", "there are 2 labels"
    if totals.fractional_labels and declared_labels is None:
        return "regression", "the labels are not whole numbers"
    if count <= MOST_GUESSED_CLASSES or declared_labels is not None:
        return "multiclass", f"there are {count} labels"
    shown = f"more than {limits.MAX_CLASSES:,}" if count > limits.MAX_CLASSES else f"{count:,}"
    raise errors.UserError(
        f"The labels are {shown} different whole numbers, which could be classes or amounts. "
        "Say which, with `task=multiclass` or `task=regression`."
    )


def _profile(found: statistics.Statistics, declared: Declared, declared_width: int | None) -> PopulationSummary:
    totals, columns = found.totals, found.columns
    if not totals.rows:
        raise errors.UserError("The training clients hold no rows.")
    if not found.width:
        raise errors.UserError("No training row has a feature. A line of svmlight reads `label index:value ...`.")
    mean = totals.label_sum / totals.rows
    deviation = max(totals.label_square_sum / totals.rows - mean**2, 0) ** 0.5
    divisors = _divisors(columns.peaks) if declared.feature_scaling == "max_abs" else np.ones(len(columns.keys))
    spec = model_lib.ModelSpec(
        task=declared.task,
        width=declared_width or found.width,
        labels=() if declared.task in ("regression", "ranking") else _labels(found, declared.labels),
        loss=declared.loss,
        architecture=declared.architecture,
        hidden_units=declared.hidden_units,
        scaled=bool((divisors != 1).any()),
        **({"target_mean": mean, "target_scale": deviation or 1.0} if declared.task == "regression" else {}),
    )
    spec.check_size("" if declared_width else f"{found.widest_path} has the highest index. ")
    scale, used = np.ones(spec.width, np.float32), np.zeros(spec.width, bool)
    scale[columns.keys], used[columns.keys] = 1 / divisors, True
    row_square = float(np.sum(columns.squares / np.square(divisors)) / totals.rows)
    return PopulationSummary(spec, scale if spec.scaled else None, used, row_square, totals.rows, totals.clients)


def _divisors(peaks: np.ndarray) -> np.ndarray:
    """Large features are brought down to 1. Small ones keep their proportions, as in tf-idf those carry meaning."""
    highest = float(peaks.max())
    return np.maximum(peaks.astype(np.float64), max(highest, 1e-30) if highest < 0.25 else 1)


def _labels(found: statistics.Statistics, declared: Sequence[float] | None) -> Sequence[float]:
    held = found.labels.keys
    if declared is None:
        if len(held) == 1 and not found.totals.rows_with_several_labels:
            raise errors.UserError(
                f"Every training row has the label {show_labels(held)}, so there is nothing to tell apart."
            )
        return held
    if len(unknown := np.setdiff1d(held, declared)):
        raise errors.UserError(
            f"The training clients use labels ({show_labels(unknown)}) that are not among the model's "
            f"({show_labels(declared)}), which `labels` or `warm_start` gave."
        )
    return declared
