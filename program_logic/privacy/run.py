"""A private run from end to end: how it divides its budget, and the parts that it gives to `train_model`."""

import logging
import math
from typing import Any

import attrs

from program_logic import defaults, errors
from program_logic.computations import clients
from program_logic.computations.aggregation import averaging as averaging_lib
from program_logic.computations.aggregation import private_steps
from program_logic.computations.first_pass import summaries
from program_logic.data import source as source_lib
from program_logic.privacy import accounting, attempts, bounds, first_pass, gaussian, sampling
from program_logic.privacy import ledger as ledger_lib

log = logging.getLogger("fedlight")

SPARE_ATTEMPTS = 0.05  # Budgeted on top of the rounds, so that a few discarded attempts do not cut the run short.
_SERVER_EPSILON = 1e-3  # Larger than without privacy, or an adaptive optimizer would blow up pure noise.
_RECORDED_FIELDS = (
    "labels loss architecture hidden_units scaled target_mean target_scale "
    "epochs batch_size l2 proximal_strength shuffle full_rate_batches server_epsilon"
)


@attrs.frozen
class Plan:
    """What a run fixes before round 1, as JSON values. Resuming needs the same plan."""

    noise_multiplier: float
    sampling_rate: float
    initial_clip: float
    adaptive_clip: bool


@attrs.define
class PrivateRun:
    """A new run calls `survey`, then `choose`. Any run then calls `begin`, with the plan that `choose` gave."""

    source: source_lib.SvmlightDataSource
    budget: accounting.Budget
    ledger: ledger_lib.Ledger
    total_rounds: int
    _fingerprint: int | None = attrs.field(default=None, init=False)

    async def survey(self, loader: clients.ClientLoader, declared: summaries.Declared) -> summaries.PopulationSummary:
        """`summaries.survey` with privacy, charged to the ledger. A bad file counts as an empty one.

        Raises:
          UserError: If the width is not declared, the budget is spent, or the clients are too few to find the labels.
        """
        width, population = first_pass.declared_width(loader), len(self.source.clients)
        if self.budget.delta >= 1 / population:
            log.warning("Warning: a `dp_delta` of 1 / clients or more allows for giving away a whole client.")
        # It takes 2% to 25% of the budget, counted in 1 / noise**2: no more than makes its noise small beside the
        # population.
        whole = self.budget.calibrate().noise_multiplier
        mechanism = accounting.Mechanism(min(max(population / 400, 2 * whole), 7 * whole))
        question = self.ledger.name(await self._data(loader), width, repr(declared), mechanism)
        events = self.ledger.events(before=question)
        events[mechanism] += 1
        if self.budget.spent(events | self.ledger.events()) > 0.9 * self.budget.epsilon:
            raise errors.UserError("earlier tries in this output folder have spent too much of the privacy budget.")
        self.ledger.charge(question, mechanism)
        queries = gaussian.GaussianQueries(mechanism.noise_multiplier, self.ledger.randomness(question, "noise"))
        summary = await first_pass.summarise(self.source, loader, declared, queries)
        answer = attempts.digest(
            repr(summary.spec).encode(), summary.row_square, summary.scale if summary.spec.scaled else ()
        )
        if not self.ledger.settle(question, self.ledger.name(answer)):
            raise errors.UserError("the training files changed while the first pass was reading them.")
        return summary

    def choose(
        self, summary: summaries.PopulationSummary, tuning: defaults.Tuning, clip: float | None = None
    ) -> tuple[defaults.Hyperparameters, Plan]:
        """Gives the rest of the budget to the rounds, and suits the defaults to that noise. `clip` fixes the clip."""
        population = len(self.source.clients)
        # With a tenth of the clients or so, sampling costs next to nothing in noise, against taking them all.
        cohort = min(tuning.clients_per_round or min(max(math.ceil(population / 10), 50), 1000), population)
        count = self.total_rounds + math.ceil(SPARE_ATTEMPTS * self.total_rounds)
        mechanism = self.budget.calibrate(cohort / population, count, after=self.ledger.events())
        chosen = defaults.choose_recipe(summary, attrs.evolve(tuning, clients_per_round=cohort))
        chosen = attrs.evolve(
            chosen,
            client=attrs.evolve(chosen.client, full_rate_batches=None),  # The clip already evens the clients out.
            server_learning_rate=tuning.server_learning_rate or _server_rate(chosen, mechanism.noise_multiplier),
            server_epsilon=_SERVER_EPSILON,
        )
        one_step = chosen.client.learning_rate * math.sqrt(summary.row_square + 1) / 4
        return chosen, Plan(*mechanism, initial_clip=clip or one_step, adaptive_clip=clip is None)

    async def begin(self, loader: clients.ClientLoader, chosen: defaults.Hyperparameters, plan: Plan) -> "PrivateParts":
        """Reads every client, unless `survey` has: a round is a replay only if nobody's data has changed.

        Were only the cohort's data compared, the first round to differ would show who was sampled when.
        """
        schedule = chosen.server(self.total_rounds).cosine_rounds
        context = self.ledger.name(await self._data(loader), _describe(chosen), repr(plan), str(schedule))
        mechanism = accounting.Mechanism(plan.noise_multiplier, plan.sampling_rate)
        hooks = attempts.Attempts(self.ledger, self.budget, mechanism, self.total_rounds, context)
        mean = private_steps.private_averaging(
            plan.noise_multiplier, chosen.clients_per_round, plan.initial_clip, plan.adaptive_clip
        )
        return PrivateParts(
            sampling.PoissonDataSource(self.source, plan.sampling_rate, hooks.cohort_randomness), mean, hooks
        )

    def spent(self) -> dict[str, Any]:
        """The guarantee so far, with all that another accountant needs to check it."""
        events = self.ledger.events()
        return {
            "epsilon": self.budget.spent(events),
            "delta": self.budget.delta,
            "epsilon_budget": self.budget.epsilon,
            "clients": len(self.source.clients),
            "events": [{**mechanism._asdict(), "count": count} for mechanism, count in events.items()],
        }

    async def _data(self, loader: clients.ClientLoader) -> int:
        if self._fingerprint is None:
            self._fingerprint = await bounds.fingerprint(self.source, loader)
        return self._fingerprint


