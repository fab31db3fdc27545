"""What training needs to know about a population, found by the first pass so that nobody has to type it."""

import logging
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from program_logic import errors
from program_logic.computations import clients
from program_logic.computations.first_pass import checks, counts, labels, statistics
from program_logic.computations.first_pass import columns as columns_lib
from program_logic.computations.first_pass.labels import show_labels as show_labels
from program_logic.data import packing
from program_logic.data import source as source_lib
from program_logic.models import alignment, tasks
from program_logic.models import model as model_lib

log = logging.getLogger("fedlight")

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
        columns: what `feature_scaling=robust` and `model=auto` need; else None, as when a private run cannot afford it.
        client_sizes: int64[clients], for drawing clients by size: see `statistics.client_sizes`. None in a private
            run, or if the clients are few.
        weight: the sum of the rows' weights; None if that is not known.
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
    weight: float | None = None


@attrs.frozen
class Declared:
    """What the user says of the model. "auto" and None leave it to the data.

    Attributes:
      task, labels, loss, architecture, hidden_units: As in `ModelSpec`.
      feature_scaling: "robust", "max_abs" or "none".
      outline: That of the model that a warm start begins with. The clients' columns must fit it.
    """

    task: str = "auto"
    labels: tuple[float, ...] | None = None
    loss: str = "auto"
    architecture: str = "linear"
    hidden_units: int = 64
    feature_scaling: str = "max_abs"
    outline: alignment.Outline | None = None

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
    ignore_mismatch: bool = False,
) -> PopulationSummary:
    """Makes the first pass, without privacy, in the current context.

    Args:
      source: The training clients.
      loader: Reads them. Give training the same one, to share its cache.
      declared: What is not left to the data.
      skip_bad_clients: Whether to log the files that cannot be used, and go on without them.
      ignore_mismatch: Whether to go on with files whose columns are plainly not the others'.

    Raises:
      DataError: With the bad or mismatched files.
      UserError: If there is nothing to learn, the task is ambiguous, or the data does not fit `declared`.
    """
    declared = declared or Declared()
    task, reason, peaks = declared.task, None, declared.feature_scaling == "max_abs"
    kinds = counts.ANY_TASK if task == "auto" else clients.fault_kinds(tasks.TASKS[task])
    found = await statistics.collect_statistics(source, loader, kinds, peaks)
    if task == "auto" and found.totals.rows:
        task, reason = _choose_task(found, declared, skip_bad_clients)
    needed = kinds if task == "auto" else clients.fault_kinds(tasks.TASKS[task])
    found.report_faults(needed, skip_bad_clients)
    if any(np.compress(np.greater(needed, kinds), found.fault_counts)):  # Only now is it known that these do not count.
        found = await statistics.collect_statistics(source, loader, needed, peaks)
        if reason and task != "ranking" and found.totals.rows:
            task, reason = _choose_task(found, declared, skip_bad_clients)
    if not found.totals.weight:
        raise errors.UserError(
            f"The training clients hold no rows{' with a weight above 0' if found.totals.rows else ''}."
        )
    if not found.width:
        raise errors.UserError("No training row has a feature. A line of svmlight reads `label index:value ...`.")

    check = checks.Checks(source, loader, needed, found)
    if reason and not declared.labels:
        await check.check_labels(task)
    summary = await _summarise(check, attrs.evolve(declared, task=task))
    if declared.outline and not ignore_mismatch:
        await check.against(declared.outline)
    if not ignore_mismatch:
        await check.against_each_other()
    if reason:
        labels.log_task(task, reason)
    if declared.feature_scaling == "robust" or declared.architecture == "auto":
        columns = await columns_lib.summarise_columns(source, loader, found, summary.spec.width, needed)
        summary = attrs.evolve(summary, columns=columns)
    if len(source.clients) > _FEW_CLIENTS:
        summary = attrs.evolve(summary, client_sizes=await statistics.client_sizes(source, loader, needed))
    return summary


