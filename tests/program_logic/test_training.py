"""`train_model` on a process that adds up its clients' paths, which are numbers."""

import asyncio
import collections
import csv
import threading

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from program.outputs.checkpoints import CheckpointManager
from program.runtimes.embedded import EmbeddedContext
from program_logic import errors, training
from program_logic.data.population.listing import Client
from program_logic.data.source import SvmlightDataSource
from program_logic.training_rounds import RetriesExhaustedError, unsound_round

SOURCE = SvmlightDataSource([Client(f"{i:02}", str(i)) for i in range(1, 100)], seed=1, sites=1)
Output = tff.learning.templates.LearningProcessOutput


@pytest.fixture(scope="module")
def process():
    number = tff.tensorflow.computation(lambda paths: tf.reduce_sum(tf.strings.to_number(paths)))
    add = tff.tensorflow.computation(lambda state, step: (state[0] + step, state[1] + 1))

    @tff.federated_computation
    def initialize():
        return tff.federated_value((np.float32(0), np.int32(0)), tff.SERVER)

    @tff.federated_computation(initialize.type_signature.result, SOURCE.federated_type)
    def next_round(state, paths):
        total = tff.federated_sum(tff.federated_map(number, paths))
        metrics = collections.OrderedDict(
            client_work=collections.OrderedDict(train=collections.OrderedDict(loss=total))
        )
        return Output(tff.federated_map(add, (state, total)), tff.federated_zip(metrics))

    state_type = initialize.type_signature.result.member
    get_weights = tff.tensorflow.computation(lambda state: state[0], state_type)
    set_weights = tff.tensorflow.computation(lambda state, weights: (weights, state[1]), state_type, np.float32)
    with tff.framework.get_context_stack().install(EmbeddedContext()):
        yield tff.learning.templates.LearningProcess(initialize, next_round, get_weights, set_weights)


@pytest.fixture
def train(process, tmp_path):
    def run(rounds, **overrides):
        arguments = {
            "train_process": process,
            "train_data_source": SOURCE,
            "train_per_round_clients": 2,
            "train_total_rounds": rounds,
            "program_state_manager": CheckpointManager(tmp_path / "checkpoints", keep_total=0),
            "model_output_manager": tff.program.MemoryReleaseManager(),
        }
        return asyncio.run(training.train_model(**arguments | overrides))

    return run


def cohort_sums(count):
    iterator = SOURCE.iterator()
    return [sum(map(int, iterator.select(2)[0])) for _ in range(count)]


def saved_rounds(tmp_path):
    return asyncio.run(CheckpointManager(tmp_path / "checkpoints").get_versions())


async def negate(weights):
    return {"score": -weights}


def test_each_output_keeps_its_own_period_and_the_last_round_gets_all(train, tmp_path):
    models, metrics, tests, results = (tff.program.MemoryReleaseManager() for _ in range(4))
    result = train(
        7,
        checkpoint_every_k_rounds=3,
        release_every_n_rounds=5,
        evaluation_periodicity=2,
        evaluate=negate,
        model_output_manager=models,
        train_metrics_manager=metrics,
        evaluation_metrics_manager=tests,
        result_manager=results,
    )
    totals = np.cumsum([0, *cohort_sums(7)])
    assert result == (7, totals[7], {"score": -totals[7]}, None) == results.values()[7]
    assert models.values() == {"round_5": totals[5], "final": totals[7]}
    assert tests.values() == {number: {"score": -totals[number]} for number in (2, 4, 6, 7)}
    assert [row["loss"] for row in metrics.values().values()] == cohort_sums(7)
    assert list(metrics.values()[1]) == ["loss", "retries", "seconds"]
    assert saved_rounds(tmp_path) == [0, 3, 6, 7]


def test_a_retry_rolls_back_and_takes_a_fresh_cohort(train):
    verdicts, attempts, metrics = iter([False, True, True, False, False]), [], tff.program.MemoryReleaseManager()

    def begin_attempt(state, number, attempt):
        attempts.append((number, attempt, state[1]))
        return state[0], state[1] + np.int32(10)

    result = train(
        3, should_discard_round=lambda _: next(verdicts), begin_attempt=begin_attempt, train_metrics_manager=metrics
    )
    assert result.weights == np.take(cohort_sums(5), [0, 3, 4]).sum()
    assert attempts == [(1, 0, 0), (2, 0, 11), (2, 1, 11), (2, 2, 11), (3, 0, 22)]
    assert [row["retries"] for row in metrics.values().values()] == [0, 2, 0]


def test_retries_end_with_the_reason_and_the_completed_rounds_are_saved(train, tmp_path):
    verdicts, models = iter([False, False, "too odd", "too odd"]), tff.program.MemoryReleaseManager()
    with pytest.raises(RetriesExhaustedError, match=r"round 3 was discarded.*retries \(1\).*: too odd"):
        train(5, should_discard_round=lambda _: next(verdicts), max_round_retries=1, model_output_manager=models)
    assert not models.values()
    assert saved_rounds(tmp_path) == [0, 2]
    assert train(5).weights == sum(cohort_sums(5))