@attrs.frozen
class PrivateParts:
    """For `build_fed_avg` and `train_model`. The guarantee needs all three, and both hooks of `attempts`."""

    cohorts: sampling.PoissonDataSource
    averaging: averaging_lib.Averaging
    attempts: attempts.Attempts


def _describe(settings: Any) -> str:
    """A `repr` that stays as ledgers recorded it when a class is renamed, or gains a field with a default."""
    if not attrs.has(type(settings)):
        return repr(settings)
    name = type(settings).__name__.replace("Hyperparameters", "Recipe")
    values = ((field, getattr(settings, field.name)) for field in attrs.fields(type(settings)))
    shown = (f"{f.name}={_describe(x)}" for f, x in values if f.name in _RECORDED_FIELDS.split() or x != f.default)
    return f"{name}({', '.join(shown)})"


def _server_rate(chosen: defaults.Hyperparameters, noise_multiplier: float) -> float:
    spec, optimizer = chosen.spec, chosen.server_optimizer
    if optimizer == "sgd":  # Its steps are small already.
        return 1.0
    rate = 1.0 if optimizer == "sgdm" else 0.2 if spec.architecture == "linear" else 0.03
    rate *= {"adagrad": 5, "rmsprop": 0.5}.get(optimizer, 1)
    if spec.architecture != "linear":
        return rate
    # The norm of the noise in a round's mean update, over the clip. Smaller steps average more of it away.
    noise = noise_multiplier * math.sqrt(spec.width * spec.units) / chosen.clients_per_round
    return rate / min(1 + 2 * noise, 10)
