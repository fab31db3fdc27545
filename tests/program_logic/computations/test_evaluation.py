"""Federated metrics against scikit-learn's on the pooled rows."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import program_logic as fl
from program_logic.computations import evaluation
from program_logic.models.metrics import names

WIDTH, SIZES = 12, (90, 1, 0, 60, 45, 120)
OWNER = np.repeat(np.arange(len(SIZES)), SIZES)


@pytest.fixture
def evaluate(in_process, plain_loader, population_of, as_svmlight):
    """Scores random rows with random weights. `label` maps logits to labels."""

    def run(spec, label, qids=None, decimals=2):
        rng = np.random.default_rng(0)
        # The last two columns are past the model's table.
        x = rng.normal(size=(len(OWNER), WIDTH + 2)).round(decimals) * (rng.random((len(OWNER), WIDTH + 2)) < 0.3)
        table = (rng.normal(size=(WIDTH, spec.units)) * 4).round(decimals).astype(np.float32) / 4
        logits = x[:, :WIDTH] @ table + 0.25
        y = label(logits + rng.normal(size=logits.shape))
        rows = [np.flatnonzero(client == OWNER) for client in range(len(SIZES))]
        source = population_of(*(as_svmlight(x[r], [y[i] for i in r], None if qids is None else qids[r]) for r in rows))
        model = fl.Model(spec)
        weights = model.initial_weights()._replace(trainable=(table, np.full(spec.units, 0.25, np.float32)))
        return asyncio.run(fl.Evaluator(model, source, loader=plain_loader)(weights)), logits, y

    return run


def test_binary(evaluate):
    found, logits, y = evaluate(fl.ModelSpec("binary", WIDTH, (-1, 1)), lambda z: np.where(z[:, 0] > 0, 1, -1))
    guess = np.where(logits[:, 0] > 0, 1, -1)
    assert found["rows"] == len(y)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, guess))
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(y, logits), abs=1e-4)
    assert found["loss"] == pytest.approx(metrics.log_loss(y, special.expit(logits)), abs=1e-6)
    np.testing.assert_array_equal(found["confusion"], metrics.confusion_matrix(y, guess))
    each = [np.mean((y == guess)[client == OWNER]) for client in np.unique(OWNER)]
    quantiles = np.quantile(each, [0.1, 0.5, 0.9], method="inverted_cdf")
    np.testing.assert_allclose([found[f"client_{name}"] for name in ("p10", "median", "p90")], quantiles, atol=5e-4)
    assert found["client_std"] == pytest.approx(np.std(each))
    assert found["client_histogram"].sum() == len(each)


def test_multiclass_counts_an_unseen_label_as_a_miss(evaluate):
    labels = np.array([2, 5, 9])
    found, logits, y = evaluate(
        fl.ModelSpec("multiclass", WIDTH, labels), lambda z: np.where(np.arange(len(z)) % 10, labels[z.argmax(1)], 7)
    )
    known, shares = y != 7, special.softmax(logits, axis=1)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, labels[logits.argmax(1)]))
    assert found["loss"] == pytest.approx(metrics.log_loss(y[known], shares[known]), abs=1e-6)
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(y[known], shares[known], multi_class="ovr"), abs=2e-4)


def test_multilabel_counts_an_unseen_label_as_a_miss(evaluate):
    found, logits, y = evaluate(
        fl.ModelSpec("multilabel", WIDTH, range(4)), lambda z: [np.flatnonzero(row > 0).tolist() or [4] for row in z]
    )
    truth = np.array([np.isin(range(5), labels) for labels in y])
    assert truth[:, 4].any()
    assert found["micro_f1"] == pytest.approx(
        metrics.f1_score(truth, np.pad(logits > 0, [(0, 0), (0, 1)]), average="micro")
    )


def test_regression_is_in_the_users_units(evaluate):
    spec = fl.ModelSpec("regression", WIDTH, target_mean=1000, target_scale=50)
    found, logits, y = evaluate(spec, lambda z: z[:, 0] * 50 + 1000)
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(y, logits * 50 + 1000))
    assert found["residual_histogram"].sum() == len(y)


@pytest.mark.parametrize("decimals", [2, 0], ids=["distinct scores", "tied scores"])
def test_ranking_keeps_queries_apart(evaluate, decimals):
    # Queries are interleaved, the same at every client, and equal as float64.
    qids = np.array([str(2**60 + number) for number in np.random.default_rng(1).integers(7, size=len(OWNER))])
    found, logits, y = evaluate(
        fl.ModelSpec("ranking", WIDTH), lambda z: np.digitize(z[:, 0], [1.5, 2.5]), qids, decimals
    )
    queries = [(client == OWNER) & (qids == qid) for client, qid in set(zip(OWNER, qids, strict=True))]
    # A row that is last and irrelevant changes neither metric, and lets scikit-learn take a query of one row.
    pairs = [(np.append(y[rows], 0), np.append(logits[rows, 0].astype(np.float32), -99)) for rows in queries]
    assert not all(labels.any() for labels, _ in pairs)
    ndcg = [metrics.ndcg_score([2**labels - 1], [scores], k=10) for labels, scores in pairs]
    precision = [metrics.average_precision_score(labels > 0, scores) if labels.any() else 0 for labels, scores in pairs]
    assert found["ndcg_at_10"] == pytest.approx(np.mean(ndcg))
    assert found["map"] == pytest.approx(np.mean(precision))
    assert 0 < found["loss"] < np.log(2)


def test_the_process_sums_rounds_until_new_weights_come(in_process, plain_loader, population_of):
    source = population_of("1 1:1\n", "0 1:1\n0 1:1\n0 1:-1\n")
    model = fl.Model(fl.ModelSpec("binary", 2, (0, 1)))
    weights = model.initial_weights()._replace(trainable=(np.float32([[0], [1]]), np.float32([0])))
    process = fl.build_evaluation(model, loader=plain_loader)

    def accuracies(state, client):
        state, found = process.next(state, source.arrange([client]))
        return state, [part["accuracy"] for part in found["client_work"]["eval"].values()]

    state, _ = accuracies(process.set_model_weights(process.initialize(), weights), 0)
    state, found = accuracies(state, 1)
    assert found == pytest.approx([1 / 3, 2 / 4])
    assert accuracies(process.set_model_weights(state, weights), 0)[1] == [1, 1]


def test_rows_that_are_scored_in_slices_give_the_same_sums(evaluate, monkeypatch):
    spec = fl.ModelSpec("multiclass", WIDTH, range(3))
    whole = evaluate(spec, lambda z: z.argmax(1))[0]
    monkeypatch.setattr(evaluation, "_LOGITS_AT_ONCE", 100)
    sliced = evaluate(spec, lambda z: z.argmax(1))[0]
    for name, value in whole.items():
        np.testing.assert_allclose(sliced[name], value, rtol=1e-6, err_msg=name)


MANY_CLASSES = """
import asyncio, re, sys
import tensorflow_federated as tff
import program_logic as fl
from program.runtimes.embedded import EmbeddedContext

