"""The hooks that make `train_model` charge for every attempt at a round, and never use noise twice."""

from typing import Any

import attrs
import numpy as np
import tensorflow_federated as tff
import tree
import xxhash

from program_logic import errors, training, training_rounds
from program_logic.computations.at_site import site_noise
from program_logic.privacy import accounting
from program_logic.privacy import ledger as ledger_lib

# The accountant takes milliseconds, so the metric rounds the count of attempts up to this many leading bits.
_COUNT_BITS = 5


@attrs.define
class Attempts:
    """Gives each attempt its cohort and noise, at the ledger's expense.

    Attributes:
      ledger: Holds the secret, and all that was spent.
      budget: What may be spent.
      mechanism: What an attempt costs.
      total_rounds: The round at which the epsilon metric is exact, however many came before.
      context: All that a round depends on besides its number and the weights: the data and the schedule.
    """

    ledger: ledger_lib.Ledger
    budget: accounting.Budget
    mechanism: accounting.Mechanism
    total_rounds: int
    context: str
    _question: str | None = attrs.field(default=None, init=False)

    def begin(self, state: Any, round_number: int, attempt: int) -> Any:
        """`train_model`'s `begin_attempt`: charges the attempt, and puts its randomness and epsilon in the state."""
        sent = digest(state.weights, getattr(state.averaging, "clip", ()))
        question = self.ledger.name(self.context, self.mechanism, round_number, attempt, sent)
        events = self.ledger.events(before=question)
        events[self.mechanism] += 1
        if events[self.mechanism] < round_number:
            raise errors.UserError("the privacy ledger is older than the checkpoint, so what was spent is unknown.")
        epsilon = self._bound(events, exact=round_number == self.total_rounds)
        if epsilon > self.budget.epsilon:
            raise training.StopTraining(
                f"the privacy budget is spent: another attempt would take epsilon past {self.budget.epsilon:g}. "
                f"Training ended at round {round_number - 1} of {self.total_rounds}, and that model is released."
            )
        self.ledger.charge(question, self.mechanism)
        self._question = question
        rng, averaging = (
            self.ledger.randomness(question, "noise"),
            state.averaging._replace(epsilon=np.float64(epsilon)),
        )
        if hasattr(averaging, "key"):  # The sites draw the noise.
            return state._replace(averaging=averaging._replace(key=site_noise.new_key(rng)))
        noise = rng.standard_normal(1 + sum(map(np.size, state.weights.trainable)))
        return state._replace(averaging=averaging._replace(noise=noise))

    def cohort_randomness(self) -> np.random.Generator:
        return self.ledger.randomness(self._open_question(), "cohort")

    def guard(self, should_discard: training_rounds.DiscardRule) -> training_rounds.DiscardRule:
        """`train_model`'s `should_discard_round`: `should_discard`, which only sees what may be released."""

        def guarded(output: tff.learning.templates.LearningProcessOutput) -> bool | str:
            question, self._question = self._open_question(), None
            # Two results under the same noise would give away their difference exactly.
            if not self.ledger.settle(question, self.ledger.name(digest(output.state))):
                return "its replay differs from its first run, as when the data or the runtime has changed"
            return should_discard(output)

        return guarded

    def _open_question(self) -> str:
        if self._question is None:
            raise RuntimeError("A private round needs `begin` as its `begin_attempt`.")
        return self._question

    def _bound(self, events: accounting.Events, exact: bool) -> float:
        """At least the epsilon of `events`, and exactly that where it decides whether to stop."""
        count = events[self.mechanism]
        step = 1 << max(0, count.bit_length() - _COUNT_BITS)
        rounded = count if exact else max(count, min(count + -count % step, self.total_rounds))
        epsilon = self.budget.spent({**events, self.mechanism: rounded})
        return epsilon if epsilon <= self.budget.epsilon else self.budget.spent(events)


def digest(*values: Any) -> str:
    """A hash of all the bits of nested arrays. It only tells them apart: the ledger hides it under its secret."""
    running = xxhash.xxh3_128()
    for leaf in tree.flatten(values):
        running.update(np.ascontiguousarray(leaf).data)
    return running.hexdigest()
