"""The first pass of a private run: all that it finds comes from noisy queries about bounded sums."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from program_logic import errors
from program_logic.computations import clients
from program_logic.computations.first_pass import counts, histograms, summaries
from program_logic.computations.first_pass import labels as labels_lib
from program_logic.computations.first_pass.histograms import Histogram, Histograms
from program_logic.data import source as source_lib
from program_logic.privacy import bounds
from program_logic.privacy.bounds import CLASSES, DROPPED_LABEL_BITS, OCTAVE_OF_ONE, OCTAVES
from program_logic.privacy.gaussian import GaussianQueries

log = logging.getLogger("fedlight")

_ROWS_A_CLIENT = 32  # A guess is enough: the count of rows only sets the default L2 penalty.
_ROW_SQUARE = 16.0  # For when the clients are too few to find it.
_MOST_OCTAVES = 64  # No column is divided by more than 2 to this power.
_SLACK_OCTAVES = 2  # Values up to 4 do no harm.


def declared_width(loader: clients.ClientLoader) -> int:
    if loader.features.width is None:
        raise errors.UserError(
            "A private run needs `num_features` (the highest index) or `hash_buckets`, "
            "since the highest index found could give away the client that holds it."
        )
    return loader.features.width


async def summarise(
    source: source_lib.SvmlightDataSource,
    loader: clients.ClientLoader,
    declared: summaries.Declared,
    queries: GaussianQueries,
) -> summaries.PopulationSummary:
    """What `summaries.survey` finds. With too few clients it falls back on defaults, or raises `UserError`."""
    width, population = declared_width(loader), len(source.clients)
    scale, guessed = np.ones(1), None
    found = await histograms.sum_histograms(source, loader, bounds.count_bounded, scale)
    targets = _targets(found, declared, population, queries)
    if declared.feature_scaling != "none":
        scale, guessed = _scales(found, width, queries)
    if (scale != 1).any():
        found = await histograms.sum_histograms(source, loader, bounds.count_bounded, scale)
    # Rare columns with large values would swamp the rest. If there are any, all columns of unknown size shrink.
    if guessed is not None and (excess := _peak(found, 0.9, 0.4, queries) - OCTAVE_OF_ONE - _SLACK_OCTAVES) > 0:
        scale[guessed] /= 2.0**excess
        found = await histograms.sum_histograms(source, loader, bounds.count_bounded, scale)
    scaled = bool((scale != 1).any())
    norm = queries.quantile(found["norms"].dense(OCTAVES), 0.5, share=1)
    if norm is None:
        log.warning(
            "Warning: the clients are too few to find the size of their features privately. Training assumes values "
            "of about 1, and the model will be noisy."
        )
    spec = declared.model_spec(width=width, scaled=scaled, **targets)
    row_square = _ROW_SQUARE if norm is None else max(math.exp2(norm - OCTAVE_OF_ONE - 0.5) - 1, 0)
    scales = scale.astype(np.float32) if scaled else None
    return summaries.PopulationSummary(spec, scales, None, row_square, _ROWS_A_CLIENT * population, population)


def _scales(found: Histograms, width: int, queries: GaussianQueries) -> tuple[np.ndarray, np.ndarray | None]:
    """A power of 2 for each column, and, if some values are large, the columns too rare to have their own."""
    peak = min(_peak(found, 0.99, 0.25, queries), OCTAVE_OF_ONE + _MOST_OCTAVES)
    if peak <= OCTAVE_OF_ONE:  # As without privacy, small values keep their proportions, and only tiny ones grow.
        return np.full(width, 2.0 ** (OCTAVE_OF_ONE - peak) if peak <= OCTAVE_OF_ONE - 2 else 1.0), None
    typical = max(queries.quantile(found["typical"].dense(OCTAVES), 0.5, share=0.15) or peak, OCTAVE_OF_ONE)
    columns, held = np.divmod(found["columns"].keys, OCTAVES)
    held, amounts, levels = held.clip(OCTAVE_OF_ONE, peak), found["columns"].sums, range(OCTAVE_OF_ONE, peak + 1)
    rows = (np.bincount(columns[held == level], amounts[held == level], width) for level in levels)
    octaves = np.zeros(width, int)
    for level, row in zip(levels, queries.thresholded_parts(rows, width * len(levels), share=0.7), strict=True):
        octaves[row > 0] = level
    return np.exp2(OCTAVE_OF_ONE - np.where(octaves, octaves, typical)), octaves == 0


def _peak(found: Histograms, level: float, share: float, queries: GaussianQueries) -> int:
    """The octave of the clients' largest values, at that quantile of the clients."""
    return queries.quantile(found["peaks"].dense(OCTAVES), level, share) or OCTAVE_OF_ONE


