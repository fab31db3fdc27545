"""Model selection: each candidate's best round, the blend of those, and when to stop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from program_logic.computations import validation
from program_logic.models import candidates
from program_logic.models import model as model_lib
from program_logic.training_rounds import materialize

PERIOD = 10  # Rounds between validations.
_AVERAGE_DECAY = 0.94
_LEAST_PATIENCE = 50
_LEAST_GAIN, _LEAST_STEP = 0.002, 1e-4  # A fall of the loss counts from this share of it, and from this size.
# Blending maximises the held-out rows' likelihood times a Dirichlet prior that is worth this many nats in all.
# With few rows, that keeps a lucky candidate from taking all the weight.
_BLEND_PRIOR = 6.0


class Selection(NamedTuple):
    """What validation has found so far. It is part of every checkpoint, and its arrays are never changed."""

    average: tuple  # The moving average of the trainable weights, which is what gets scored.
    best: model_lib.Weights  # Each candidate as it was in its best round, and their blend.
    losses: Any  # float64[candidates], in those rounds.
    rounds: Any  # int64[candidates]
    loss: Any  # Of `best`.
    rows: Any  # How many rows are scored.
    last_gain: Any  # float64[2]: the last round in which `loss` fell by much, and where it then stood.
    start: Any  # A warm start's weights, or ().
    start_loss: Any


@attrs.frozen
class Validator:
    """`train_model`'s `validator`: it scores the held-out rows, and keeps what is to be released.

    Attributes:
      model: The model that is trained.
      computation: `validation.build_validation`'s, with its clients given: `(weights, blends) -> sums`.
      warm: Whether training begins from a trained model, which is then released unless it is beaten.
      stops_early: Whether training ends once the loss no longer falls.
    """

    model: model_lib.Model
    computation: Callable
    warm: bool = False
    stops_early: bool = True

    def initial_state(self, weights: model_lib.Weights) -> Selection:
        count, never = self.model.candidate_count, np.float64(np.inf)
        losses, rounds, start = np.full(count, never), np.zeros(count, np.int64), weights if self.warm else ()
        return Selection(weights.trainable, weights, losses, rounds, never, np.int64(0), np.r_[0, never], start, never)

    def after_round(self, state: Selection, weights: model_lib.Weights, round_number: int) -> Selection:
        """Takes a round's `weights` into the average, which early on forgets faster."""
        share = np.float32(1 - min(_AVERAGE_DECAY, (round_number - 1) / (round_number + 4)))
        pairs = zip(state.average, weights.trainable, strict=True)
        return state._replace(average=tuple(mean + share * (weight - mean) for mean, weight in pairs))

    def is_due(self, round_number: int) -> bool:
        return round_number % PERIOD == 0 and (round_number > 0 or self.warm)

    async def validate(self, state: Selection, round_number: int) -> tuple[Selection, dict[str, Any]]:
        """Scores the average, and returns the new state with a row for validation.csv."""
        count, current = self.model.candidate_count, state.best._replace(trainable=state.average)
        blend = self.model.blend(state.best)
        found, rows = await self._losses(current, [*np.eye(count), blend][: validation.blend_count(self.model)])
        if rows and state.rows not in (0, rows):  # A site has left or come back, so the old losses are of other rows.
            state = await self._rescored(state, round_number)
        better = ~(found[:count] >= state.losses) if rows else np.full(count, not state.rows)
        better &= np.isfinite(found[:count]) | ~np.isfinite(state.losses)
        state = state._replace(
            best=state.best._replace(trainable=self._merged(state.best.trainable, state.average, better)),
            losses=np.where(better, found[:count], state.losses),
            rounds=np.where(better, round_number, state.rounds),
            rows=np.int64(rows or state.rows),
            start_loss=found[-1] if round_number == 0 and rows else state.start_loss,
        )
        if count == 1:
            state = state._replace(loss=state.losses[0])
        elif rows and round_number == 0:  # A warm start, which is reported as it came.
            state = state._replace(loss=state.start_loss)
        elif rows:
            state = await self._reblend(state)
        if not rows or state.last_gain[1] - state.loss > max(_LEAST_GAIN * state.loss, _LEAST_STEP):
            state = state._replace(last_gain=np.r_[round_number, state.loss])
        by_name = dict(zip(self.model.spec.candidates or [self.model.spec.architecture], found, strict=False))
        return state, {"loss": min(state.loss, state.start_loss), **by_name, "rows": state.rows}

    def is_done(self, state: Selection, round_number: int) -> bool:
        """Whether the loss has stood still for a third of the run so far, and for 50 rounds at least."""
        patience = max(_LEAST_PATIENCE, round_number / 3)
        return self.stops_early and round_number % PERIOD == 0 and round_number - state.last_gain[0] >= patience

    def released(self, state: Selection) -> model_lib.Weights:
        return state.start if self._keeps_start(state) else state.best

    def describe(self, state: Selection, round_number: int) -> dict[str, Any]:
        """What was chosen after `round_number` rounds and why, as JSON values. `reason` is the sentence."""
        names, blend = self.model.spec.candidates or [self.model.spec.architecture], self.model.blend(state.best)
        found = {
            name: {"validation_loss": _number(loss), "round": int(best_round), "share": round(float(share), 4)}
            for name, loss, best_round, share in zip(names, state.losses, state.rounds, blend, strict=True)
        }
        rows, stopped = f"{state.rows:,} validation rows", self.is_done(state, round_number)
        if not state.rows:
            reason = "The last rounds' model is released, as no rows were held out to choose by."
        elif self._keeps_start(state):
            reason = (
                f"The warm start is released as it was: no round beat its loss of {state.start_loss:.4g} on {rows}."
            )
        elif len(names) == 1:
            reason = (
                f"Round {state.rounds[0]}'s model is released, as it had the lowest loss on {rows}: {state.loss:.4g}."
            )
        else:
            parts = (
                f"{blend[i]:.0%} {names[i]} (loss {state.losses[i]:.4g} at round {state.rounds[i]})"
                for i in np.argsort(-blend)
            )
            reason = f"A blend of {', '.join(parts)} is released, chosen for its loss of {state.loss:.4g} on {rows}."
        return {
            "reason": reason + f" Training stopped at round {round_number}, as that no longer fell." * stopped,
            "validation_loss": _number(min(state.loss, state.start_loss)),
            "validation_rows": int(state.rows),
            "warm_start_loss": _number(state.start_loss),
            "stopped_early": bool(stopped),
            "candidates": found,
        }

    def _keeps_start(self, state: Selection) -> bool:
        return bool(self.warm and np.isfinite(state.start_loss) and not state.loss < state.start_loss)

    async def _losses(self, weights: model_lib.Weights, blends: Any) -> tuple[np.ndarray, int]:
        """The mean loss of each of `blends`, and the number of rows; NaN and 0 if no row has a loss."""
        padded = np.resize(np.array(blends, np.float32), (validation.blend_count(self.model), len(blends[0])))
        sums = await materialize(self.computation(weights, padded))
        return sums.losses[: len(blends)] / (sums.weight or np.nan), round(sums.rows) if sums.weight else 0

    async def _rescored(self, state: Selection, round_number: int) -> Selection:
        losses, _ = await self._losses(state.best, np.eye(self.model.candidate_count))
        start_loss = (await self._losses(state.start, [self.model.blend(state.start)]))[0][0] if self.warm else np.inf
        return state._replace(losses=losses, start_loss=np.float64(start_loss), last_gain=np.r_[round_number, np.inf])

    async def _reblend(self, state: Selection) -> Selection:
        """One step of a search: it tries more and less of each candidate, each nearly alone, and all alike."""
        blend, each = self.model.blend(state.best).astype(float), np.eye(self.model.candidate_count)
        moves = [blend * factor**each for factor in (1.5, 1 / 1.5, 6, 1 / 6)]
        blends = np.vstack([blend, *moves, each + 0.01, np.ones(len(each))])
        blends /= blends.sum(axis=1, keepdims=True)
        losses, rows = await self._losses(state.best, blends)
        # The squared error is a log-likelihood once its variance is fitted too.
        surprise = np.log(np.maximum(losses, 1e-30)) / 2 if self.model.spec.task == "regression" else losses
        at = np.argmin(np.nan_to_num(rows * surprise - _BLEND_PRIOR * np.log(blends).mean(axis=1), nan=np.inf))
        frozen = (*state.best.non_trainable[:-1], blends[at].astype(np.float32))
        return state._replace(best=state.best._replace(non_trainable=frozen), loss=losses[at])

    def _merged(self, old: tuple, new: tuple, better: np.ndarray) -> tuple:
        """Trainable weights with the `better` candidates from `new`, and the others from `old`."""
        if better.all() or not better.any():
            return new if better.all() else old
        head, start = self.model.head, self.model.head_start
        assert isinstance(head, candidates.CandidatesHead)
        shared = (np.where(np.repeat(better, head.outputs), new[at], old[at]) for at in range(start))
        return *shared, *((new if better[owner] else old)[at] for at, (owner, _, _) in enumerate(head.layout(), start))


def _number(loss: float) -> float | None:
    return float(f"{loss:.6g}") if np.isfinite(loss) else None
