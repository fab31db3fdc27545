"""The first pass of a private run: the task, the labels and the scales, for one Gaussian mechanism.

The sites add up exact tables, which stay with the coordinator. All that is found comes from a `Curator`'s answers
about them. With too few clients for an answer, it falls back on a default or asks the user.
"""

import logging
import math

import numpy as np

from program_logic import errors
from program_logic.computations import clients
from program_logic.computations.first_pass import summaries
from program_logic.data import source as source_lib
from program_logic.models import model as model_lib
from program_logic.privacy import survey_labels, survey_tables, tables
from program_logic.privacy.curator import Curator
from program_logic.privacy.survey_tables import OCTAVE_OF_ONE, OCTAVES, SurveyTables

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


async def private_survey(
    source: source_lib.SvmlightDataSource, loader: clients.ClientLoader, declared: summaries.Declared, curator: Curator
) -> summaries.PopulationSummary:
    """What `summaries.survey` finds, in the current context. A bad file counts as an empty one."""
    width, population = declared_width(loader), len(source.clients)
    computation = tables.build_tables(loader, survey_tables.survey_site)

    async def visit(scale: np.ndarray) -> SurveyTables:
        return SurveyTables(*await tables.collect_tables(source, computation, scale))

    scale, guessed = np.ones(1), None
    found = await visit(scale)
    targets = survey_labels.find_targets(found, declared, population, curator)
    if declared.feature_scaling == "max_abs":
        scale, guessed = _scales(found, width, curator)
    if (scale != 1).any():
        found = await visit(scale)
    # Rare columns with large values would swamp the rest. If there are any, all columns of unknown size shrink.
    if guessed is not None and (excess := _peak(found, 0.9, 0.4, curator) - OCTAVE_OF_ONE - _SLACK_OCTAVES) > 0:
        scale[guessed] /= 2.0**excess
        found = await visit(scale)
    scaled = bool((scale != 1).any())
    norm = curator.quantile(found.norms.dense(OCTAVES), 0.5, share=1)
    if norm is None:
        log.warning(
            "Warning: the clients are too few to find the size of their features privately. Training assumes values "
            "of about 1, and the model will be noisy."
        )
    spec = model_lib.ModelSpec(
        width=width,
        loss=declared.loss,
        architecture=declared.architecture,
        hidden_units=declared.hidden_units,
        scaled=scaled,
        **targets._asdict(),
    )
    row_square = _ROW_SQUARE if norm is None else max(math.exp2(norm - OCTAVE_OF_ONE - 0.5) - 1, 0)
    scales = scale.astype(np.float32) if scaled else None
    return summaries.PopulationSummary(spec, scales, None, row_square, _ROWS_A_CLIENT * population, population)


def _scales(found: SurveyTables, width: int, curator: Curator) -> tuple[np.ndarray, np.ndarray | None]:
    """A power of 2 for each column, and, if some values are large, the columns too rare to have their own."""
    peak = min(_peak(found, 0.99, 0.25, curator), OCTAVE_OF_ONE + _MOST_OCTAVES)
    if peak <= OCTAVE_OF_ONE:  # As without privacy, small values keep their proportions, and only tiny ones grow.
        return np.full(width, 2.0 ** (OCTAVE_OF_ONE - peak) if peak <= OCTAVE_OF_ONE - 2 else 1.0), None
    typical = max(curator.quantile(found.typical.dense(OCTAVES), 0.5, share=0.15) or peak, OCTAVE_OF_ONE)
    columns, held = np.divmod(found.columns.keys, OCTAVES)
    held, amounts, levels = held.clip(OCTAVE_OF_ONE, peak), found.columns.amounts, range(OCTAVE_OF_ONE, peak + 1)
    rows = (np.bincount(columns[held == level], amounts[held == level], width) for level in levels)
    octaves = np.zeros(width, int)
    for level, row in zip(levels, curator.significant_rows(rows, width * len(levels), share=0.7), strict=True):
        octaves[row > 0] = level
    return np.exp2(OCTAVE_OF_ONE - np.where(octaves, octaves, typical)), octaves == 0


def _peak(found: SurveyTables, level: float, share: float, curator: Curator) -> int:
    """The octave of the clients' largest values, at that quantile of the clients."""
    return curator.quantile(found.peaks.dense(OCTAVES), level, share) or OCTAVE_OF_ONE
