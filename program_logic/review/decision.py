"""What moves a model's predictions toward rare classes: class weights, and the decision threshold."""

import logging

import attrs
import numpy as np

from program_logic import errors
from program_logic.computations import clients
from program_logic.computations.first_pass import statistics
from program_logic.data.source import SvmlightDataSource
from program_logic.job import Job
from program_logic.models import tasks
from program_logic.models.model import ModelSpec

log = logging.getLogger("fedlight")


async def with_decision(
    spec: ModelSpec, job: Job, train: SvmlightDataSource, loader: clients.ClientLoader
) -> ModelSpec:
    """`spec` with the job's class weights, and its threshold if that is a number.

    Raises:
      UserError: If the task has no use for one of them.
    """
    asked = job.model
    if asked.decision_threshold and spec.task not in ("binary", "multilabel"):
        raise errors.UserError(f"`decision_threshold` is for a binary or multilabel task, and this one is {spec.task}.")
    spec = attrs.evolve(spec, decision_threshold=asked.threshold_value)
    if asked.class_weight == "none":
        return spec
    if not spec.labels:
        raise errors.UserError(f"`class_weight` weighs classes, and a {spec.task} task has none.")
    found = await statistics.collect_statistics(train, loader, clients.fault_kinds(tasks.TASKS[spec.task]), peaks=False)
    rows = dict(zip(found.labels.keys.tolist(), found.labels.sums.tolist(), strict=True))
    shares = np.array([rows.get(label, 0) for label in spec.labels]) / found.totals.rows
    # A label that no row has, or that every row has, is left as it is.
    neutral = shares.max() if spec.task == "multiclass" and shares.max() < 1 else 0.5
    return attrs.evolve(spec, class_shares=np.where((shares > 0) & (shares < 1), shares, neutral).tolist())


def best_f1_threshold(by_threshold: np.ndarray) -> float | None:
    """The threshold of the highest F1 in an evaluation's `by_threshold`, or None if no row was positive."""
    if not len(by_threshold):
        log.warning("Warning: no validation row is positive, so `decision_threshold=f1` keeps the usual threshold.")
        return None
    thresholds, precision, recall = by_threshold.T
    return float(np.clip(thresholds[np.argmax(precision * recall / (precision + recall))], 1e-12, 1 - 1e-12))
