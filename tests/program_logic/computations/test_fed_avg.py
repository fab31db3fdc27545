"""FedAvg against an independent dense implementation in float64."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from scipy import special

import program_logic as fl
from program_logic import defaults
from program_logic.computations import server_update

WIDTH = 40
PLAIN_SERVER = fl.ServerSettings(tff.learning.optimizers.build_sgdm(1.0))


def random_clients(task, sizes=(70, 1, 33, 0, 32, 5), seed=0):
    """Rows from empty to dense; each client leaves some columns unused."""
    rng = np.random.default_rng(seed)
    for size in sizes:
        x = rng.normal(size=(size, WIDTH)).round(2) * (rng.random((size, WIDTH)) < rng.random((size, 1)) ** 2)
        x *= rng.random(WIDTH) < 0.7
        yield (
            x,
            {
                "binary": lambda n: rng.choice([-1, 1], n).tolist(),
                "multiclass": lambda n: rng.choice([2, 5, 9], n).tolist(),
                "multilabel": lambda n: [[k for k in (2, 5, 9) if rng.random() < 0.5] or [9] for _ in range(n)],
                "regression": lambda n: rng.normal(3, 2, n).round(2).tolist(),
            }[task](size),
        )


def slope(spec, logits, y):
    """The derivative of each row's loss by its logits."""
    if spec.task == "regression":
        return logits - (np.array(y)[:, None] - spec.target_mean) / spec.target_scale
    truth = np.array([np.isin(spec.labels, label) for label in y], float)[:, -logits.shape[1] :]
    if spec.loss == "auto":
        return (special.softmax(logits, axis=1) if spec.task == "multiclass" else special.expit(logits)) - truth
    sign = 2 * truth - 1
    shortfall = np.maximum(1 - sign * logits, 0)
    return -sign * (shortfall > 0 if spec.loss == "hinge" else 2 * shortfall)


def reference_round(spec, client, weights, scale, clients):
    total, rows = [np.zeros_like(w) for w in weights], sum(len(y) for _, y in clients)
    for x, y in clients:
        local = [w.copy() for w in weights]
        for start in list(range(0, len(y), client.batch_size)) * client.epochs:
            batch, labels = x[start : start + client.batch_size] * scale, y[start : start + client.batch_size]
            hidden = batch @ local[0] + local[1]
            if spec.architecture == "mlp":
                outer = slope(spec, np.maximum(hidden, 0) @ local[2] + local[3], labels) / len(labels)
                inner, head = outer @ local[2].T * (hidden > 0), [np.maximum(hidden, 0).T @ outer, outer.sum(0)]
            else:
                inner, head = slope(spec, hidden, labels) / len(labels), []
            for w, w0, g in zip(local, weights, [batch.T @ inner, inner.sum(0), *head], strict=True):
                w -= client.learning_rate * (g + client.l2 * w * (w.ndim > 1) + client.proximal_strength * (w - w0))
        for sum_, w, w0 in zip(total, local, weights, strict=True):
            sum_ += len(y) * (w - w0)
    return [w + sum_ / rows for w, sum_ in zip(weights, total, strict=True)]


CASES = {
    "plain": (dict(task="binary", labels=(-1, 1)), dict(learning_rate=0.5)),
    "fedprox": (
        dict(task="multiclass", labels=(2, 5, 9), scaled=True),
        dict(learning_rate=0.1, l2=0.05, proximal_strength=0.3, epochs=2, batch_size=7),
    ),
    "gain underflows": (
        dict(task="binary", labels=(-1, 1), loss="squared_hinge"),
        dict(learning_rate=0.01, l2=20, proximal_strength=70, epochs=2, batch_size=1),
    ),
    "hinge": (dict(task="multilabel", labels=(2, 5, 9), loss="hinge"), dict(learning_rate=0.05, l2=0.01)),
    "mlp": (
        dict(task="regression", architecture="mlp", hidden_units=5, target_mean=3, target_scale=2),
        dict(learning_rate=0.05, l2=0.01, proximal_strength=0.1),
    ),
}


