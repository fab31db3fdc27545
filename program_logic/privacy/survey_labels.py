"""What a private run learns about the labels: the task, and its classes or its target's scale."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from program_logic import errors
from program_logic.computations.first_pass import summaries
from program_logic.privacy.curator import Curator
from program_logic.privacy.survey_tables import CLASSES, DROPPED_LABEL_BITS, KINDS, OCTAVES, SurveyTables
from program_logic.privacy.tables import Table

log = logging.getLogger("fedlight")


class Targets(NamedTuple):
    """Fields of `ModelSpec`."""

    task: str
    labels: Sequence[float] = ()
    target_mean: float = 0.0
    target_scale: float = 1.0


def find_targets(found: SurveyTables, declared: summaries.Declared, population: int, curator: Curator) -> Targets:
    """Takes from `curator` only for what `declared` leaves open, and for warnings."""
    auto = declared.task == "auto"
    counts = curator.significant(found.kinds.dense(len(KINDS)), 0.15) if auto else np.zeros(len(KINDS))
    votes = dict(zip(KINDS, counts, strict=True))
    if empty := curator.significant(population - np.sum(found.kinds.amounts, keepdims=True), 0.02)[0]:
        log.warning(
            "Warning: by a noisy count, %.0f training clients are empty or cannot be read. A private run does not "
            "name them; `python -m program.stats`, without privacy, does.",
            min(empty, population),
        )
    possible = ("multilabel",) if declared.labels else ("multilabel", "ranking", "regression")
    task = next((kind for kind in possible if votes[kind]), "auto") if auto else declared.task
    if task == "ranking":
        targets = Targets(task)
    elif task == "regression":
        targets = Targets(task, (), *_centre_and_spread(found.labels, curator))
    else:
        labels = _classes(found, declared.labels, task, population, curator)
        targets = Targets(task if task != "auto" else "binary" if len(labels) <= 2 else "multiclass", labels)
    if auto and not any(votes.values()):
        log.warning("Warning: the clients are too few to find the task privately. It is taken to be %s.", targets.task)
    elif auto:
        log.info("Task: %s, by a private vote of the clients. `task` sets another.", targets.task)
    return targets


def _classes(
    found: SurveyTables, declared: Sequence[float] | None, task: str, population: int, curator: Curator
) -> Sequence[float]:
    labels = declared or np.array(CLASSES, float)[curator.significant(found.classes.dense(len(CLASSES)), 0.5) > 0]
    known = np.array(labels, np.float32).view(np.uint32) >> DROPPED_LABEL_BITS
    others = np.sum(found.labels.amounts[~np.isin(found.labels.keys, known)], keepdims=True)
    share = float(curator.significant(others, 0.05 if declared else 0.15)[0]) / population
    if not declared:
        if task == "auto" and (share or len(labels) > summaries.MOST_GUESSED_CLASSES):
            raise errors.UserError(
                "The labels are many or rare, and could be classes or amounts. Say which, with `labels` or "
                "`task=regression`."
            )
        if share > 0.1 or len(labels) < (1 if task == "multilabel" else 2):
            raise errors.UserError(
                "Too few clients hold each label to find them privately. Declare them, as in `labels=-1,1`, or name "
                "a `task` that has none."
            )
        log.info("Labels found privately (`labels` declares others): %s", summaries.show_labels(labels))
    if share:
        log.warning("Warning: by a noisy count, %.0f%% of labels are not the model's, and are ignored.", 100 * share)
    return tuple(labels)


def _centre_and_spread(table: Table, curator: Curator) -> tuple[float, float]:
    """About the median of the labels, and the distance from it within which two thirds of them lie."""
    # A key is a float's leading bits. The first question is of its sign and exponent, each later one of four more
    # bits. They find nothing once the labels spread wider than the range, and then no closer centre is needed.
    centre, prefix, unknown = 0.0, 0, 32 - DROPPED_LABEL_BITS
    for bits, share in ((9, 0.3), (4, 0.15), (4, 0.1), (4, 0.1)):
        within = table.keys >> unknown == prefix
        unknown -= bits
        histogram = np.bincount((table.keys[within] >> unknown) % 2**bits, table.amounts[within], 2**bits)
        middles = _floats(((prefix * 2**bits + np.arange(2**bits)) << unknown) + (1 << unknown - 1))
        order = np.argsort(middles)[: np.isfinite(middles).sum()]
        median = curator.quantile(histogram[order], 0.5, share)
        if median is None:
            break
        centre, prefix = float(middles[order[median]]), prefix * 2**bits + int(order[median])
    distances = np.abs(_floats(table.keys) - centre)
    apart = distances > 1e-30
    octaves = np.ceil(np.log2(distances[apart])).clip(-OCTAVES // 2, OCTAVES // 2 - 1).astype(int) + OCTAVES // 2
    octave = curator.quantile(np.bincount(octaves, table.amounts[apart], OCTAVES), 2 / 3, share=0.45)
    if octave is None:
        log.warning("Warning: the clients are too few to find the spread of the labels privately. It is guessed.")
        return centre, abs(centre) / 2 if abs(centre) > 1e-30 else 1.0
    return centre, math.exp2(octave - OCTAVES // 2 - 0.5)


def _floats(keys: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (keys << DROPPED_LABEL_BITS).astype(np.uint32).view(np.float32).astype(np.float64)
