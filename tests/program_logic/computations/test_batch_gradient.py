"""A round of one gradient, against NumPy on the pooled rows, and the scaling that every path must share."""

import asyncio

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from scipy import special

import program_logic as fl
from program_logic import options
from program_logic.computations import server_update
from program_logic.computations.at_site import row_sampling
from program_logic.data.population import sampling

PLAIN_SERVER = fl.ServerSettings(tff.learning.optimizers.build_sgdm(1.0))


def one_step(model, start, client, cohort, use_xla=False):
    process = fl.build_fed_avg(model, client, PLAIN_SERVER, initial_weights=start, use_xla=use_xla)
    state, metrics = process.next(process.initialize(), cohort)
    steps = [new - old for new, old in zip(state.weights.trainable, start.trainable, strict=True)]
    return steps, metrics["client_work"]["train"]


@pytest.mark.parametrize("kind", ["clipped", "tf_idf"])
def test_one_gradient_and_one_local_step_are_the_pooled_gradient(kind, in_process, population_of, as_svmlight):
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(1995, 8, 60).round(), rng.poisson(0.7, (60, 9)) * rng.choice([1, 9], (60, 9))]
    y, dense, scale = rng.integers(2, size=60), [0, 4], rng.uniform(0.5, 2, 10)
    scale[dense] = 0
    bounds = np.array([[1995, 1], [1 / 8, 0.5], [-1, -5], [2, 5]], np.float32)
    model = fl.Model(fl.ModelSpec("binary", 10, (0, 1), scaled=True, dense_columns=dense, sparse_scaling=kind))
    start = model.initial_weights(scale=scale, dense_scaling=bounds)
    start = start._replace(trainable=tuple(rng.normal(0, 0.2, w.shape).astype(np.float32) for w in start.trainable))
    cohort = population_of(*(as_svmlight(x[part], y[part]) for part in np.split(np.arange(60), [5, 45]))).arrange(
        range(3)
    )

    sparse = np.minimum(x * scale, 8)
    if kind == "tf_idf":
        sparse = (np.minimum(x, 1) + np.log(np.maximum(x, 1))) * scale
        sparse /= np.maximum(np.linalg.norm(sparse, axis=1, keepdims=True), 1)
    inputs = sparse, np.ones((60, 1)), np.clip((x[:, dense] - bounds[0]) * bounds[1], bounds[2], bounds[3])
    error = y[:, None] - special.expit(
        sum(part @ w.reshape(-1, 1) for part, w in zip(inputs, start.trainable, strict=True))
    )

    gradient = fl.ClientSettings(1.0, sampling=row_sampling.RowSampling(1.0, total_weight=60))
    local = fl.ClientSettings(1.0, batch_size=64)
    for client, use_xla in (gradient, False), (local, False), (local, True):
        for step, part in zip(one_step(model, start, client, cohort, use_xla)[0], inputs, strict=True):
            np.testing.assert_allclose(step.ravel(), (part.T @ error).ravel() / 60, atol=2e-6)


