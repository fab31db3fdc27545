"""Our loop with TFF's processes, and TFF's loop with ours."""

import asyncio
import csv
import datetime
import functools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from absl import logging as absl_logging
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples import stock_fed_avg
from program.outputs.checkpoints import CheckpointManager
from program.runtimes.embedded import EmbeddedContext
from program_logic import SvmlightDataSource, train_model
from program_logic.computations import client_update, evaluation, fed_avg, server_update
from program_logic.models.model import Model, ModelSpec

X = np.random.default_rng(0).normal(size=(6, 8, 2)).round(2)  # [clients, rows, features]
Y = X[..., 0] > X[..., 1]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    for client, (rows, labels) in enumerate(zip(X, Y, strict=True)):
        lines = (f"{label:d} 0:{a} 1:{b}\n" for (a, b), label in zip(rows, labels.astype(int), strict=True))
        (folder / str(client)).write_text("".join(lines))
    with tff.framework.get_context_stack().install(EmbeddedContext()):
        yield folder


def expected_weights(data, rounds):
    """With one batch a client and equal sizes, FedAvg is gradient descent on each cohort's rows."""
    iterator, weights = SvmlightDataSource(data).client_ids().iterator(), np.zeros(3)
    for _ in range(rounds):
        cohort = list(map(int, iterator.select(4)))
        x = np.c_[X[cohort].reshape(-1, 2), np.ones(32)]
        weights -= 0.5 * x.T @ (1 / (1 + np.exp(-x @ weights)) - Y[cohort].ravel()) / 32
    return weights


def flat(trainable):
    return np.concatenate([np.ravel(weight) for weight in trainable])


def test_the_example_trains_a_keras_model(data, tmp_path):
    stock_fed_avg.main(str(data), 1, tmp_path)
    weights = asyncio.run(tff.program.SavedModelFileReleaseManager(tmp_path / "models").get_value("final"))
    np.testing.assert_allclose(flat(weights.trainable), expected_weights(data, 10), atol=1e-5)
    assert np.genfromtxt(tmp_path / "train.csv", delimiter=",", names=True)["key"].tolist() == list(range(1, 11))


