"""The parts of a run that differential privacy replaces, in their plain form."""

from typing import Any

import tensorflow_federated as tff

from program import preparation
from program_logic import training_rounds, user_code
from program_logic.computations import averaging, bfloat16_averaging, fed_avg


class Regime(preparation.FirstPass):
    """`program.privacy` has the private subclass."""

    private = False

    def facts(self) -> dict[str, Any]:
        """What a new run's checkpoints keep besides the recipe, as JSON values. `begin` gets it back on resuming."""
        return {}

    async def begin(self, prepared: preparation.Prepared, saved_facts: Any) -> None:
        """Called once the recipe is known and before anything below. `saved_facts` is None in a new run."""

    def cohorts(self) -> tff.program.FederatedDataSource:
        return self.source

    def averaging(self) -> averaging.Averaging:
        halved = self.settings.rounds.update_dtype == "bfloat16"
        return bfloat16_averaging.Bfloat16Averaging() if halved else averaging.Averaging()

    def begin_attempt(self, state: fed_avg.FedAvgState, round_number: int, attempt: int) -> fed_avg.FedAvgState:
        return fed_avg.stamp_attempt(state, round_number, attempt)

    def discard_rule(self) -> training_rounds.DiscardRule:
        """The default rule, and then the user's."""
        if not self.settings.rounds.should_discard_round:
            return training_rounds.unsound_round
        own = user_code.load_function(self.settings.rounds.should_discard_round)
        return lambda output: training_rounds.unsound_round(output) or own(output)

    def privacy_spent(self) -> dict[str, Any] | None:
        """summary.json's "privacy"."""
        return None
