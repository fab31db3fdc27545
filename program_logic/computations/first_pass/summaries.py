"""What training needs to know about a population, found by the first pass so that nobody has to type it."""

import logging
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from program_logic import errors
from program_logic.computations import clients
from program_logic.computations.first_pass import columns as columns_lib
from program_logic.computations.first_pass import counts, statistics
from program_logic.data import limits, packing
from program_logic.data import source as source_lib
from program_logic.data.features import features as features_lib
from program_logic.models import alignment, tasks
from program_logic.models import model as model_lib

log = logging.getLogger("fedlight")

MOST_GUESSED_CLASSES = 20  # More whole-number labels than this could as well be counts, ages or years.
_FEW_CLIENTS = 50  # So few take part in every round by default.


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
        columns: what `feature_scaling=robust` needs; None with another scaling, or if a private run cannot afford it.
        client_sizes: int64[clients], for drawing clients by size: see `statistics.client_sizes`. None in a private
            run, or if the clients are few.
    """

    spec: model_lib.ModelSpec
    scale: np.ndarray | None
    used: np.ndarray | None
    row_square: float
    rows: float
    clients: float
    warm: bool = False
    columns: columns_lib.ColumnSummary | None = None
    client_sizes: np.ndarray | None = None


@attrs.frozen
class Declared:
    """What the user says of the model. "auto" and None leave it to the data."""

    task: str = "auto"
    labels: tuple[float, ...] | None = None
    loss: str = "auto"
    architecture: str = "linear"
    hidden_units: int = 64
    feature_scaling: str = "max_abs"
    outline: alignment.Outline | None = None  # Of the model that a warm start begins with.

    def model_spec(self, **found: Any) -> model_lib.ModelSpec:
        """The model's shape, given the fields of `ModelSpec` that a first pass finds."""
        return model_lib.ModelSpec(
            loss=self.loss, architecture=self.architecture, hidden_units=self.hidden_units, **found
        )


async def survey(
    source: source_lib.SvmlightDataSource,
    loader: clients.ClientLoader,
    declared: Declared | None = None,
    skip_bad_clients: bool = False,
) -> PopulationSummary:
    """Makes the first pass, without privacy, in the current context.

    Args:
      source: The training clients.
      loader: Reads them. Give training the same one, to share its cache.
      declared: What is not left to the data.
      skip_bad_clients: Whether to log the files that cannot be used, and go on without them.

    Raises:
      DataError: With the bad files, unless they are skipped.
      UserError: If there is nothing to learn, the task is ambiguous, or the data does not fit `declared`.
    """
    declared = declared or Declared()
    task, peaks = declared.task, declared.feature_scaling == "max_abs"
    kinds = counts.ANY_TASK if task == "auto" else clients.fault_kinds(tasks.TASKS[task])
    found = await statistics.collect_statistics(source, loader, kinds, peaks)
    try:
        if task == "auto" and found.totals.rows:
            # If no file has one label a row, their faults say more than their labels do.
            misread = found.fault_counts[packing.NOT_ONE_LABEL] == found.totals.clients
            task = choose_task(found.row_kinds, 2 if misread else len(declared.labels or found.labels.keys), declared)
    except errors.UserError:
        found.report_faults(kinds, skip_bad_clients)  # They may be why there is nothing to go by.
        raise
    needed = kinds if task == "auto" else clients.fault_kinds(tasks.TASKS[task])
    found.report_faults(needed, skip_bad_clients)
    if any(np.compress(np.greater(needed, kinds), found.fault_counts)):  # Only now is it known that these do not count.
        found = await statistics.collect_statistics(source, loader, needed, peaks)
    summary = _summarise(found, attrs.evolve(declared, task=task), loader.features)
    if declared.feature_scaling == "robust":
        columns = await columns_lib.summarise_columns(source, loader, found, summary.spec.width, needed)
        summary = attrs.evolve(summary, columns=columns)
    if len(source.clients) > _FEW_CLIENTS:
        summary = attrs.evolve(summary, client_sizes=await statistics.client_sizes(source, loader, needed))
    return summary


def choose_task(row_kinds: counts.RowKinds, label_count: float, declared: Declared) -> str:
    """The one rule for `task=auto`, on exact or on noisy counts. Logs its reason.

    Raises:
      UserError: If the labels could be either classes or amounts.
    """
    if row_kinds.several_labels:
        task, reason = "multilabel", "some rows have several labels"
    elif row_kinds.with_qid and not declared.labels:
        task, reason = "ranking", "the rows have a qid"
    elif label_count <= 2:
        task, reason = "binary", "there are 2 labels"
    elif row_kinds.fractional and not declared.labels:
        task, reason = "regression", "the labels are not whole numbers"
    elif label_count <= MOST_GUESSED_CLASSES or declared.labels:
        task, reason = "multiclass", f"there are {label_count} labels"
    else:
        raise errors.UserError(
            f"The labels are {'many' if label_count > limits.MAX_CLASSES else f'{label_count:,}'} different whole "
            "numbers, which could be classes or amounts. Say which, with `task=multiclass` or `task=regression`."
        )
    log.info("Task: %s, since %s. `task` sets another.", task, reason)
    return task


async def check_test_clients(
    source: source_lib.SvmlightDataSource,
    loader: clients.ClientLoader,
    spec: model_lib.ModelSpec,
    skip_bad_clients: bool = False,
) -> None:
    """Raises for bad test files before round 1, as `survey` does, and warns of labels that `spec` cannot predict."""
    kinds = clients.fault_kinds(tasks.TASKS[spec.task])
    found = await statistics.collect_statistics(source, loader, kinds, peaks=False)
    found.report_faults(kinds, skip_bad_clients)
    if not found.totals.rows:
        raise errors.UserError("The test clients hold no rows.")
    unseen = found.labels.take(~np.isin(found.labels.keys, spec.labels))
    if spec.labels and len(unseen.keys):
        log.warning(
            "Warning: the test clients use labels that training does not have (%s) %d times. Each counts as a miss.",
            show_labels(unseen.keys),
            unseen.sums.sum(),
        )


def show_labels(labels: Sequence[float] | np.ndarray) -> str:
    return ", ".join(f"{label:.15g}" for label in labels[:10]) + (", ..." if len(labels) > 10 else "")


def _summarise(found: statistics.Statistics, declared: Declared, features: features_lib.Features) -> PopulationSummary:
    totals, columns, declared_width = found.totals, found.columns, features.width
    if not totals.rows:
        raise errors.UserError("The training clients hold no rows.")
    if not found.width:
        raise errors.UserError("No training row has a feature. A line of svmlight reads `label index:value ...`.")
    mean = totals.label_sum / totals.rows
    deviation = max(totals.label_square_sum / totals.rows - mean**2, 0) ** 0.5
    divisors = _divisors(columns.peaks) if declared.feature_scaling == "max_abs" else np.ones(len(columns.keys))
    spec = declared.model_spec(
        task=declared.task,
        width=declared_width or found.width,
        labels=() if declared.task in ("regression", "ranking") else _labels(found, declared.labels),
        outline=alignment.outline(columns.keys, columns.counts, totals.rows, features),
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
        if len(held) == 1 and not found.row_kinds.several_labels:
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