def test_stop_training_finishes_at_the_last_completed_round_every_time(train, tmp_path):
    def begin_attempt(state, number, attempt):
        if number > 4:
            raise training.StopTraining("the budget is spent")
        return state

    for _ in range(2):
        results = tff.program.MemoryReleaseManager()
        with pytest.raises(training.StopTraining, match="budget"):
            train(9, begin_attempt=begin_attempt, evaluate=negate, result_manager=results)
        total = sum(cohort_sums(4))
        assert results.values() == {4: (4, total, {"score": -total}, None)}
        assert saved_rounds(tmp_path) == [0, 4]


def test_an_interruption_saves_and_releases_no_model(train, tmp_path):
    metrics, models = tff.program.MemoryReleaseManager(), tff.program.MemoryReleaseManager()
    with pytest.raises(training.TrainingInterrupted, match="after round 3"):
        train(9, should_stop=lambda: 3 in metrics.values(), train_metrics_manager=metrics, model_output_manager=models)
    assert not models.values()
    assert saved_rounds(tmp_path) == [0, 3]
    with pytest.raises(errors.UserError, match="already reached round 3"):
        train(2)
    assert train(9).weights == sum(cohort_sums(9))


def test_rounds_go_on_during_a_save_and_its_failure_ends_the_run(train, tmp_path):
    later_round_began, models = threading.Event(), tff.program.MemoryReleaseManager()

    class FailsLate(CheckpointManager):
        def save_blocking(self, program_state, version):
            if version == 2:
                raise OSError(f"overlapped: {later_round_began.wait(10)}")
            super().save_blocking(program_state, version)

    def begin_attempt(state, number, attempt):
        if number == 4:
            later_round_began.set()
        return state

    with pytest.raises(OSError, match="overlapped: True"):
        train(
            4,
            program_state_manager=FailsLate(tmp_path),
            checkpoint_every_k_rounds=2,
            begin_attempt=begin_attempt,
            model_output_manager=models,
        )
    assert not models.values()


@pytest.mark.parametrize(
    "role", ["model_output_manager", "train_metrics_manager", "evaluation_metrics_manager", "result_manager"]
)
def test_a_failed_release_fails_the_run(train, role):
    class Broken(tff.program.ReleaseManager):
        async def release(self, value, key):
            raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        train(1, evaluate=negate, **{role: Broken()})


def test_stock_managers_resume_too(train, tmp_path):
    for rounds in (2, 4):
        result = train(
            rounds,
            program_state_manager=tff.program.FileProgramStateManager(tmp_path / "stock"),
            train_metrics_manager=tff.program.CSVFileReleaseManager(tmp_path / "train.csv"),
            model_output_manager=tff.program.SavedModelFileReleaseManager(tmp_path / "models"),
        )
    assert result.weights == sum(cohort_sums(4))
    with (tmp_path / "train.csv").open() as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == cohort_sums(4)
    assert (
        asyncio.run(tff.program.SavedModelFileReleaseManager(tmp_path / "models").get_value("final")) == result.weights
    )


def test_references_are_materialized(train):
    class Reference(tff.program.MaterializableValueReference):
        type_signature = tff.TensorType(np.float32)

        def __init__(self, value):
            self.value = value

        async def get_value(self):
            return self.value

    class Lazy(EmbeddedContext):
        def invoke(self, comp, arg):
            return tf.nest.map_structure(Reference, super().invoke(comp, arg))

    with tff.framework.get_context_stack().install(Lazy()):
        assert train(2).weights == sum(cohort_sums(2))


@pytest.mark.parametrize(
    ("train_metrics", "finalizer", "state", "reason"),
    [
        ({"loss": 0.5, "rows": 3}, {"update_non_finite": 0}, 0.0, ""),
        ({"loss": np.nan, "rows": 0}, {"update_non_finite": 0}, 0.0, "its clients had no rows"),
        ({"loss": 0.0, "num_examples": 0}, {"update_non_finite": 0}, 0.0, "its clients had no rows"),
        ({"loss": np.float32("inf"), "rows": 3}, {"update_non_finite": 0}, 0.0, "its loss is not finite"),
        ({"epsilon": 1.0}, {"update_non_finite": 0}, 0.0, ""),
        ({"epsilon": 1.0}, {"update_non_finite": 1}, 0.0, "its weights are not finite"),
        ((), (), [np.float32([1, np.nan]), b"text"], "its weights are not finite"),
        ((), (), [np.float32([1, 2]), b"text"], ""),
    ],
)
def test_the_default_rule(train_metrics, finalizer, state, reason):
    output = Output(state, {"client_work": {"train": train_metrics}, "finalizer": finalizer})
    assert unsound_round(output).partition(" (")[0] == reason
