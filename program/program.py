"""The federated program: it builds the components and hands them to `train_model`."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from program import demo, identity
from program.outputs.folder import OutputFolder, open_folder
from program.outputs.record import RunRecord, population
from program.runtimes.selection import Clients, Runtime, open_runtime
from program.settings import Settings


def run(settings: Settings, command: Sequence[str]) -> None:
    """Trains, resumes, or finds the run finished. `command` goes into the report."""
    shaping = identity.shaping_settings(settings)
    with open_folder(settings.output_dir) as folder, open_runtime(settings.runtime) as runtime:
        data = attrs.astuple(settings.data) if settings.data.train_data else demo.write_digits(folder.path / ".digits")
        train, test = map(runtime.list_clients, data)
        record = RunRecord(shaping, population(train), population(test))
        facts = folder.saved_facts(record, settings.rounds.total_rounds)
        if not folder.is_finished(settings.rounds.total_rounds):
            asyncio.run(_train(settings, command, folder, runtime, train, test, record, facts))
        print(folder.closing_message())


async def _train(
    settings: Settings,
    command: Sequence[str],
    folder: OutputFolder,
    runtime: Runtime,
    train: Clients,
    test: Clients,
    record: RunRecord,
    facts: Mapping[str, Any] | None,
) -> None:
    # These import TensorFlow, which a refused or finished run does not wait for.
    from program import preparation, privacy
    from program.outputs import managers, report
    from program_logic import training
    from program_logic.computations import evaluation
    from program_logic.models import serving

    rounds, outputs = settings.rounds, settings.outputs
    train_source, test_source = runtime.source(train, rounds.seed), runtime.source(test) if test else None
    regime = privacy.choose_regime(settings, train_source, test, folder)
    loader = preparation.build_loader(settings.reading, regime.private)
    if facts is None:
        prepared = await preparation.prepare_new(settings, loader, regime, test_source)
    else:
        prepared = preparation.prepare_resumed(settings, loader, facts)
    await regime.begin(prepared, facts)
    model, process = prepared.model, prepared.process(settings, regime.averaging(), runtime.has_xla)
    skip = settings.reading.skip_bad_clients

    with managers.open_managers(
        folder,
        attrs.evolve(record, facts=facts or {"recipe": prepared.recipe.to_json(), **regime.facts()}),
        total_rounds=rounds.total_rounds,
        keep_checkpoints=outputs.keep_checkpoints,
        keep_every_k=outputs.keep_every_k,
        export=lambda directory, weights: serving.export_model(directory, model, weights),
        describe=lambda: {"task": model.spec.task, "privacy": regime.privacy_spent()},
        write_report=lambda path, result: report.write_report(
            path,
            metrics_dir=folder.metrics,
            evaluation=result.evaluation,
            model=model,
            weights=result.weights,
            privacy=regime.privacy_spent(),
            command=command,
        ),
    ) as release_managers:
        await training.train_model(
            train_process=process,
            train_data_source=regime.cohorts(),
            train_per_round_clients=prepared.recipe.clients_per_round,
            train_total_rounds=rounds.total_rounds,
            should_discard_round=regime.discard_rule(),
            max_round_retries=rounds.max_round_retries,
            begin_attempt=regime.begin_attempt,
            checkpoint_every_k_rounds=outputs.checkpoint_every_k_rounds,
            release_every_n_rounds=outputs.release_every_n_rounds,
            evaluate=test_source and evaluation.Evaluator(model, test_source, loader=loader, skip_bad_clients=skip),
            evaluation_periodicity=outputs.evaluate_every_n_rounds,
            **release_managers,
        )
    if not regime.private:  # A round's bytes tell the size of its cohort.
        runtime.log_traffic(process.next)
