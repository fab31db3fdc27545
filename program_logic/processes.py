"""From a job to its federated computations. The commands, a checkpoint and a site all build them here."""

import copy
import functools

import attrs
import tensorflow_federated as tff

from program_logic import defaults, user_code, warm_start
from program_logic.computations import clients, evaluation, fed_avg, steps
from program_logic.computations.aggregation import averaging, private_steps, rounding_steps
from program_logic.computations.first_pass import columns, summaries
from program_logic.data.features import features as features_lib
from program_logic.data.source import SvmlightDataSource
from program_logic.job import Job, Reading
from program_logic.models import model as model_lib
from program_logic.privacy.run import PrivateRun

steps.named(columns.count_buckets)


class Processes:
    """What a job computes. Each part is built on first use, and all but `loader` need a completed job."""

    def __init__(self, job: Job, initial_weights: model_lib.Weights | None, use_xla: bool | None) -> None:
        self.job, self._initial_weights, self._use_xla = job, initial_weights, use_xla
        self.steps: dict[tuple, tff.Computation] = {}  # What each `steps.builder` has built for this job.

    @functools.cached_property
    def loader(self) -> clients.ClientLoader:
        """Reads, decodes and preprocesses the clients' files."""
        if self.job.released:
            path = self.job.reading.preprocessing_fns
            functions = user_code.load_functions(path) if path else {}
            return clients.ClientLoader(features_lib.Features.from_settings(self.job.released["features"], functions))
        loader = copy.copy(build_loader(self.job.reading, self.job.private, tuple(self.job.files.values())))
        loader.processes = self
        return loader

    @functools.cached_property
    def model(self) -> model_lib.Model:
        if self.job.released:
            return _model(self.job, model_lib.ModelSpec(**self.job.released["spec"]), self.loader)
        assert self.job.hyperparameters, "The job has not been completed."
        return _model(self.job, self.job.hyperparameters.spec, self.loader)

    @functools.cached_property
    def training(self) -> tff.learning.templates.LearningProcess:
        """See `fed_avg.build_fed_avg`."""
        job, model, chosen = self.job, self.model, self.job.hyperparameters
        assert chosen
        process = fed_avg.build_fed_avg(
            model,
            chosen.client,
            chosen.server(job.rounds.total_rounds),
            initial_weights=self._initial_weights or model.initial_weights(spread=0),
            loader=self.loader,
            averaging=averaging.Averaging(*_aggregation_steps(job, chosen.clients_per_round)),
            seed=job.rounds.seed,
            skip_bad_clients=job.reading.skip_bad_clients,
            use_xla=self._use_xla,
        )
        steps.label(process.next, self, "round")
        return process

    def evaluator(self, source: SvmlightDataSource) -> evaluation.Evaluator:
        """Scores weights on the clients of `source`."""
        skip = self.job.reading.skip_bad_clients
        return evaluation.Evaluator(self.model, source, loader=self.loader, skip_bad_clients=skip)


@steps.builder("round", kind="training")
def _build_round(loader: clients.ClientLoader) -> tff.Computation:
    return loader.processes.training.next


def build_processes(
    job: Job, initial_weights: model_lib.Weights | None = None, use_xla: bool | None = None
) -> Processes:
    """The computations of `job`. Building them runs the Python files in `job.paths`.

    Args:
      job: From `complete_job`, or from `Job.from_json`.
      initial_weights: From `complete_job`. Leave them out where the weights come from a checkpoint or a coordinator.
      use_xla: Whether to compile the round. By default, if the current context can.
    """
    return Processes(job, initial_weights, use_xla)


async def complete_job(
    job: Job, train: SvmlightDataSource, test: SvmlightDataSource | None = None, private_run: PrivateRun | None = None
) -> tuple[Job, model_lib.Weights]:
    """Makes the first pass in the current context, and returns the completed job and the weights to start from.

    Args:
      job: What the user asked for.
      train: The training clients.
      test: The test clients, which are only checked.
      private_run: What pays for reading `train`. A private job needs it, and no other takes it.

    Raises:
      UserError: If a file is bad, or the clients do not fit the job.
    """
    if job.private != (private_run is not None):
        raise ValueError("`private_run` goes with a job that has `dp_epsilon`, and with no other.")
    loader, asked, skip = build_processes(job).loader, job.model, job.reading.skip_bad_clients
    ignore = job.reading.on_mismatch == "ignore"
    declared = summaries.Declared(
        asked.task, asked.label_values, asked.loss, asked.architecture, asked.hidden_units, asked.feature_scaling
    )
    warm = warm_start.WarmStart(asked.warm_start, loader.features) if asked.warm_start else None
    declared = warm.declare(declared) if warm else declared
    if private_run:
        summary = await private_run.survey(loader, declared)
    else:
        summary = await summaries.survey(train, loader, declared, skip, ignore)
    summary = warm.widen(summary) if warm else summary
    if test:
        await summaries.check_test_clients(test, loader, summary.spec, skip, ignore)
    weights = defaults.initial_weights(_model(job, summary.spec, loader), summary, job.rounds.seed)
    if private_run:
        chosen, noise = private_run.choose(summary, job.tuning, job.privacy.dp_clip)
    else:
        chosen, noise = defaults.choose_recipe(summary, job.tuning), None
    return attrs.evolve(job, hyperparameters=chosen, noise=noise), warm.carry_over(weights) if warm else weights


def _aggregation_steps(job: Job, clients_per_round: int) -> list[averaging.Step]:
    stack: list[averaging.Step] = []
    if job.private:
        assert job.noise, "The job has not been completed."
        stack.append(private_steps.Clipping(job.noise.initial_clip, job.noise.adaptive_clip))
        stack.append(
            private_steps.GaussianNoise(job.noise.noise_multiplier, clients_per_round, job.noise.adaptive_clip)
        )
    if job.rounds.update_dtype == "bfloat16":
        stack.append(rounding_steps.Bfloat16())
    if job.secure_sum_bound:
        stack.append(rounding_steps.SecureSum(job.secure_sum_bound))
    return stack


@functools.lru_cache(maxsize=4)
def build_loader(reading: Reading, private: bool, contents: tuple[bytes, ...] = ()) -> clients.ClientLoader:
    """A job has one loader before and after it is completed, so files are parsed once. `contents` is its `files`."""
    config, functions = reading.feature_config, reading.preprocessing_fns
    features = features_lib.Features(
        num_features=reading.num_features,
        hash_buckets=reading.hash_buckets,
        repeated_indices=reading.repeated_indices,
        config=features_lib.load_feature_config(config) if config else features_lib.FeatureConfig(),
        preprocessing_keys_to_fns=user_code.load_functions(functions) if functions else {},
        required_fields_only=reading.required_fields_only,
        ignore_high_indices=private,
        weighted_labels=reading.weighted_labels,
    )
    return clients.ClientLoader(features)


def _model(job: Job, spec: model_lib.ModelSpec, loader: clients.ClientLoader) -> model_lib.Model:
    head_fn = user_code.load_function(job.model.model) if "model" in job.paths else None
    return model_lib.Model(spec, loader.features, head_fn)