# The example is the fourth combination.
@pytest.mark.parametrize(
    ("functional", "loop"), [(False, "DATASET_ITERATOR"), (True, "DATASET_ITERATOR"), (True, "DATASET_REDUCE")]
)
def test_our_loop_resumes_a_stock_process(data, tmp_path, functional, loop):
    source = SvmlightDataSource(data)
    clients = source.client_data(1).preprocess(lambda rows: rows.map(lambda row: (row["x"], [row["y"]])).batch(8))
    loss, spec = tf.keras.losses.BinaryCrossentropy, clients.element_type_structure

    def keras_fn():
        return tf.keras.Sequential([tf.keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros", input_shape=[2])])

    if functional:
        model = tff.learning.models.functional_model_from_keras(keras_fn, loss(), spec)
    else:
        model = lambda: tff.learning.models.from_keras_model(keras_fn(), loss(), spec)  # noqa: E731
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model, tff.learning.optimizers.build_sgdm(0.5), loop_implementation=tff.learning.LoopImplementation[loop]
    )
    process = tff.simulation.compose_dataset_computation_with_learning_process(clients.dataset_computation, process)
    for rounds in (1, 3):
        training = train_model(
            train_process=process,
            train_data_source=source.client_ids(),
            train_per_round_clients=4,
            train_total_rounds=rounds,
            program_state_manager=CheckpointManager(tmp_path),
            model_output_manager=tff.program.MemoryReleaseManager(),
        )
        result = asyncio.run(training)
    np.testing.assert_allclose(flat(result.weights.trainable), expected_weights(data, 3), atol=1e-5)


@pytest.fixture(scope="module")
def ours():
    model = Model(ModelSpec("binary", 2, (0, 1)))
    server = server_update.ServerSettings(tff.learning.optimizers.build_sgdm(1.0))
    return fed_avg.build_fed_avg(model, client_update.ClientSettings(0.5), server), evaluation.build_evaluation(model)


@pytest.mark.parametrize(
    ("loop", "state_manager"),
    [
        (tff.learning.programs.train_model, tff.program.FileProgramStateManager),
        (tff.learning.programs.train_model, CheckpointManager),
        (train_model, CheckpointManager),
    ],
    ids=["all stock", "stock loop", "our loop"],
)
def test_our_process_resumes_with_a_stock_evaluation_manager(data, ours, tmp_path, loop, state_manager):
    source, scores = SvmlightDataSource(data, sites=2), tff.program.MemoryReleaseManager()
    for rounds in (1, 2):
        evaluation_manager = tff.learning.programs.EvaluationManager(
            source,
            aggregated_metrics_manager=scores,
            create_state_manager_fn=lambda name: state_manager(tmp_path / name),
            create_process_fn=lambda name: (ours[1], None),
            cohort_size=len(X),
            duration=datetime.timedelta(0),
        )
        training = loop(
            train_process=ours[0],
            train_data_source=source,
            train_per_round_clients=4,
            train_total_rounds=rounds,
            program_state_manager=state_manager(tmp_path / "training"),
            model_output_manager=tff.program.MemoryReleaseManager(),
            evaluation_manager=evaluation_manager,
            evaluation_periodicity=1,
        )
        asyncio.run(training)
        *table, bias = expected_weights(data, rounds)
        loss = np.logaddexp(0, np.where(Y, -1, 1) * (X @ table + bias)).mean()
        assert scores.values()[rounds]["model_metrics"]["loss"] == pytest.approx(loss, abs=1e-5)


def test_stock_managers_take_the_place_of_ours_and_resume(data, ours, tmp_path, caplog, request):
    source = SvmlightDataSource(data, sites=2)
    evaluate = evaluation.Evaluator(Model(ModelSpec("binary", 2, (0, 1))), source)

    class Crash(Exception):
        pass

    async def crash(weights):
        raise Crash

    def metrics_manager(name):
        csv_file = tff.program.CSVFileReleaseManager(tmp_path / f"{name}.csv")
        tensorboard = tff.program.TensorBoardReleaseManager(tmp_path / name)
        return tff.program.GroupingReleaseManager([csv_file, tensorboard, tff.program.LoggingReleaseManager()])

    def train(evaluate):
        training = train_model(
            train_process=ours[0],
            train_data_source=source,
            train_per_round_clients=4,
            train_total_rounds=4,
            program_state_manager=tff.program.FileProgramStateManager(tmp_path / "checkpoints"),
            checkpoint_every_k_rounds=2,
            model_output_manager=models,
            release_every_n_rounds=1,
            train_metrics_manager=metrics_manager("train"),
            evaluate=evaluate,
            evaluation_periodicity=3,
            evaluation_metrics_manager=metrics_manager("test"),
        )
        return asyncio.run(training)

    models = tff.program.SavedModelFileReleaseManager(tmp_path / "models")
    with pytest.raises(Crash):  # After the metrics of round 3, with round 2 saved.
        train(crash)
    request.addfinalizer(functools.partial(absl_logging.set_verbosity, absl_logging.get_verbosity()))
    absl_logging.set_verbosity(absl_logging.INFO)
    result = train(evaluate)

    for key, rounds in (("round_1", 1), ("round_3", 3), ("final", 4)):
        weights = asyncio.run(models.get_value(key))
        np.testing.assert_allclose(flat(weights.trainable), expected_weights(data, rounds), atol=1e-5)
    for name, rounds in (("train", [1, 2, 3, 4]), ("test", [3, 4])):
        with (tmp_path / f"{name}.csv").open() as file:
            rows = list(csv.DictReader(file))
        assert [int(row["key"]) for row in rows] == rounds
        losses = {int(row["key"]): float(row["loss"]) for row in rows}
        events = EventAccumulator(str(tmp_path / name)).Reload().Tensors("loss")
        assert {event.step: tf.make_ndarray(event.tensor_proto) for event in events} == pytest.approx(losses)
    assert losses[4] == result.evaluation["loss"]
    assert [record.args[0] for record in caplog.records if "key" in record.msg] == [3, 3, 4, 4]
