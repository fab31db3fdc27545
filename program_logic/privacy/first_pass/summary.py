"""What `summaries.survey` finds, from noisy queries."""

import logging
import math

import attrs
import numpy as np

from program_logic import errors
from program_logic.computations import clients
from program_logic.computations.first_pass import histograms, summaries
from program_logic.computations.first_pass.histograms import Histograms
from program_logic.data import source as source_lib
from program_logic.privacy import bounds, gaussian
from program_logic.privacy.bounds import OCTAVE_OF_ONE, OCTAVES
from program_logic.privacy.first_pass import targets as targets_lib
from program_logic.privacy.first_pass.columns import find_columns
from program_logic.privacy.first_pass.queries import Queries
from program_logic.privacy.gaussian import GaussianQueries

log = logging.getLogger("fedlight")

_ROWS_A_CLIENT = 32  # A guess is enough: the count of rows only sets the default L2 penalty.
ROW_SQUARE = 16.0  # For when the clients are too few to find it.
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
    if empty := queries.thresholded(population - np.sum(found["norms"].sums, keepdims=True), 0.02)[0]:
        log.warning(
            "Warning: by a noisy count, %.0f training clients are empty or cannot be read. A private run does not "
            "name them; `python -m program.stats`, without privacy, does.",
            min(empty, population),
        )
    asked = Queries(source, loader, queries, units=max(population - empty, 1))
    targets, rows = await targets_lib.find_targets(asked, declared), _ROWS_A_CLIENT * population
    if declared.feature_scaling == "robust" and (columns := await find_columns(asked, width, only_if_precise=True)):
        columns = attrs.evolve(columns, frequency=columns.frequency * rows / asked.units)
        spec = declared.model_spec(width=width, **targets)
        return summaries.PopulationSummary(spec, None, None, ROW_SQUARE, rows, population, columns=columns)
    if declared.feature_scaling != "none":
        scale, guessed = _scales(found, width, queries)
    if (scale != 1).any():
        found = await histograms.sum_histograms(source, loader, bounds.count_bounded, scale)
    # Rare columns with large values would swamp the rest. If there are any, all columns of unknown size shrink.
    if guessed is not None and (excess := _peak(found, 0.9, 0.4, queries) - OCTAVE_OF_ONE - _SLACK_OCTAVES) > 0:
        scale[guessed] /= 2.0**excess
        found = await histograms.sum_histograms(source, loader, bounds.count_bounded, scale)
    scaled = bool((scale != 1).any())
    norm = gaussian.quantile(queries.thresholded(found["norms"].dense(OCTAVES), 1), 0.5)
    if norm is None:
        log.warning(
            "Warning: the clients are too few to find the size of their features privately. Training assumes values "
            "of about 1, and the model will be noisy."
        )
    spec = declared.model_spec(width=width, scaled=scaled, **targets)
    row_square = ROW_SQUARE if norm is None else max(math.exp2(norm - OCTAVE_OF_ONE - 0.5) - 1, 0)
    scales = scale.astype(np.float32) if scaled else None
    return summaries.PopulationSummary(spec, scales, None, row_square, rows, population)


def _scales(found: Histograms, width: int, queries: GaussianQueries) -> tuple[np.ndarray, np.ndarray | None]:
    """A power of 2 for each column, and, if some values are large, the columns too rare to have their own."""
    peak = min(_peak(found, 0.99, 0.25, queries), OCTAVE_OF_ONE + _MOST_OCTAVES)
    if peak <= OCTAVE_OF_ONE:  # As without privacy, small values keep their proportions, and only tiny ones grow.
        return np.full(width, 2.0 ** (OCTAVE_OF_ONE - peak) if peak <= OCTAVE_OF_ONE - 2 else 1.0), None
    typical = max(
        gaussian.quantile(queries.thresholded(found["typical"].dense(OCTAVES), 0.15), 0.5) or peak, OCTAVE_OF_ONE
    )
    columns, held = np.divmod(found["columns"].keys, OCTAVES)
    held, amounts, levels = held.clip(OCTAVE_OF_ONE, peak), found["columns"].sums, range(OCTAVE_OF_ONE, peak + 1)
    rows = (np.bincount(columns[held == level], amounts[held == level], width) for level in levels)
    octaves = np.zeros(width, int)
    for level, row in zip(levels, queries.thresholded_parts(rows, width * len(levels), share=0.7), strict=True):
        octaves[row > 0] = level
    return np.exp2(OCTAVE_OF_ONE - np.where(octaves, octaves, typical)), octaves == 0


def _peak(found: Histograms, level: float, share: float, queries: GaussianQueries) -> int:
    """The octave of the clients' largest values, at that quantile of the clients."""
    return gaussian.quantile(queries.thresholded(found["peaks"].dense(OCTAVES), share), level) or OCTAVE_OF_ONE