@pytest.mark.parametrize("use_xla", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_matches_dense_numpy(case, use_xla, in_process, plain_loader, population_of, as_svmlight):
    spec, client = fl.ModelSpec(width=WIDTH, **CASES[case][0]), fl.ClientSettings(shuffle=False, **CASES[case][1])
    clients = list(random_clients(spec.task))
    source = population_of(*(as_svmlight(*data) for data in clients))
    scale = np.linspace(0.2, 1, WIDTH) if spec.scaled else 1
    model = fl.Model(spec)
    start = model.initial_weights(1, scale if spec.scaled else None)
    process = fl.build_fed_avg(model, client, PLAIN_SERVER, initial_weights=start, loader=plain_loader, use_xla=use_xla)

    state, expected = process.initialize(), [w.astype(np.float64) for w in start.trainable]
    for cohort in ([0, 1, 2, 3, 4, 5], [5, 0], [1], [2, 3, 4]):
        state, metrics = process.next(state, source.arrange(cohort))
        expected = reference_round(spec, client, expected, scale, [clients[number] for number in cohort])
        assert metrics["client_work"]["train"]["rows"] == sum(len(clients[number][1]) for number in cohort)
    for found, wanted in zip(process.get_model_weights(state).trainable, expected, strict=True):
        assert np.abs(wanted).max() > 1e-4
        np.testing.assert_allclose(found, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("task", ["binary", "ranking"])
def test_shuffles_follow_seed_round_and_attempt_but_not_layout(
    task, in_process, plain_loader, population_of, as_svmlight
):
    texts = [as_svmlight(x, y, np.arange(len(y)) % 4) for x, y in random_clients("binary")]
    model = fl.Model(fl.ModelSpec(task, WIDTH, (-1, 1) if task == "binary" else ()))
    client = fl.ClientSettings(0.3, epochs=2, batch_size=8)
    fast, portable, reseeded = (
        fl.build_fed_avg(model, client, PLAIN_SERVER, loader=plain_loader, use_xla=use_xla, seed=seed)
        for use_xla, seed in ((True, 0), (False, 0), (False, 1))
    )

    def table(process, sites, **changes):
        state = process.initialize()._replace(**changes)
        return process.next(state, population_of(*texts, sites=sites).arrange(range(6))).state.weights.trainable[0]

    usual = table(fast, 2)
    for same in table(fast, 1), table(portable, None), table(portable, 9):
        np.testing.assert_allclose(same, usual, atol=1e-6)
    for other in table(fast, 2, attempt=1), table(fast, 2, rounds=1), table(reseeded, 2):
        assert np.abs(other - usual).max() > 1e-3


def test_a_shuffled_epoch_takes_each_row_once(in_process, plain_loader, population_of):
    # Each row has a column of its own, so each weight moves by one step at most.
    source = population_of(
        "".join(f"1 {row}:1\n" for row in range(24)), "".join(f"1 {row}:1\n" for row in range(24, 40))
    )
    model = fl.Model(fl.ModelSpec("binary", WIDTH, (0, 1)))
    process = fl.build_fed_avg(model, fl.ClientSettings(1e-4, batch_size=8), PLAIN_SERVER, loader=plain_loader)
    table = process.next(process.initialize(), source.arrange([0, 1])).state.weights.trainable[0]
    np.testing.assert_allclose(table[:, 0], 1e-4 / 2 / 8 * np.repeat([24 / 40, 16 / 40], [24, 16]), rtol=1e-3)


def test_a_bad_client_stops_the_round_or_is_counted(in_process, plain_loader, population_of):
    source = population_of("1 1:1\n", "0 2:1\n\n1 2:secret\n", "0,1 2:1\n")
    model, client = fl.Model(fl.ModelSpec("binary", 3, (0, 1))), fl.ClientSettings(1.0)
    strict, lenient = (
        fl.build_fed_avg(model, client, PLAIN_SERVER, loader=plain_loader, skip_bad_clients=skip)
        for skip in (False, True)
    )
    with pytest.raises(fl.DataError, match=r"c001\.svm:3: ") as caught:
        strict.next(strict.initialize(), source.arrange([0, 1]))
    assert "secret" not in str(caught.value)
    state, metrics = lenient.next(lenient.initialize(), source.arrange([0, 1, 2]))
    assert metrics["client_work"]["train"] == {
        "loss": pytest.approx(np.log(2)),
        "rows": 1,
        "clients": 1,
        "skipped_clients": 2,
    }
    assert state.weights.trainable[0][:, 0].tolist() == [0, 0.5, 0]


class WithSpare(tf.keras.layers.Layer):
    def build(self, _):
        self.spare = self.add_weight("spare", [3], initializer="ones")

    def call(self, inputs):
        return inputs


def partly_frozen(units, outputs):
    layers = tf.keras.layers
    frozen = layers.Dense(units, "tanh", trainable=False)
    return tf.keras.Sequential([frozen, WithSpare(), layers.Dropout(0.1), layers.Dense(outputs)])


@pytest.mark.parametrize("optimizer", server_update.OPTIMIZERS)
def test_every_optimizer_learns_and_leaves_frozen_weights_alone(optimizer, in_process, plain_loader, population_of):
    source = population_of("1 0:1\n0 1:1\n" * 8, "0 1:1\n1 0:1 2:1\n" * 4)
    spec = fl.ModelSpec("binary", 4, (0, 1), architecture="custom", hidden_units=6)
    model = fl.Model(spec, head_fn=partly_frozen)
    summary = defaults.summaries.PopulationSummary(spec, None, None, row_square=1, rows=24, clients=2)
    chosen = fl.choose_recipe(summary, fl.Tuning(server_optimizer=optimizer, l2=0.001))
    process = fl.build_fed_avg(
        model, chosen.client, chosen.server(40), loader=plain_loader, use_xla=optimizer == "adamw"
    )

    start = state = process.initialize()
    losses = []
    for _ in range(40):
        state, metrics = process.next(state, source.arrange([0, 1]))
        losses.append(metrics["client_work"]["train"]["loss"])
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])
    assert [w.shape for w in state.weights.non_trainable] == [(0,), (6, 6), (6,), (3,)]
    for before, after in zip(start.weights.non_trainable, state.weights.non_trainable, strict=True):
        np.testing.assert_array_equal(before, after)