def test_sampled_rounds_give_every_row_the_same_weight(in_process, population_of):
    # Each client has a column of its own, and so the mean step in that column is its share of the rows.
    rows = np.array([400, 90, *[3] * 10, *[1] * 20])
    texts = [f"1 {client}:1\n" * count for client, count in enumerate(rows)]
    sizes, plain = 2 ** np.ceil(np.log2(rows)).astype(int), population_of(*texts)
    source = fl.SvmlightDataSource(plain.clients, sites=2, sizes=sizes)
    chosen = row_sampling.RowSampling(0.1, sampling.BySize(sizes).rate(10), by_size=True, total_weight=rows.sum())
    process = fl.build_fed_avg(
        fl.Model(fl.ModelSpec("binary", 32, (0, 1))),
        fl.ClientSettings(1.0, sampling=chosen),
        PLAIN_SERVER,
        use_xla=False,
    )
    start, cohorts = process.initialize(), source.iterator()
    steps = [process.next(start, cohorts.select(10)).state.weights.trainable[0][:, 0] for _ in range(400)]
    found, shares = 2 * np.mean(steps, axis=0), rows / rows.sum()
    for group in slice(0, 1), slice(1, 2), slice(2, 12), slice(12, None):
        assert found[group].sum() == pytest.approx(shares[group].sum(), rel=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_cohorts_by_size_have_their_size_and_the_stated_chances(seed):
    rng = np.random.default_rng(seed)
    sizes = 2 ** rng.integers(8, size=40) * (rng.random(40) < 0.9)
    by_size, count = sampling.BySize(sizes), int(rng.integers(1, 30))
    drawn = np.array([np.isin(range(40), by_size.draw(rng, count)) for _ in range(1000)])
    assert set(drawn.sum(axis=1)) == {count}
    assert drawn.mean(axis=0) == pytest.approx(np.minimum(by_size.rate(count) * sizes, 1), abs=0.06)


@pytest.mark.parametrize("task", ["binary", "ranking"])
def test_held_out_rows_are_a_fixed_tenth_that_is_never_trained_on(task, in_process, population_of):
    # Each row, or each query of two, has a column of its own.
    def text(first):
        if task == "binary":
            return "".join(f"1 {first + row}:1\n" for row in range(50))
        return "".join(f"1 qid:{row} {first + row}:1\n0 qid:{row}\n" for row in range(50))

    model, untouched = fl.Model(fl.ModelSpec(task, 100, (0, 1) if task == "binary" else ())), []
    for sites, settings in (1, {"sampling": row_sampling.RowSampling(1.0)}), (2, {"batch_size": 8}):
        cohort = population_of(text(0), text(50), sites=sites).arrange([0, 1])
        client = fl.ClientSettings(0.1, validation_fraction=0.1, **settings)
        (table, _), _ = one_step(model, model.initial_weights(), client, cohort)
        untouched.append(np.flatnonzero(table == 0))
    np.testing.assert_array_equal(*untouched)
    assert all(4 <= count <= 6 for count in np.bincount(untouched[0] // 50, minlength=2))


def test_auto_takes_the_same_step_in_every_layout(in_process, population_of, as_svmlight):
    x = np.random.default_rng(0).normal(size=(1500, 3)).round(2)
    texts = [as_svmlight(x[client::5], (x[client::5, 0] > 0) * 1) for client in range(5)]
    job, start = asyncio.run(fl.complete_job(options.build(fl.Job, {}), population_of(*texts)))
    model = fl.build_processes(job).model
    trainable = tuple(w + np.float32(0.01) for w in start.weights.trainable)  # So that every layer has a gradient.
    process = fl.build_fed_avg(
        model,
        job.hyperparameters.client,
        PLAIN_SERVER,
        initial_weights=start.weights._replace(trainable=trainable),
        use_xla=False,
    )
    usual, *others = (
        process.next(process.initialize(), population_of(*texts, sites=sites).arrange(range(5)))
        for sites in (2, 1, None)
    )
    assert 950 < usual.metrics["client_work"]["train"]["rows"] < 1100
    for other in others:
        for found, wanted, before in zip(
            other.state.weights.trainable, usual.state.weights.trainable, trainable, strict=True
        ):
            assert (wanted != before).any() or not before.size  # The table is empty, as every column is dense.
            np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize("shape", [(40, 8), (8, 40), (16, 16)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    matrix = left * np.geomspace(1, 0.02, min(shape)) @ right
    found = left.T @ server_update.orthogonalise(tf.constant(matrix, tf.float32)).numpy() @ right.T
    np.testing.assert_allclose(found, np.diag(np.diag(found)), atol=1e-3)
    assert 0.6 < np.diag(found).min() < np.diag(found).max() < 1.25
    assert not server_update.orthogonalise(tf.zeros(shape)).numpy().any()


def test_adafactor_keeps_the_rate_that_was_set():
    update = server_update.ServerUpdate(
        fl.ServerSettings(server_update.OPTIMIZERS["adafactor"](0.5, 1e-3)), (tf.TensorSpec([1]),)
    )
    state, zero = update.initial_state(), (tf.zeros([1]),)
    for done in range(30):
        state, (weight,) = update.step(state, zero, (tf.ones([1]),), 1.0, done)
    assert weight.numpy() == pytest.approx(0.5, rel=1e-3)


def test_a_few_long_queries_are_all_trained_on(in_process, population_of):
    source = population_of(*["".join(f"{row % 3} qid:{row % 2} 1:{row % 3 + 1}\n" for row in range(200))] * 3)
    chosen = asyncio.run(fl.complete_job(fl.Job(), source))[0].hyperparameters
    assert (chosen.spec.architecture, chosen.validation, chosen.client.validation_fraction) == ("linear", None, 0)
