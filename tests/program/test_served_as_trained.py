"""One real run whose label shows only in a comment's text, scored through every interface."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from sklearn import metrics

CONFIG = """
- name: ticket
  dtype: string
  log_at_inference: true
  hash_buckets: 64
  preprocessing_info: [{fn: preprocess_text, args: {to_lower: true}}, {fn: character_at, args: {position: 3}}]
  serving_info: {name: id, required: true}
- {name: weight, dtype: float, serving_info: {default_value: 5}}
- {name: f_1, preprocessing_info: [{fn: natural_log, args: {shift: 2}}]}
"""
FUNCTIONS = """
import tensorflow as tf

def character_at(text, position):
    assert text.shape == [1]
    return tf.strings.substr(text, position, 1)
"""
SERVE = """
import json, sys
import tensorflow as tf

def proto(row):
    example = tf.train.Example()
    feature = example.features.feature
    feature["indices"].int64_list.value.extend(map(int, row["x"]))
    feature["values"].float_list.value.extend(row["x"].values())
    feature["id"].bytes_list.value.append(row["ticket"].encode())
    if row["weight"]:
        feature["weight"].float_list.value.append(row["weight"])
    return example.SerializeToString()

model, rows = tf.saved_model.load("out/model"), json.load(sys.stdin)
by_line = model.signatures["serving_default"](lines=tf.constant([row["line"] for row in rows]))
by_proto = model.signatures["serving_tfrecord"](protos=tf.constant([proto(row) for row in rows]))
assert not {"program_logic", "tensorflow_federated"} & set(sys.modules)
print(json.dumps([{name: value.numpy().tolist() for name, value in each.items()} for each in (by_line, by_proto)]))
"""


def make_rows(rng, numbers, indices):
    """Every ticket is a different word, and only its fourth letter tells the label. The rest is noise."""
    rows = []
    for number in numbers:
        label = int(rng.integers(3))
        ticket = f"{number:03d}{rng.choice(list(['aA', 'bB', 'cC'][label]))}{rng.integers(100)}"
        x = {index: int(rng.integers(1, 50)) for index in indices if rng.random() < 0.5}
        weight = int(rng.integers(4))
        pairs = " ".join(f"{index}:{value}" for index, value in x.items())
        line = f"{label} {pairs} # ticket = {ticket}" + (f" weight={weight}" if weight else "")
        rows.append({"label": label, "ticket": ticket, "x": x, "weight": weight, "line": line})
    return rows


def python(*words, **options):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def run(tmp_path_factory, pytestconfig):
    folder, rng = tmp_path_factory.mktemp("tickets"), np.random.default_rng(0)
    (folder / "train").mkdir()
    test_rows = make_rows(rng, range(400, 500), [1, 2, 3, 900])
    files = {f"train/{n}.svm": make_rows(rng, range(100 * n, 100 * n + 100), [1, 2, 3]) for n in range(4)}
    for name, rows in {**files, "test.svm": test_rows}.items():
        (folder / name).write_text("".join(row["line"] + "\n" for row in rows))
    (folder / "config.yaml").write_text(CONFIG)
    (folder / "functions.py").write_text(FUNCTIONS)
    paths = {
        "train_data": "train",
        "test_data": "test.svm",
        "output_dir": "out",
        "feature_config": "config.yaml",
        "preprocessing_fns": "functions.py",
    }
    flags = [f"--{flag}={folder / path}" for flag, path in paths.items()]
    # Few rounds, so that the scores are still far from 0 and 1 and a difference between them would show.
    training = "--total_rounds=12", "--model=linear", "--feature_scaling=max_abs", "--client_epochs=1"
    python("-m", "program.main", *flags, *training, cwd=pytestconfig.rootpath)
    (folder / "functions.py").unlink()
    (folder / "config.yaml").unlink()
    return folder, test_rows, json.loads((folder / "out" / "summary.json").read_text())["test"]


def test_a_custom_function_recovers_a_label_that_is_only_in_a_comment(run):
    assert run[2]["accuracy"] == 1


def test_evaluation_both_signatures_and_predict_give_the_same_scores(run, pytestconfig):
    folder, rows, evaluated = run
    by_line, by_proto = json.loads(python("-I", "-c", SERVE, input=json.dumps(rows), cwd=folder).stdout)
    assert by_line == by_proto

    flags = [f"--model={folder}/out/model", f"--data={folder}/test.svm", f"--output={folder}/new/scores.csv"]
    done = python("-X", "importtime", "-m", "program.predict", *flags, cwd=pytestconfig.rootpath)
    assert "tensorflow.python" in done.stderr and "tensorflow_federated" not in done.stderr
    table = list(csv.DictReader((folder / "new" / "scores.csv").read_text().splitlines()))
    assert [row["ticket"] for row in table] == [row["ticket"] for row in rows]
    assert [float(row["prediction"]) for row in table] == by_line["prediction"]
    # The commands turn oneDNN off, and its softmax rounds the last bits differently.
    written = np.float32([[row[f"score_{label}"] for label in range(3)] for row in table])
    np.testing.assert_allclose(written, by_line["scores"], rtol=1e-6)

    labels = [row["label"] for row in rows]
    assert evaluated["loss"] == pytest.approx(metrics.log_loss(labels, np.float32(by_line["scores"])), rel=1e-5)
    assert evaluated["accuracy"] == pytest.approx(metrics.accuracy_score(labels, by_line["prediction"]))
