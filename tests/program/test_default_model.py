"""What default flags give, against scikit-learn on the pooled rows."""

import csv
import shutil

import numpy as np
import pytest
import tensorflow as tf
from sklearn import feature_extraction, linear_model, metrics

import program
import program_logic as fl


@pytest.fixture(scope="module")
def deal(tmp_path_factory, as_svmlight):
    def write(x, y, owners=None, qids=None):
        folder, y = tmp_path_factory.mktemp("clients"), np.array(y, object)
        owners = np.arange(len(x)) % 4 if owners is None else owners
        for client in np.unique(owners):
            own = owners == client
            (folder / f"{client}.svm").write_text(as_svmlight(x[own], y[own], None if qids is None else qids[own]))
        return folder

    return write


@pytest.fixture(scope="module")
def scores(as_svmlight):
    def serve(folder, x):
        served = tf.saved_model.load(str(folder / "model"))
        lines = tf.constant(as_svmlight(x, [0] * len(x)).splitlines())
        return served.signatures["serving_default"](lines=lines)["scores"].numpy()

    return serve


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def noisy_rings(seed, count=1200):
    """No linear model can tell these apart. The second column is a year."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 2))
    y = (np.hypot(*x.T) > 1.18) ^ (rng.random(count) < 0.1)
    return (x * [1, 8] + [0, 1995]).round(2), y * 1


@pytest.fixture(scope="module")
def rings(tmp_path_factory, deal):
    given = {"train_data": deal(*noisy_rings(0)), "output_dir": tmp_path_factory.mktemp("rings")}
    return given, program.train(**given, keep_checkpoints=0)


def test_auto_learns_a_curve_stops_by_itself_and_says_what_it_chose(rings, scores):
    (given, summary), (x, y) = rings, noisy_rings(1)
    assert np.mean(scores(given["output_dir"], x).argmax(axis=1) == y) > 0.86
    chosen, curves = summary["model"], rows_of(given["output_dir"] / "metrics" / "validation.csv")
    assert chosen["stopped_early"] and summary["round"] == int(curves[-1]["round"]) < 1000
    assert 112 <= chosen["validation_rows"] <= 128
    assert chosen["candidates"]["linear"]["share"] < 0.2
    assert chosen["validation_loss"] < chosen["candidates"]["linear"]["validation_loss"] - 0.2
    for name, candidate in chosen["candidates"].items():
        best = min(curves, key=lambda row, name=name: float(row[name]))
        assert (int(best["round"]), pytest.approx(float(best[name]), rel=1e-5)) == (
            candidate["round"],
            candidate["validation_loss"],
        )
        assert name in chosen["reason"]
    assert chosen["reason"] in (given["output_dir"] / "report.html").read_text()


def test_auto_resumes_exactly_whatever_is_tested_or_released_on_the_way(rings, deal, tmp_path):
    given, summary = rings
    times = {path: path.stat().st_mtime_ns for path in given["output_dir"].rglob("*")}
    assert program.train(**given) == summary
    assert times == {path: path.stat().st_mtime_ns for path in given["output_dir"].rglob("*")}

    (tmp_path / "checkpoints").mkdir()
    shutil.copy(given["output_dir"] / "checkpoints" / "program_state_50", tmp_path / "checkpoints")
    assert program.train(**given | {"output_dir": tmp_path}, release_every_n_rounds=57)["model"] == summary["model"]
    np.testing.assert_equal(fl.read_model(tmp_path / "model"), fl.read_model(given["output_dir"] / "model"))


def test_a_warm_start_reports_round_0_and_keeps_what_it_cannot_beat(rings, deal, scores, tmp_path):
    first, (x, y) = rings[0]["output_dir"], noisy_rings(2, 600)
    wider = deal(np.c_[x, np.arange(600) % 2], y)
    summary = program.train(
        train_data=wider,
        test_data=wider,
        output_dir=tmp_path,
        warm_start=first / "model",
        server_learning_rate=300,
        total_rounds=10,
    )
    assert summary["round"] == 10
    for name in "validation", "test":
        assert rows_of(tmp_path / "metrics" / f"{name}.csv")[0]["round"] == "0"
    at_first = float(rows_of(tmp_path / "metrics" / "test.csv")[0]["loss"])
    assert at_first == pytest.approx(metrics.log_loss(y, scores(first, x)), rel=1e-3)
    assert {candidate["round"] for candidate in summary["model"]["candidates"].values()} == {0}
    np.testing.assert_allclose(scores(tmp_path, x), scores(first, x), atol=0.15)  # The blend is chosen anew.


def test_auto_without_scaling_has_networks_and_is_a_warm_start_as_it_is(deal, tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 3)).round(2) * 5
    given = {"train_data": deal(x, (x[:, 0] > 0) * 1), "total_rounds": 5}
    first = program.train(**given, output_dir=tmp_path / "first", feature_scaling="none")["model"]
    assert "network" in first["candidates"]
    second = program.train(**given, output_dir=tmp_path / "second", warm_start=tmp_path / "first" / "model")["model"]
    assert second["warm_start_loss"] == pytest.approx(first["validation_loss"], rel=1e-4)


def test_linear_is_ridge_on_columns_that_move_together_in_any_units(deal, scores, tmp_path):
    rng = np.random.default_rng(0)
    tidy = rng.normal(size=(1500, 6))
    y = (tidy - tidy.mean(axis=1, keepdims=True)) @ rng.normal(size=6) + rng.normal(size=1500) / 2
    x = 0.05 * tidy + rng.normal(size=(1500, 1))
    written = (x + 20) * 10.0 ** np.arange(-3, 3)
    summary = program.train(train_data=deal(written, y), output_dir=tmp_path, model="linear")
    assert not (tmp_path / "metrics" / "validation.csv").exists() and summary["round"] == 200
    pooled = linear_model.Ridge().fit(x, y).predict(x)
    assert np.std(scores(tmp_path, written)[:, 0] - pooled) < 0.03 * np.std(y)


def test_linear_is_logistic_regression_though_one_client_holds_nearly_all(deal, scores, tmp_path):
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(3000, 2)).round(2), np.eye(5)[rng.integers(5, size=3000)]]
    y = (x @ [2, -1, 1, 0, 0, -1, 0] - 3 + rng.logistic(size=3000) > 0) * 1
    owners = np.where((y == 1) & (rng.random(3000) < 0.4), 1 + rng.integers(100, size=3000), 0)
    program.train(train_data=deal(x, y, owners), output_dir=tmp_path, model="linear", clients_per_round=20)
    x = np.r_[x, [[0] * 7]]  # A row of a category that training never saw.
    pooled = linear_model.LogisticRegression().fit(x[:-1], y).predict_proba(x)
    found = scores(tmp_path, x)
    assert metrics.log_loss(y, found[:-1]) < 1.01 * metrics.log_loss(y, pooled[:-1])
    assert found[-1, 1] == pytest.approx(pooled[-1, 1], rel=0.2)


def test_a_rare_flag_counts_though_neither_value_is_0_and_a_constant_does_not(deal, scores, tmp_path):
    y = (np.arange(1500) % 300 == 0) * 1
    program.train(train_data=deal(np.c_[2 * y - 1, np.full(1500, 7)], y), output_dir=tmp_path, model="linear")
    flagged, usual, other_constant = scores(tmp_path, np.array([[1, 7], [-1, 7], [-1, 9]]))[:, 1]
    assert flagged > 0.3 and usual == other_constant < 0.01


def test_word_counts_get_tf_idf(deal, scores, tmp_path):
    rng = np.random.default_rng(0)
    y, topics = rng.integers(3, size=900), rng.gamma(3, size=(3, 1500)) / np.arange(10, 1510) ** 0.7
    x = rng.poisson(topics[y] / 2) * rng.geometric(0.7, (900, 1500))
    program.train(train_data=deal(x[:600], y[:600]), output_dir=tmp_path, model="linear")
    tf_idf = feature_extraction.text.TfidfTransformer(sublinear_tf=True).fit(x[:600])
    pooled = linear_model.LogisticRegression().fit(tf_idf.transform(x[:600]), y[:600])
    np.testing.assert_allclose(scores(tmp_path, x[600:]), pooled.predict_proba(tf_idf.transform(x[600:])), atol=0.03)


@pytest.mark.parametrize(
    ("task", "metric", "least", "flags"),
    [
        ("multilabel", "micro_f1", 0.85, {"feature_scaling": "max_abs"}),
        ("regression", "r2", 0.8, {}),
        ("ranking", "ndcg_at_10", 0.93, {}),
        ("multiclass", "accuracy", 0.8, {"client_epochs": 1}),
    ],
)
def test_auto_learns_every_task(task, metric, least, flags, deal, tmp_path):
    x = np.random.default_rng(0).normal(size=(800, 2)).round(2)
    bands, queries = np.digitize(np.abs(x[:, 0]), [0.4, 1]), np.arange(800) // 10
    y = {
        "multilabel": [[band, 3][: 1 + (other > 0)] for band, other in zip(bands, x[:, 1], strict=True)],
        "regression": np.abs(x[:, 0]),
    }
    data = deal(x, y.get(task, bands), queries % 4, queries if task == "ranking" else None)
    summary = program.train(train_data=data, test_data=data, output_dir=tmp_path, total_rounds=60, **flags)
    assert (summary["task"], summary["round"]) == (task, 60)
    assert summary["test"][metric] > least
