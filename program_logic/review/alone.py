"""Was joining better than training alone? Trains a site on its own rows, and scores both models at that site."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
import tensorflow_federated as tff

from program_logic import errors, processes, training
from program_logic import job as job_lib
from program_logic.data.source import SvmlightDataSource
from program_logic.models.metrics import names
from program_logic.models.model import Weights

log = logging.getLogger("fedlight")

_MOST_CLIENTS = 50


class Comparison(NamedTuple):
    """One site's line. What is unknown, or was not let out, is None.

    Attributes:
      site: A host's name or, in a simulation, a client's id.
      metric: The name of the score.
      rows: In the site's training files.
      held_out: Which rows were scored: its own "test" or "validation" rows or, if it has neither, "all test" rows.
      held_out_rows: How many those are.
      alone: The score of the model that it trained alone.
      federated: The score of the federation's model.
    """

    site: str
    metric: str
    rows: int | None = None
    held_out: str | None = None
    held_out_rows: int | None = None
    alone: float | None = None
    federated: float | None = None

    @classmethod
    def told(cls, site: str, metric: str, fields: Mapping[str, Any]) -> "Comparison":
        """The line in a host's answer. That is another organisation's input, so only what fits is taken."""
        numbers: dict[str, Any] = {name: fields.get(name) for name in ("rows", "held_out_rows", "alone", "federated")}
        if fields.get("held_out") not in ("test", "validation") or type(numbers["held_out_rows"]) is not int:
            return cls(site, metric)
        sound = {name: n for name, n in numbers.items() if type(n) in (int, float) and abs(n) < 1e100}
        return cls(site, metric, held_out=fields["held_out"], **sound)

    @property
    def gain(self) -> float | None:
        """How much better the federation's model scores."""
        if self.alone is None or self.federated is None:
            return None
        return (self.federated - self.alone) * (-1 if self.metric in names.LOWER_IS_BETTER else 1)

    def __str__(self) -> str:
        if self.gain is None:
            return f"{self.site}: no comparison with training alone could be made"
        scores = f"{names.TITLES[self.metric]} {self.alone:.4g} alone and {self.federated:.4g} federated"
        return f"{self.site}: {scores}, on {self.held_out_rows:,} {self.held_out} rows"


async def compare_sites(
    built: processes.Processes,
    weights: Weights,
    metric: str,
    train: SvmlightDataSource,
    test: SvmlightDataSource | None,
    should_stop: Callable[[], bool] | None = None,
) -> list[Comparison]:
    """A line for each of the current context's hosts, which makes its own, or else for each client of `train`.

    Args:
      built: The federation's job.
      weights: The federation's model.
      metric: The name of the score to compare.
      train: All training clients.
      test: All test clients. In a simulation, one belongs to the training client of the same id.
      should_stop: As for `train_model`.
    """
    context, tested = tff.framework.get_context_stack().current, test.clients if test else ()
    if getattr(context, "site_names", None):
        log.info("Training each site alone.")
        return context.compare_alone(built.training.next, weights, metric, train=train.clients, test=tested)
    assert built.job.hyperparameters
    chosen = np.sort(np.random.default_rng(0).permutation(len(train.clients))[:_MOST_CLIENTS])
    log.info("Training %d of %s clients alone.", len(chosen), f"{len(train.clients):,}")
    found, by_id = [], {client.id: client for client in tested}
    for client in (train.clients[at] for at in chosen):
        own = SvmlightDataSource([client], train.seed, 1)
        own_test = SvmlightDataSource([by_id[client.id]], sites=1) if client.id in by_id else None
        shared = not (own_test or built.job.hyperparameters.client.validation_fraction)
        line = await compare(client.id, built, weights, metric, own, test if shared else own_test, should_stop)
        found.append(line._replace(held_out="all test") if shared and test else line)
        log.info("%s.", found[-1])
    return found


async def compare(
    site: str,
    built: processes.Processes,
    weights: Weights,
    metric: str,
    train: SvmlightDataSource,
    test: SvmlightDataSource | None,
    should_stop: Callable[[], bool] | None = None,
) -> Comparison:
    """One site's line, from its own `train` and `test` clients in the current context. Its model is thrown away."""
    assert built.job.hyperparameters
    source, fraction = (test, 1) if test else (train, built.job.hyperparameters.client.validation_fraction)
    line = Comparison(site, metric, int((await built.evaluator(train)(weights))["rows"]))
    if not fraction:
        return line
    federated = await built.evaluator(source, fraction)(weights)
    line = line._replace(held_out="test" if test else "validation", held_out_rows=int(federated["rows"]))
    if not line.held_out_rows:
        return line
    line = line._replace(federated=_number(federated[metric]))
    try:
        with _quietly():
            own, own_weights = await _train(_own_job(built, None if test else fraction), train, should_stop)
    except errors.SiteError:
        raise
    except errors.UserError as error:
        log.warning("Warning: %s cannot train alone: %s", site, error)
        return line
    return line._replace(alone=_number((await own.evaluator(source, fraction)(own_weights))[metric]))


def _own_job(built: processes.Processes, fraction: float | None) -> job_lib.Job:
    """The job as the user gave it, with the task, labels and columns that it came to, and no need of privacy."""
    job, spec = built.job, built.model.spec
    model = attrs.evolve(
        job.model,
        task=spec.task,
        labels=job.model.labels or ",".join(map(built.model.features.label_name, spec.labels)) or None,
        validation_fraction=fraction or job.model.validation_fraction,
    )
    if job.model.warm_start:  # A site has no copy of that model, so it starts the same kind afresh.
        kind = job.model.model if spec.architecture == "custom" else spec.architecture
        model = attrs.evolve(model, model=kind, hidden_units=spec.hidden_units, warm_start=None)
    reading = attrs.evolve(job.reading, feature_names=None)
    return attrs.evolve(job, reading=reading, model=model, privacy=job_lib.Privacy(), hyperparameters=None, noise=None)


async def _train(
    job: job_lib.Job, source: SvmlightDataSource, should_stop: Callable[[], bool] | None
) -> tuple[processes.Processes, Weights]:
    job, start = await processes.complete_job(job, source)
    assert job.hyperparameters
    built = processes.build_processes(job, start)
    result = await training.train_model(
        train_process=built.training,
        train_data_source=built.cohorts(source),
        train_per_round_clients=job.hyperparameters.clients_per_round,
        train_total_rounds=job.total_rounds,
        validator=built.validator(source),
        should_stop=should_stop,
        program_state_manager=_NoCheckpoints(),
        checkpoint_every_k_rounds=0,
        model_output_manager=tff.program.MemoryReleaseManager(),
    )
    return await built.with_threshold(result.weights, source), result.weights


class _NoCheckpoints(tff.program.ProgramStateManager):
    async def get_versions(self) -> None:
        return None

    async def load(self, version: int, structure: Any) -> Any:
        raise tff.program.ProgramStateNotFoundError(version)

    async def save(self, program_state: Any, version: int) -> None:
        """Nothing of a site's own model is kept."""


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Drops what this thread logs, which would pass for news of the federation's run."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_of_another_thread)


def _number(score: float) -> float | None:
    return float(score) if math.isfinite(score) else None