model = fl.Model(fl.ModelSpec("multiclass", 2, range(10_000)))
with tff.framework.get_context_stack().install(EmbeddedContext(2)):
    found = asyncio.run(fl.Evaluator(model, fl.SvmlightDataSource(sys.argv[1], sites=2))(model.initial_weights()))
print(found["rows"], re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_ten_thousand_classes_are_scored_in_bounded_memory(tmp_path, pytestconfig):
    # Scored at once, these rows would take over 2 GB.
    (tmp_path / "client.svm").write_text("".join(f"{row} 1:1\n" for row in range(6000)))
    done = subprocess.run(
        [sys.executable, "-c", MANY_CLASSES, tmp_path], cwd=pytestconfig.rootpath, capture_output=True
    )
    assert not done.returncode, done.stderr
    rows, kilobytes = map(int, done.stdout.split())
    assert rows == 6000 and kilobytes < 1.6e6


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_row_of_weight_three_counts_as_three_rows(in_process, population_of, task):
    model = fl.Model(fl.ModelSpec(task, 2, (0, 1) * (task == "binary")), fl.Features(weighted_labels=True))
    weights = model.initial_weights()._replace(trainable=(np.float32([[0], [1]]), np.float32([0])))
    weighted = population_of("1:3 1:1\n0:1 1:2\n", "0:1 1:-1\n1:0 1:-5\n", name="weighted")
    repeated = population_of("1:1 1:1\n" * 3 + "0:1 1:2\n", "0:1 1:-1\n", name="repeated")
    found, expected = (asyncio.run(fl.Evaluator(model, source)(weights)) for source in (weighted, repeated))
    for name in {"loss", "client_median", *names.TITLES} & expected.keys():
        assert found[name] == pytest.approx(expected[name]), name
    assert (found["rows"], expected["rows"]) == (4, 5)


def test_a_loader_of_other_features_than_the_models_is_refused(plain_loader):
    model = fl.Model(fl.ModelSpec("binary", 8, (0, 1)), fl.Features(hash_buckets=8))
    with pytest.raises(ValueError, match="different `features`"):
        fl.build_evaluation(model, loader=plain_loader)