def test_cosine_schedule_scales_the_step():
    update = server_update.ServerUpdate(fl.ServerSettings(PLAIN_SERVER.optimizer, 6), (tf.TensorSpec([]),))
    one = (tf.constant(1.0),)
    steps = [update.step(update.initial_state(), one, one, 2.0, done)[1][0] - 1 for done in (0, 2, 3, 6, 9)]
    np.testing.assert_allclose(steps, [0.5, 0.375, 0.25, 0, 0], atol=1e-6)


def test_a_rate_that_overshoots_the_penalty_is_refused():
    with pytest.raises(fl.UserError, match="`proximal_strength`"):
        fl.ClientSettings(2.0, proximal_strength=0.5)


def test_without_shuffling_a_ranking_clients_queries_keep_their_order(in_process, plain_loader, population_of):
    # The bias does not matter to a pair, so the first query alone takes a full step and the second a shorter one.
    source = population_of("1 qid:b 0:1 1:1\n0 qid:b\n1 qid:a 0:1 2:1\n0 qid:a\n")
    model, client = fl.Model(fl.ModelSpec("ranking", 3)), fl.ClientSettings(1.0, batch_size=2, shuffle=False)
    process = fl.build_fed_avg(model, client, PLAIN_SERVER, loader=plain_loader, use_xla=False)
    table = process.next(process.initialize(), source.arrange([0])).state.weights.trainable[0]
    np.testing.assert_allclose(table[1:, 0], [0.5, special.expit(-0.5)], rtol=1e-6)


def test_a_rows_weight_counts_as_that_many_copies_of_it(in_process, population_of):
    features = fl.Features(weighted_labels=True)
    model = fl.Model(fl.ModelSpec("binary", 3, (0, 1)), features)
    process = fl.build_fed_avg(model, fl.ClientSettings(1.0), PLAIN_SERVER, use_xla=False)
    weighted = population_of("1:3 1:1\n0:1 2:1\n", "0:2 1:1\n1:0 2:1\n", name="weighted")
    copied = population_of("1:1 1:1\n" * 3 + "0:1 2:1\n", "0:1 1:1\n" * 2, name="copied")
    found, wanted = (process.next(process.initialize(), each.arrange([0, 1])) for each in (weighted, copied))
    np.testing.assert_allclose(found.state.weights.trainable[0], wanted.state.weights.trainable[0], atol=1e-7)
    assert found.state.weights.trainable[0][1] == pytest.approx((3 - 2) / 2 / 6)
