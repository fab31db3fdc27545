"""Wires differential privacy into a run."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import attrs
import tensorflow_federated as tff

from program import ledger, preparation
from program.outputs.folder import OutputFolder
from program.regime import Regime
from program.settings import Settings
from program_logic import defaults, training_rounds
from program_logic.computations import averaging, clients, fed_avg
from program_logic.computations.first_pass import summaries
from program_logic.data.population.listing import Client
from program_logic.data.source import SvmlightDataSource
from program_logic.privacy import accounting, run

log = logging.getLogger("fedlight")


def choose_regime(
    settings: Settings, source: SvmlightDataSource, test: Sequence[Client], folder: OutputFolder
) -> Regime:
    flags = settings.privacy
    if flags.dp_epsilon is None or flags.dp_delta is None:
        return Regime(settings, source)
    if _files(source.clients) & _files(test):
        log.warning("Warning: some training files are test files too. Test metrics are exact, and give those away.")
    budget = accounting.Budget(flags.dp_epsilon, flags.dp_delta)
    opened = ledger.open_ledger(folder.checkpoints / "privacy", resuming=folder.saved_round is not None)
    return PrivateRegime(settings, run.PrivateRun(source, budget, opened, settings.rounds.total_rounds))


class PrivateRegime(Regime):
    """Hands each step that touches the training clients to a `run.PrivateRun`."""

    private = True
    _plan: run.Plan
    _parts: run.PrivateParts

    def __init__(self, settings: Settings, private_run: run.PrivateRun) -> None:
        super().__init__(settings, private_run.source)
        self._run = private_run

    async def survey(self, loader: clients.ClientLoader, declared: summaries.Declared) -> summaries.PopulationSummary:
        return await self._run.survey(loader, declared)

    def choose(self, profile: summaries.PopulationSummary, tuning: defaults.Tuning) -> defaults.Hyperparameters:
        chosen, self._plan = self._run.choose(profile, tuning, self.settings.privacy.dp_clip)
        return chosen

    def facts(self) -> dict[str, Any]:
        return {"privacy": attrs.asdict(self._plan)}

    async def begin(self, prepared: preparation.Prepared, saved_facts: Any) -> None:
        if saved_facts is not None:
            self._plan = run.Plan(**saved_facts["privacy"])
        self._parts = await self._run.begin(prepared.loader, prepared.recipe, self._plan)

    def cohorts(self) -> tff.program.FederatedDataSource:
        return self._parts.cohorts

    def averaging(self) -> averaging.Averaging:
        return self._parts.averaging

    def begin_attempt(self, state: fed_avg.FedAvgState, round_number: int, attempt: int) -> fed_avg.FedAvgState:
        return self._parts.attempts.begin(super().begin_attempt(state, round_number, attempt), round_number, attempt)

    def discard_rule(self) -> training_rounds.DiscardRule:
        return self._parts.attempts.guard(super().discard_rule())

    def privacy_spent(self) -> dict[str, Any]:
        return self._run.spent()


def _files(listed: Sequence[Client]) -> set[tuple[str | None, str]]:
    return {(client.site, os.path.abspath(client.path)) for client in listed}
