"""The library in TFF's own `NativeFederatedContext`, where the engine interprets the whole federated computation."""

import asyncio

import grpc
import numpy as np
import pytest
import tensorflow_federated as tff

from program.outputs.checkpoints import CheckpointManager
from program.runtimes.embedded import EmbeddedContext
from program.site.engine import relay, sandbox
from program_logic import SvmlightDataSource, train_model
from program_logic.computations.clients import ClientLoader
from program_logic.computations.evaluation import Evaluator
from program_logic.computations.first_pass import summaries
from program_logic.computations.stock_averaging import StockAveraging
from program_logic.models.model import Model


def native_context(address):
    """As TFF's local context, but on a confined worker in place of one that is open to the network."""
    stub = tff.framework.RemoteExecutorGrpcStub(
        grpc.insecure_channel(address, [("grpc.default_authority", "localhost")])
    )

    def executor(cardinalities):
        # Nothing is disposed of, since the worker has ended by the time the last values are collected.
        remote = tff.framework.RemoteExecutor(stub, dispose_batch_size=10**6)
        remote.set_cardinalities({tff.CLIENTS: 0, **cardinalities})
        return remote

    executors = tff.framework.ResourceManagingExecutorFactory(executor)
    compiler = tff.backends.native.desugar_and_transform_to_native
    return tff.program.NativeFederatedContext(tff.framework.AsyncExecutionContext(executors, compiler))


def test_the_first_pass_training_and_evaluation(tmp_path, deal_clients, bubblewrap, build_process):
    for number, path in enumerate(sorted((deal_clients(tmp_path) / "all").iterdir())):
        path.rename(path.with_name(f"{number}.svm"))  # TFF's own contexts take only ASCII strings.
    source, loader = SvmlightDataSource(tmp_path / "all"), ClientLoader()
    process = build_process(StockAveraging(tff.learning.robust_aggregator()))

    async def job(checkpoints):
        summary = await summaries.survey(source, loader, summaries.Declared(feature_scaling="none"))
        return await train_model(
            train_process=process,
            train_data_source=source,
            train_per_round_clients=3,
            train_total_rounds=2,
            program_state_manager=CheckpointManager(tmp_path / checkpoints),
            model_output_manager=tff.program.MemoryReleaseManager(),
            evaluate=Evaluator(Model(summary.spec), source, loader=loader),
        )

    results = {}
    with relay.serving_in_background(sandbox.Sandbox({str(tmp_path): str(tmp_path)})) as address:
        for name, context in (("native", native_context(address)), ("embedded", EmbeddedContext())):
            with tff.framework.get_context_stack().install(context):
                results[name] = asyncio.run(job(name))
    tables = [result.weights.trainable[0] for result in results.values()]
    np.testing.assert_allclose(*tables, atol=1e-6)
    assert tables[0].any()
    assert results["native"].evaluation["loss"] == pytest.approx(results["embedded"].evaluation["loss"])