async def check_test_clients(
    source: source_lib.SvmlightDataSource,
    loader: clients.ClientLoader,
    spec: model_lib.ModelSpec,
    skip_bad_clients: bool = False,
    ignore_mismatch: bool = False,
) -> None:
    """Checks the clients that a model of this `spec` is to be scored on. The arguments are those of `survey`.

    A few labels that the model cannot predict get a warning.

    Raises:
      DataError: For bad files, and for columns or labels that are plainly not the model's.
    """
    kinds = clients.fault_kinds(tasks.TASKS[spec.task])
    found = await statistics.collect_statistics(source, loader, kinds, peaks=False)
    found.report_faults(kinds, skip_bad_clients)
    if not found.totals.rows:
        raise errors.UserError("The test clients hold no rows.")
    check = checks.Checks(source, loader, kinds, found)
    if spec.outline and not ignore_mismatch:
        await check.against(spec.outline)
    unseen = found.labels.take(~np.isin(found.labels.keys, spec.labels))
    if not spec.labels or not len(unseen.keys):
        return
    misses, name = int(unseen.sums.sum()), loader.features.label_name
    said = f"the test clients use labels that training does not have ({show_labels(unseen.keys, name)}) {misses} times"
    # Test clients may hold a few classes of their own. Another spelling has about as many labels as the model.
    lists = [tuple(each) for pair in labels.two_spellings(found.label_sets, found.labels.keys) for each in pair]
    spelt_otherwise = len(spec.labels) / 2 <= len(found.labels.keys) <= len(spec.labels) or spec.labels in lists
    if spelt_otherwise and misses >= max(10, 0.02 * found.totals.rows) and not ignore_mismatch:
        (path,) = await check.files(checks.HAS_LABEL, unseen.keys[0]) or ["a file"]
        raise errors.DataError(
            f"{path}: {said}, which looks like another spelling of {show_labels(spec.labels, name)}.\n"
            + alignment.ADVICE
        )
    log.warning("Warning: %s. Each counts as a miss.", said)


def _choose_task(found: statistics.Statistics, declared: Declared, skip_bad_clients: bool) -> tuple[str, str]:
    totals, row_kinds = found.totals, found.row_kinds
    # One large client with a qid does not outvote many without. Nor do many small ones outvote a large one.
    with_qid = min(row_kinds.with_qid, totals.rows * totals.clients_with_qid / totals.clients_with_rows)
    # If no file has one label a row, their faults say more than their labels do.
    misread = found.fault_counts[packing.NOT_ONE_LABEL] == totals.clients
    count = 2 if misread else len(declared.labels or found.labels.keys)
    try:
        return labels.choose_task(row_kinds._replace(with_qid=with_qid), count, bool(declared.labels))
    except errors.UserError as error:
        found.report_faults(counts.ANY_TASK, skip_bad_clients)  # They may be why there is nothing to go by.
        example = found.faults[packing.NO_QID][:1] if with_qid else []
        raise errors.UserError("\n".join([*example, str(error)])) from None


async def _summarise(check: checks.Checks, declared: Declared) -> PopulationSummary:
    found, features = check.found, check.loader.features
    totals, columns = found.totals, found.columns
    divisors = _divisors(columns.peaks) if declared.feature_scaling == "max_abs" else np.ones(len(columns.keys))
    spec = declared.model_spec(
        task=declared.task,
        width=features.width or found.width,
        labels=() if declared.task in ("regression", "ranking") else _labels(found, declared.labels),
        outline=alignment.outline(columns.keys, columns.counts, totals.rows, features),
        scaled=bool((divisors != 1).any()),
        **(await _target(check) if declared.task == "regression" else {}),
    )
    try:
        spec.check_size()
    except errors.UserError:
        widest = [] if features.width else await check.files(checks.HAS_COLUMN, found.width - 1)
        spec.check_size("".join(f"{path} has the highest index. " for path in widest))
    scale, used = np.ones(spec.width, np.float32), np.zeros(spec.width, bool)
    scale[columns.keys], used[columns.keys] = 1 / divisors, True
    row_square = float(np.sum(columns.squares / np.square(divisors)) / totals.rows)
    scales = scale if spec.scaled else None
    return PopulationSummary(spec, scales, used, row_square, totals.rows, totals.clients, weight=totals.weight)


async def _target(check: checks.Checks) -> dict[str, float]:
    """The labels' weighted mean and deviation."""
    totals = check.found.totals
    mean = offset = totals.label_sum / totals.weight
    if totals.label_square_sum / totals.weight - mean**2 < 1e-6 * mean**2:  # Rounding has eaten into the difference.
        totals = (await statistics.collect_statistics(check.source, check.loader, check.kinds, False, mean)).totals
        offset = totals.label_sum / totals.weight
        mean += offset
    deviation = max(totals.label_square_sum / totals.weight - offset**2, 0) ** 0.5
    return {"target_mean": mean, "target_scale": deviation if deviation > 1e-15 * abs(mean) else 1.0}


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
