"""`program.evaluate` on models that `program.train` released."""

import csv
import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest

import program
from program import evaluate, flags
from program_logic import UserError

STORED = pathlib.Path(__file__).parent / "outputs/stored/format_1"
CODE = """
import tensorflow as tf

def head(units, outputs):
    return tf.keras.Sequential([tf.keras.layers.ReLU(), tf.keras.layers.Dense(outputs)])

def other(units, outputs):
    return tf.keras.Sequential([tf.keras.layers.Dense(3), tf.keras.layers.Dense(outputs)])

def halve(values):
    return values / 2
"""
CONFIG = """
features:
  - {name: f_1, node_name: "=1+1<b>", dtype: float, preprocessing_info: [{fn: halve}]}
"""


def run(*words):
    return evaluate.evaluate(flags.parse(evaluate.Options, words))


@pytest.fixture(scope="module")
def root(tmp_path_factory, as_svmlight):
    """Three of fifty columns, in wildly different units, decide the label."""
    root, rng = tmp_path_factory.mktemp("evaluate"), np.random.default_rng(0)
    units = 10.0 ** rng.integers(-6, 7, 51) * (np.arange(51) > 0)
    for part in ("train", "test"):
        (root / part).mkdir()
        for client in range(4):
            z = rng.normal(size=(300, 51)).round(3)
            y = z[:, [1, 20, 47]] @ [3, -2, 2] + rng.logistic(size=300) > 0
            (root / part / f"{client}.svm").write_text(as_svmlight(z * units, y.astype(int)))
    (root / "code.py").write_text(CODE)
    (root / "features.yaml").write_text(CONFIG)
    return root


@pytest.fixture(scope="module")
def summary(root):
    return program.train(train_data=root / "train", test_data=root / "test", output_dir=root / "plain", total_rounds=30)


def test_the_planted_features_head_a_runs_importance(root, summary):
    with (root / "plain/metrics/importance.csv").open() as file:
        names = [row["feature"] for row in csv.DictReader(file)]
    assert set(names[:3]) == {"f_1", "f_20", "f_47"} and len(names) == 50
    assert list(summary["importance"]) == names[:10]
    assert (summary["headline"]["metric"], summary["headline"]["verdict"]) == ("accuracy", "better")


def test_the_command_prints_the_scores_that_the_run_had(root, summary, pytestconfig):
    command = [sys.executable, "-m", "program.evaluate", f"--model={root}/plain/model", f"--data={root}/test"]
    done = subprocess.run([*command, f"--output={root}/new/one.html"], cwd=pytestconfig.rootpath, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    printed = json.loads(done.stdout)
    assert {name: printed[name] for name in summary["test"]} == pytest.approx(summary["test"])
    assert f"accuracy {printed['accuracy']:#.4g} on 1,200 rows" in (root / "new/one.html").read_text()


def test_models_stand_side_by_side_and_need_only_their_code(root, summary):
    code = {"model": f"{root}/code.py:head", "preprocessing_fns": root / "code.py"}
    data = {"train_data": root / "train", "test_data": root / "test", "feature_config": root / "features.yaml"}
    own = program.train(**data, **code, output_dir=root / "own", total_rounds=5)
    assert "\n'=1+1<b>," in (root / "own/metrics/importance.csv").read_text()

    words = [f"--model={root}/own/model", f"--model={root}/plain/model", f"--data={root}/test"]
    for more, message in (
        ([], "has a Keras head"),
        ([f"--head={root}/code.py:head"], "halve"),
        ([f"--head={root}/code.py:other", f"--preprocessing_fns={root}/code.py"], "other shapes"),
    ):
        with pytest.raises(UserError, match=message):
            run(*words, *more)
    both = run(*words, f"--head={code['model']}", f"--preprocessing_fns={root}/code.py", f"--output={root}/two.html")
    assert [each["loss"] for each in both["models"].values()] == pytest.approx(
        [s["test"]["loss"] for s in (own, summary)]
    )
    page = (root / "two.html").read_text()
    assert "2 models on 1,200 rows" in page and "=1+1&lt;b&gt;" in page and "<b>" not in page


def test_without_test_data_a_run_is_scored_on_its_validation_rows(root):
    found = program.train(
        train_data=root / "train", output_dir=root / "alone", model="linear", validation_fraction=0.25, total_rounds=20
    )
    assert (found["test"], found["headline"]["rows"]) == (None, "validation")
    assert found["validation"]["rows"] == found["model"]["validation_rows"] == pytest.approx(300, abs=4)
    assert found["validation"]["loss"] == pytest.approx(found["model"]["validation_loss"], rel=1e-4)
    assert set(list(found["importance"])[:3]) == {"f_1", "f_20", "f_47"}
    assert "a little optimistic" in (root / "alone/report.html").read_text()


def test_sites_score_a_released_model_as_the_embedded_runtime_does(root, summary, serve, tmp_path):
    sites = {"north": serve(root), "south": serve(root, min_rows=10)}
    workers = ",".join(f"{name}={site.address}" for name, site in sites.items())
    found = run(f"--model={root}/plain/model", "--data=test", "--runtime=remote", f"--workers={workers}")
    assert (found["rows"], found["loss"]) == (2400, pytest.approx(summary["test"]["loss"]))
    assert found["importance"] == pytest.approx(summary["importance"], abs=1e-5)
    assert {"scores", "importance_losses"} <= {entry["step"] for entry in sites["south"].log()}


def test_a_model_of_the_first_release_is_scored():
    assert run(f"--model={STORED}/model", f"--data={STORED}/clients")["rows"] == 8


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "give --model"), (["--model=.", "--output=a.svm"], "must end in .html"), (["--model=."], "is not a model")],
)
def test_a_mistake_is_named(words, message):
    with pytest.raises(UserError, match=message):
        run(f"--data={STORED}/clients", *words)
