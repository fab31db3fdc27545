"""All that is reported about a trained model."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from program_logic import errors, processes, training
from program_logic.computations.first_pass import summaries
from program_logic.data.source import SvmlightDataSource
from program_logic.models import serving
from program_logic.models.metrics import names
from program_logic.models.metrics import scores as scores_lib
from program_logic.models.model import Model, Weights
from program_logic.review import alone
from program_logic.review.importance import Importance
from program_logic.review.traffic import Traffic, traffic_of

log = logging.getLogger("fedlight")


@attrs.frozen
class Findings:
    """What is known of one set of weights.

    Attributes:
      model: The model that they belong to, with its decision threshold.
      scores: An `Evaluator`'s result. Empty where no rows were held out.
      held_out: Which rows the scores and the importance are of: "test" or "validation".
      importance: The features, the most important first.
      traffic: What a round moves between the coordinator and each site.
      sites: What each site gained by joining, if that was asked.
    """

    model: Model
    scores: Mapping[str, Any] = attrs.field(factory=dict)
    held_out: str = "test"
    importance: Sequence[Importance] = ()
    traffic: Traffic | None = None
    sites: Sequence[alone.Comparison] = ()


@attrs.frozen
class Reviewer:
    """What a run does with weights once they are chosen. Each method runs in the current context.

    Attributes:
      built: The run's processes.
      train: All its training clients.
      test: Its test clients, if any.
      compare_alone: Whether the review also trains each site alone.
      should_stop: As for `train_model`, while that goes on.
    """

    built: processes.Processes
    train: SvmlightDataSource
    test: SvmlightDataSource | None
    compare_alone: bool = False
    should_stop: Callable[[], bool] | None = None

    async def evaluate(self, weights: Weights) -> Mapping[str, Any]:
        """`train_model`'s `evaluate`."""
        assert self.test
        return await (await self.built.with_threshold(weights, self.train)).evaluator(self.test)(weights)

    async def export(self, directory: os.PathLike, weights: Weights) -> None:
        """Writes the model, with its threshold."""
        serving.export_model(directory, (await self.built.with_threshold(weights, self.train)).model, weights)

    def export_without_sites(self, directory: os.PathLike, weights: Weights) -> None:
        """`export`, with the usual threshold in place of one that the clients' rows would choose."""
        serving.export_model(directory, self.built.model, weights)

    async def review(self, result: training.TrainingResult) -> Findings:
        """The findings on the final weights: on the test clients, or else on the validation rows."""
        built, weights = await self.built.with_threshold(result.weights, self.train), result.weights
        found = Findings(built.model, traffic=traffic_of(self.built.training.next))
        if self.test and result.evaluation:
            found = attrs.evolve(found, scores=result.evaluation, importance=await built.importance(weights, self.test))
        elif not self.test:
            found = attrs.evolve(found, **await self._on_validation_rows(built, weights))
        if not self.compare_alone:
            return found
        headline = names.headline(found.scores)
        metric = headline.metric if headline else next(iter(scores_lib.ratios(built.model.task)))
        sites = await alone.compare_sites(built, weights, metric, self.train, self.test, self.should_stop)
        return attrs.evolve(found, sites=sites)

    async def _on_validation_rows(self, built: processes.Processes, weights: Weights) -> dict[str, Any]:
        assert built.job.hyperparameters
        if not (fraction := built.job.hyperparameters.client.validation_fraction):
            return {}
        try:
            scores = await built.evaluator(self.train, fraction)(weights)
            importance = await built.importance(weights, self.train, fraction)
        except errors.SiteError as error:
            if not hasattr(error, "rule"):
                raise
            log.warning("Warning: there are no validation scores, since %s", error)  # Nobody asked for them.
            return {}
        return {"scores": scores, "held_out": "validation", "importance": importance} if scores["rows"] else {}


async def review_released(built: processes.Processes, weights: Weights, source: SvmlightDataSource) -> Findings:
    """The findings on what `released.load` gave. Raises `UserError` if the clients of `source` do not fit the model."""
    reading = built.job.reading
    ignore = reading.on_mismatch == "ignore"
    await summaries.check_test_clients(source, built.loader, built.model.spec, reading.skip_bad_clients, ignore)
    return Findings(
        built.model, await built.evaluator(source)(weights), "test", await built.importance(weights, source)
    )
