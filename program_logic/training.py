"""The training loop: rounds, evaluations, checkpoints and releases."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import tensorflow_federated as tff

from program_logic import errors
from program_logic.training_checkpoints import Checkpointer, ProgramState, bookmark, reopen
from program_logic.training_rounds import BeginAttempt, DiscardRule, RoundRunner, attendance, materialize, unsound_round

if TYPE_CHECKING:
    from program_logic.automl.selection import Validator

log = logging.getLogger("fedlight")

FINAL_MODEL_KEY, UNFINISHED_MODEL_KEY = "final", "unfinished"

Evaluate = Callable[[Any], Awaitable[Mapping[str, Any]]]


class StopTraining(errors.UserError):
    """Raised by `begin_attempt` to end the run at the last completed round, which is evaluated and released."""


class TrainingInterrupted(Exception):
    """`should_stop` asked for a pause. The checkpoint of `round_number` is saved."""

    def __init__(self, round_number: int):
        super().__init__(f"training was interrupted after round {round_number}")
        self.round_number = round_number


class TrainingResult(NamedTuple):
    round_number: int
    weights: Any
    evaluation: Mapping[str, Any] | None
    validation: Mapping[str, Any] | None = None  # From `Validator.describe`.


async def train_model(
    *,
    train_process: tff.learning.templates.LearningProcess,
    initial_train_state: Any = None,
    train_data_source: tff.program.FederatedDataSource,
    train_per_round_clients: int,
    train_total_rounds: int,
    should_discard_round: DiscardRule | None = unsound_round,
    max_round_retries: int = 3,
    begin_attempt: BeginAttempt | None = None,
    should_stop: Callable[[], bool] | None = None,
    program_state_manager: tff.program.ProgramStateManager,
    checkpoint_every_k_rounds: int = 10,
    model_output_manager: tff.program.ReleaseManager,
    release_every_n_rounds: int = 0,
    train_metrics_manager: tff.program.ReleaseManager | None = None,
    validator: Validator | None = None,
    validation_metrics_manager: tff.program.ReleaseManager | None = None,
    evaluate: Evaluate | None = None,
    evaluation_metrics_manager: tff.program.ReleaseManager | None = None,
    evaluation_manager: tff.learning.programs.EvaluationManager | None = None,
    evaluation_periodicity: int = 0,
    result_manager: tff.program.ReleaseManager | None = None,
) -> TrainingResult:
    """Trains from the newest checkpoint, or from the start, in the current `tff.program.FederatedContext`.

    Every save and release is awaited, and its failure is this function's. After a crash, the releases since the
    checkpoint are made again with the same keys. The last evaluation and the final releases come after the last
    checkpoint, and are made by every call, also one that finds no round left to train.

    Args:
      train_process: Its `next` has the type `(<S@SERVER, D@CLIENTS> -> <state=S@SERVER, metrics=M@SERVER>)`.
      initial_train_state: The `S` of a new run; by default `train_process.initialize()`.
      train_data_source: Gives `D@CLIENTS`.
      train_per_round_clients: The size of a cohort.
      train_total_rounds: The number of the last round; the first is 1.
      should_discard_round: Given an attempt's output, says whether to roll back and try a fresh cohort. It may
        return the reason as a string. None keeps every round.
      max_round_retries: How often one round may be tried again.
      begin_attempt: `(state, round, attempt from 0) -> state`, called before each cohort is selected. Its result
        goes to that attempt alone. It may raise `StopTraining`.
      should_stop: Asked between rounds. If true, the run is saved and `TrainingInterrupted` is raised.
      program_state_manager: Gets a `ProgramState`, with the round as its version.
      checkpoint_every_k_rounds: Besides round 0 and the last round; 0 for those alone.
      model_output_manager: Gets the model's weights and no other state, under the keys "round_N" and "final".
      release_every_n_rounds: How often "round_N" is released; 0 for never.
      train_metrics_manager: Gets a flat dict by round: the leaves of `M`, then `retries` and `seconds`.
      validator: Scores held-out rows as training goes. It decides which weights are evaluated and released, in place
        of the last round's, and may end the run before `train_total_rounds`.
      validation_metrics_manager: Gets its losses by round.
      evaluate: `async (weights) -> metrics`.
      evaluation_metrics_manager: Gets the results of `evaluate` by round.
      evaluation_manager: A stock manager, to use beside `evaluate` or in its place. Training waits for it.
      evaluation_periodicity: The rounds between evaluations; 0 evaluates the last round alone.
      result_manager: Gets the `TrainingResult` by round, when everything else is written.

    Raises:
      RetriesExhaustedError: A round was discarded `max_round_retries + 1` times.
      SiteError: After the best weights so far were released under the key "unfinished", if a round was done.
      StopTraining: From `begin_attempt`, after the final releases.
      TrainingInterrupted: See `should_stop`.
    """
    tff.program.check_in_federated_context()
    runner = RoundRunner(train_process, train_per_round_clients, should_discard_round, max_round_retries, begin_attempt)
    chooser = _Chooser(train_process, validator, validation_metrics_manager)
    evaluator = _Evaluator(chooser, evaluate, evaluation_metrics_manager, evaluation_manager)
    iterator = train_data_source.iterator()
    state = await materialize(train_process.initialize() if initial_train_state is None else initial_train_state)
    done, stop = 0, None

    def now() -> ProgramState:
        return ProgramState(state, done, bookmark(iterator), chooser.selection)

    @contextlib.asynccontextmanager
    async def releasing_if_a_site_fails() -> AsyncIterator[None]:
        try:
            yield
        except errors.SiteError:
            if done:
                await model_output_manager.release(await chooser.best_so_far(state), key=UNFINISHED_MODEL_KEY)
                log.warning("The run stops after round %d. Its best model so far is released as 'unfinished'.", done)
            raise

    metrics_managers = train_metrics_manager, validation_metrics_manager, evaluation_metrics_manager
    async with releasing_if_a_site_fails(), Checkpointer(program_state_manager, metrics_managers) as checkpoints:
        await chooser.begin(state)
        state, done, mark, chooser.selection = await checkpoints.load_or_save(now())
        iterator = reopen(iterator, mark)
        if done > train_total_rounds:
            raise errors.UserError(f"the run has already reached round {done}, and cannot end at {train_total_rounds}.")
        await evaluator.resume()
        if done == 0 and validator and validator.warm:
            await chooser.advance(state, 0)
            await evaluator.evaluate(state, 0)

        while done < train_total_rounds and not chooser.is_done(done) and not (should_stop and should_stop()):
            # Bytes can be costly, so only a position is noted every round.
            before = now() if hasattr(iterator, "position") else None
            try:
                attendance()  # Who missed a validation did not miss this round.
                state, metrics = await runner.run(state, iterator, done + 1)
                await chooser.advance(state, done + 1)
            except StopTraining as reason:
                stop = reason
                await checkpoints.save(before or now())
                break
            except Exception:
                if before:  # A lost site, say, need not cost the rounds since the last checkpoint.
                    await checkpoints.save(before)
                raise
            done += 1
            if train_metrics_manager is not None:
                await train_metrics_manager.release(metrics, key=done)
            if _is_due(done, evaluation_periodicity):
                await evaluator.evaluate(state, done)
            if _is_due(done, release_every_n_rounds):
                await model_output_manager.release(await chooser.weights(state, done), key=f"round_{done}")
            if _is_due(done, checkpoint_every_k_rounds):
                await checkpoints.save(now())
            await checkpoints.check()
            await asyncio.sleep(0)  # A synchronous context never yields, and the task could not be cancelled.

        await checkpoints.save(now())
        if should_stop and should_stop():
            raise TrainingInterrupted(done)
        await checkpoints.wait()
        validation = await chooser.finish(done)
        result = TrainingResult(
            done, await chooser.weights(state, done), await evaluator.evaluate(state, done), validation
        )
        checkpoints.flush()

    await model_output_manager.release(result.weights, key=FINAL_MODEL_KEY)
    if result_manager is not None:
        await result_manager.release(result, key=done)
    if stop:
        raise stop
    return result


@attrs.define
class _Chooser:
    """Gives the weights to evaluate and release: the validator's choice, or without one the last round's.

    Only the validator's own schedule moves `selection`, so how often models are released does not change the result.
    """

    process: tff.learning.templates.LearningProcess
    validator: Validator | None
    metrics_manager: tff.program.ReleaseManager | None
    selection: Any = ()
    _between: tuple[int, Any, Any] | None = None  # A round off that schedule, and what validating it gave.

    async def begin(self, state: Any) -> None:
        if self.validator:
            self.selection = self.validator.initial_state(await _weights(self.process, state))

    async def advance(self, state: Any, round_number: int) -> None:
        if self.validator and round_number:
            self.selection = self.validator.after_round(
                self.selection, await _weights(self.process, state), round_number
            )
        if self.validator and self.validator.is_due(round_number):
            self.selection, metrics = await self.validator.validate(self.selection, round_number)
            await self._release(metrics, round_number)

    def is_done(self, round_number: int) -> bool:
        return self.validator is not None and self.validator.is_done(self.selection, round_number)

    async def weights(self, state: Any, round_number: int) -> Any:
        if self.validator is None:
            return await _weights(self.process, state)
        return self.validator.released((await self._validated(self.validator, round_number))[0])

    async def best_so_far(self, state: Any) -> Any:
        """Like `weights`, without asking the clients."""
        if self.validator and self.selection.rounds.any():
            return self.validator.released(self.selection)
        return await _weights(self.process, state)

    async def finish(self, round_number: int) -> Mapping[str, Any] | None:
        """Validates the last round, if that is still to do, and says what was chosen."""
        if self.validator is None:
            return None
        selection, metrics = await self._validated(self.validator, round_number)
        await self._release(metrics, round_number)
        return self.validator.describe(selection, round_number)

    async def _validated(self, validator: Validator, round_number: int) -> tuple[Any, Any]:
        if validator.is_due(round_number):
            return self.selection, None
        if self._between is None or self._between[0] != round_number:
            self._between = round_number, *await validator.validate(self.selection, round_number)
        return self._between[1:]

    async def _release(self, metrics: Mapping[str, Any] | None, round_number: int) -> None:
        if metrics and self.metrics_manager is not None:
            await self.metrics_manager.release(metrics, key=round_number)


@attrs.define
class _Evaluator:
    """Evaluates a round's model and releases the metrics, at most once a round."""

    chooser: _Chooser
    function: Evaluate | None
    metrics_manager: tff.program.ReleaseManager | None
    stock_manager: tff.learning.programs.EvaluationManager | None
    _round_number: int = -1
    _metrics: Mapping[str, Any] | None = None

    async def resume(self) -> None:
        if self.stock_manager is not None:
            await self.stock_manager.resume_from_previous_state()
            await self.stock_manager.wait_for_evaluations_to_finish()

    async def evaluate(self, state: Any, round_number: int) -> Mapping[str, Any] | None:
        if round_number == self._round_number or (self.function is None and self.stock_manager is None):
            return self._metrics
        self._round_number = round_number
        weights = await self.chooser.weights(state, round_number)
        if self.stock_manager is not None:
            await self.stock_manager.start_evaluation(round_number, int(time.time()), weights)
            await self.stock_manager.wait_for_evaluations_to_finish()
        if self.function is not None:
            attendance()
            self._metrics = {**await self.function(weights), **attendance()}
            if self.metrics_manager is not None:
                await self.metrics_manager.release(self._metrics, key=round_number)
        return self._metrics


async def _weights(process: tff.learning.templates.LearningProcess, state: Any) -> Any:
    return await materialize(process.get_model_weights(state))


def _is_due(round_number: int, period: int) -> bool:
    return period > 0 and round_number % period == 0