def _targets(
    found: Histograms, declared: summaries.Declared, population: int, queries: GaussianQueries
) -> dict[str, Any]:
    """The fields of `ModelSpec` that describe the labels. It spends only on what is not declared, and on warnings."""
    task, auto = declared.task, declared.task == "auto"
    votes = counts.RowKinds(*queries.thresholded(found["row_kinds"].dense(4), 0.15) if auto else np.zeros(4))
    if empty := queries.thresholded(population - np.sum(found["row_kinds"].sums, keepdims=True), 0.02)[0]:
        log.warning(
            "Warning: by a noisy count, %.0f training clients are empty or cannot be read. A private run does not "
            "name them; `python -m program.stats`, without privacy, does.",
            min(empty, population),
        )
    if auto and not any(votes):
        log.warning("Warning: the clients are too few to find the task privately. The labels are taken to be classes.")
    amounts = (votes.with_qid or votes.fractional) and not (votes.several_labels or declared.labels)
    labels: tuple[float, ...] = ()
    others = 1.0
    if task not in ("regression", "ranking") and not amounts:
        labels, others = _classes(found, declared.labels, population, queries)
    if auto:
        count = math.inf if others and not declared.labels else len(labels)
        task, reason = labels_lib.choose_task(votes._replace(rows=sum(votes)), count, bool(declared.labels))
        labels_lib.log_task(task, reason)
    if task in ("regression", "ranking"):
        return {"task": task, **(_centre_and_spread(found["labels"], queries) if task == "regression" else {})}
    if not declared.labels:
        if others > 0.1 or len(labels) < (1 if task == "multilabel" else 2):
            raise errors.UserError(
                "Too few clients hold each label to find them privately. Declare them, as in `labels=-1,1`, or name "
                "a `task` that has none."
            )
        log.info("Labels found privately (`labels` declares others): %s", summaries.show_labels(labels))
    if others:
        log.warning("Warning: by a noisy count, %.0f%% of labels are not the model's, and are ignored.", 100 * others)
    return {"task": task, "labels": labels}


def _classes(
    found: Histograms, declared: Sequence[float] | None, population: int, queries: GaussianQueries
) -> tuple[tuple[float, ...], float]:
    """The labels, and the noisy share of other labels."""
    labels = declared or np.array(CLASSES, float)[queries.thresholded(found["classes"].dense(len(CLASSES)), 0.5) > 0]
    known = np.isin(found["labels"].keys, np.array(labels, np.float32).view(np.uint32) >> DROPPED_LABEL_BITS)
    others = queries.thresholded(np.sum(found["labels"].sums[~known], keepdims=True), 0.05 if declared else 0.15)
    return tuple(labels), float(others[0]) / population


def _centre_and_spread(labels: Histogram, queries: GaussianQueries) -> dict[str, float]:
    """About the median of the labels, and the distance from it within which two thirds of them lie."""
    # A key is a float's leading bits. The first question is of its sign and exponent, each later one of four more
    # bits. They find nothing once the labels spread wider than the range, and then no closer centre is needed.
    centre, prefix, unknown = 0.0, 0, 32 - DROPPED_LABEL_BITS
    for bits, share in ((9, 0.3), (4, 0.15), (4, 0.1), (4, 0.1)):
        within = labels.keys >> unknown == prefix
        unknown -= bits
        histogram = np.bincount((labels.keys[within] >> unknown) % 2**bits, labels.sums[within], 2**bits)
        middles = _floats(((prefix * 2**bits + np.arange(2**bits)) << unknown) + (1 << unknown - 1))
        order = np.argsort(middles)[: np.isfinite(middles).sum()]
        median = queries.quantile(histogram[order], 0.5, share)
        if median is None:
            break
        centre, prefix = float(middles[order[median]]), prefix * 2**bits + int(order[median])
    distances = np.abs(_floats(labels.keys) - centre)
    apart = distances > 1e-30
    octaves = np.ceil(np.log2(distances[apart])).clip(-OCTAVES // 2, OCTAVES // 2 - 1).astype(int) + OCTAVES // 2
    octave = queries.quantile(np.bincount(octaves, labels.sums[apart], OCTAVES), 2 / 3, share=0.45)
    if octave is None:
        log.warning("Warning: the clients are too few to find the spread of the labels privately. It is guessed.")
        return {"target_mean": centre, "target_scale": abs(centre) / 2 if abs(centre) > 1e-30 else 1.0}
    return {"target_mean": centre, "target_scale": math.exp2(octave - OCTAVES // 2 - 0.5)}


def _floats(keys: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (keys << DROPPED_LABEL_BITS).astype(np.uint32).view(np.float32).astype(np.float64)
