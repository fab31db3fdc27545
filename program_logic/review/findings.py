"""All that is reported about a trained model."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from program_logic import errors, processes, training
from program_logic.computations.first_pass import summaries
from program_logic.data.source import SvmlightDataSource
from program_logic.models.model import Weights
from program_logic.review.importance import Importance
from program_logic.review.traffic import Traffic, traffic_of

log = logging.getLogger("fedlight")


@attrs.frozen
class Findings:
    """What is known of one set of weights.

    Attributes:
      scores: An `Evaluator`'s result. Empty where no rows were held out.
      held_out: Which rows the scores and the importance are of: "test" or "validation".
      importance: The features, the most important first.
      traffic: What a round moves between the coordinator and each site.
    """

    scores: Mapping[str, Any] = attrs.field(factory=dict)
    held_out: str = "test"
    importance: Sequence[Importance] = ()
    traffic: Traffic | None = None


async def review_run(
    built: processes.Processes,
    train: SvmlightDataSource,
    test: SvmlightDataSource | None,
    result: training.TrainingResult,
) -> Findings:
    """The findings on a run's final weights, in the current context: on test clients, or else validation rows."""
    assert built.job.hyperparameters
    found, fraction = (
        Findings(traffic=traffic_of(built.training.next)),
        built.job.hyperparameters.client.validation_fraction,
    )
    if test and result.evaluation:
        return attrs.evolve(found, scores=result.evaluation, importance=await built.importance(result.weights, test))
    if test or not fraction:
        return found
    try:
        scores = await built.evaluator(train, fraction)(result.weights)
        importance = await built.importance(result.weights, train, fraction)
    except errors.SiteError as error:
        if not hasattr(error, "rule"):
            raise
        log.warning("Warning: there are no validation scores, since %s", error)  # Nobody asked for them.
        return found
    return attrs.evolve(found, scores=scores, held_out="validation", importance=importance) if scores["rows"] else found


async def review_released(built: processes.Processes, weights: Weights, source: SvmlightDataSource) -> Findings:
    """The findings on what `released.load` gave. Raises `UserError` if the clients of `source` do not fit the model."""
    reading = built.job.reading
    ignore = reading.on_mismatch == "ignore"
    await summaries.check_test_clients(source, built.loader, built.model.spec, reading.skip_bad_clients, ignore)
    return Findings(await built.evaluator(source)(weights), "test", await built.importance(weights, source))
