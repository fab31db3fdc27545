"""From settings to a model and its training process, through the first pass or what a checkpoint kept of it."""

from collections.abc import Mapping
from typing import Any

import attrs
import tensorflow_federated as tff

from program import settings as settings_lib
from program_logic import defaults, user_code, warm_start
from program_logic.computations import averaging as averaging_lib
from program_logic.computations import clients, fed_avg
from program_logic.computations.first_pass import summaries
from program_logic.data.features import features as features_lib
from program_logic.data.source import SvmlightDataSource
from program_logic.models import model as model_lib


@attrs.frozen
class Prepared:
    """All that is known before round 1."""

    loader: clients.ClientLoader
    recipe: defaults.Hyperparameters
    model: model_lib.Model
    initial_weights: model_lib.Weights

    def process(
        self, settings: settings_lib.Settings, averaging: averaging_lib.Averaging | None, use_xla: bool
    ) -> tff.learning.templates.LearningProcess:
        return fed_avg.build_fed_avg(
            self.model,
            self.recipe.client,
            self.recipe.server(settings.rounds.total_rounds),
            initial_weights=self.initial_weights,
            loader=self.loader,
            averaging=averaging,
            seed=settings.rounds.seed,
            skip_bad_clients=settings.reading.skip_bad_clients,
            use_xla=use_xla,
        )


def build_loader(reading: settings_lib.Reading, private: bool = False) -> clients.ClientLoader:
    config = features_lib.load_feature_config(reading.feature_config) if reading.feature_config else None
    features = features_lib.Features(
        num_features=reading.num_features,
        hash_buckets=reading.hash_buckets,
        repeated_indices=reading.repeated_indices,
        config=config or features_lib.FeatureConfig(),
        preprocessing_keys_to_fns=user_code.load_functions(reading.preprocessing_fns)
        if reading.preprocessing_fns
        else {},
        required_fields_only=reading.required_fields_only,
        ignore_high_indices=private,
    )
    return clients.ClientLoader(features)


class FirstPass:
    """How a new run learns about its training clients. A private run has its own way."""

    def __init__(self, settings: settings_lib.Settings, source: SvmlightDataSource) -> None:
        self.settings, self.source = settings, source

    async def survey(self, loader: clients.ClientLoader, declared: summaries.Declared) -> summaries.PopulationSummary:
        return await summaries.survey(self.source, loader, declared, self.settings.reading.skip_bad_clients)

    def choose(self, profile: summaries.PopulationSummary, tuning: defaults.Tuning) -> defaults.Hyperparameters:
        return defaults.choose_recipe(profile, tuning)


async def prepare_new(
    settings: settings_lib.Settings,
    loader: clients.ClientLoader,
    first_pass: FirstPass,
    test: SvmlightDataSource | None = None,
) -> Prepared:
    """Makes the first pass over the training and the test clients, in the current context."""
    flags, head_fn = settings.model, _head_fn(settings.model)
    declared = summaries.Declared(
        flags.task, flags.label_values, flags.loss, flags.architecture, flags.hidden_units, flags.feature_scaling
    )
    warm = warm_start.WarmStart(flags.warm_start, loader.features) if flags.warm_start else None
    profile = await first_pass.survey(loader, warm.declare(declared) if warm else declared)
    profile = warm.widen(profile) if warm else profile
    if test:
        await summaries.check_test_clients(test, loader, profile.spec, settings.reading.skip_bad_clients)
    model = model_lib.Model(profile.spec, loader.features, head_fn)
    weights = defaults.initial_weights(model, profile, settings.rounds.seed)
    chosen = first_pass.choose(profile, defaults.Tuning(**attrs.asdict(settings.tuning)))
    return Prepared(loader, chosen, model, warm.carry_over(weights) if warm else weights)


def prepare_resumed(
    settings: settings_lib.Settings, loader: clients.ClientLoader, facts: Mapping[str, Any]
) -> Prepared:
    """Reads no client. The weights give only the shapes: their values, the scales too, are in the checkpoint."""
    chosen = defaults.Hyperparameters.from_json(facts["recipe"])
    model = model_lib.Model(chosen.spec, loader.features, _head_fn(settings.model))
    return Prepared(loader, chosen, model, model.initial_weights(spread=0))


def _head_fn(flags: settings_lib.Model) -> Any:
    return user_code.load_function(flags.model) if flags.architecture == "custom" else None
