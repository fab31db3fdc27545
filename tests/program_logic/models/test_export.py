"""Exported models against the SavedModel, with random weights in every part."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import program_logic as fl
from program_logic.data.tables import schema
from program_logic.models import candidates, scaling
from program_logic.models.export import linear, onnx_graph
from program_logic.models.model import Weights
from program_logic.models.released import serving_inputs

LABELS = {"binary": (-1, 1), "multiclass": (2, 5, 9), "multilabel": (0, 1, 2), "regression": (), "ranking": ()}
DENSE = [1, 2, 4]
RNG = np.random.default_rng(0)
X = (RNG.normal(size=(200, 8)) * (RNG.random((200, 8)) < 0.5) * [0, 1, 1e4, 1, 8, 1, 3, 1]).astype(np.float32)
X[:, 4] += 1995


def build(task="binary", architecture="linear", sparse="clipped", features=None, width=8, head_fn=None, **more):
    rng = np.random.default_rng(1)
    values = scaling.Distribution.of(np.sort(X[:, DENSE].T.astype(float)), np.ones(3))
    dense_scaling = scaling.fit_dense(values)
    ramps = candidates.fit_ramps(values.scaled(dense_scaling))
    more = {"dense_columns": DENSE, "labels": LABELS[task], "target_mean": 50.0, "target_scale": 3.0} | more
    if architecture == "auto":
        more |= {"candidates": candidates.CANDIDATES, "numeric_columns": 3, "ramps": ramps.shape[1]}
    spec = fl.ModelSpec(
        task, width, architecture=architecture, scaled=sparse != "unused", sparse_scaling=sparse, **more
    )
    model, factors = fl.Model(spec, features, head_fn), rng.uniform(0.2, 0.5, width)
    factors[[0, *spec.dense_columns]] = 0
    trainable, frozen = model.initial_weights(0, factors, dense_scaling=dense_scaling)
    if architecture == "auto":
        frozen = (*frozen[:2], ramps, np.float32([0, 1, 2]), np.float32(rng.dirichlet(np.ones(len(spec.candidates)))))
    trainable = tuple(rng.normal(0, 0.1 if w.size > 100 else 1, w.shape).astype(np.float32) for w in trainable)
    return model, Weights(trainable, frozen)


def lines_of(x):
    return [" ".join(f"{index}:{value!r}" for index, value in enumerate(row.tolist()) if value) for row in x]


def forward(model, weights, x):
    rows, columns = np.nonzero(x)
    entries = (tf.constant(part[:, None]) for part in (np.int32(rows), np.int32(columns), x[rows, columns]))
    return model.task.predict(model.logits(weights, len(x), *entries))


def served(folder, model, weights, x):
    fl.export_model(folder, model, weights)
    loaded = tf.saved_model.load(str(folder))
    return loaded.signatures["serving_default"](lines=tf.constant(lines_of(x)))


def check_onnx(model, weights, expected, **inputs):
    session = onnxruntime.InferenceSession(onnx_graph.to_onnx(model, weights).SerializeToString())
    for name, found in zip(expected, session.run(list(expected), inputs), strict=True):
        assert found.dtype == expected[name].numpy().dtype
        np.testing.assert_allclose(found, expected[name], atol=1e-4)


@pytest.mark.parametrize("task", LABELS)
def test_onnx_gives_the_saved_models_blend_for_every_task(tmp_path, task):
    model, weights = build(task, "auto")
    x = np.vstack([X, X[:5] * 1000, 0 * X[:1]])  # Outliers are clipped.
    check_onnx(model, weights, served(tmp_path, model, weights, x), features=x)


def keras_head(units, outputs):
    layers = tf.keras.layers
    return tf.keras.Sequential([layers.LayerNormalization(), layers.Dropout(0.5), layers.Dense(outputs)])


@pytest.mark.parametrize(
    "changes",
    [
        {"architecture": "mlp", "sparse": "tf_idf"},
        {"sparse": "unused"},
        {"sparse": "factor", "dense_columns": ()},
        {"architecture": "custom", "head_fn": keras_head},
    ],
)
def test_onnx_takes_every_head_and_scaling(changes):
    model, weights = build("multiclass", **changes)
    check_onnx(model, weights, forward(model, weights, X), features=X)


def test_a_very_wide_model_takes_indices_and_values():
    model, weights = build(sparse="tf_idf", width=onnx_graph.MOST_DENSE_INPUTS + 1)
    indices = np.tile([*range(8), 10**9, -1], (len(X), 1))  # An index that the model lacks is ignored.
    values = np.c_[X, np.ones((len(X), 2), np.float32)]
    check_onnx(model, weights, forward(model, weights, X), indices=indices, values=values)


def configured(tmp_path, *entries):
    (tmp_path / "features.yaml").write_text("features:\n" + "".join(f"  - {{{entry}}}\n" for entry in entries))
    return fl.Features(config=fl.load_feature_config(tmp_path / "features.yaml"))


def test_onnx_holds_the_built_in_functions_on_numbers(tmp_path):
    features = configured(
        tmp_path,
        "name: f_5-6, dtype: float, preprocessing_info: [{fn: clip, args: {min_value: 0}}, {fn: natural_log}]",
        "name: f_3, dtype: float, preprocessing_info: [{fn: bucketize, args: {boundaries: [-1, 0.5]}}]",
        "name: f_1, dtype: float, preprocessing_info: [{fn: scale, args: {factor: 2, offset: 1}}]",
    )
    model, weights = build(features=features, width=features.offset + 8, dense_columns=())
    weights.non_trainable[0][features.offset + 3] = 1  # Also where it has a weight, a named index does not pass.
    check_onnx(model, weights, served(tmp_path / "model", model, weights, X), features=X)


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    text = configured(tmp_path, "name: title, dtype: string, trainable: true, hash_buckets: 4")
    for features, cause in ((text, "title"), (fl.Features(hash_buckets=8), "`hash_buckets`")):
        for write in (onnx_graph.to_onnx, linear.liblinear_lines):
            with pytest.raises(fl.UserError, match=cause):
                write(*build(features=features))
    for changes, cause in (
        ({"architecture": "auto"}, "not linear"),
        ({"sparse": "tf_idf"}, "tf-idf"),
        ({"task": "multilabel"}, "several labels"),
        ({"labels": (0.5, 1.5)}, "whole numbers"),
    ):
        with pytest.raises(fl.UserError, match=cause):
            linear.liblinear_lines(*build(**changes))


def test_onnx_runtime_needs_no_tensorflow(tmp_path):
    model, weights = build(architecture="auto")
    (tmp_path / "model.onnx").write_bytes(onnx_graph.to_onnx(model, weights).SerializeToString())
    np.save(tmp_path / "x.npy", X)
    script = """
import sys
sys.modules.update(tensorflow=None, onnx=None)
import numpy, onnxruntime
numpy.save("scores", onnxruntime.InferenceSession("model.onnx").run(["scores"], {"features": numpy.load("x.npy")})[0])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), forward(model, weights, X)["scores"], atol=1e-4)


def test_coefficients_are_in_the_users_units_also_for_a_blend_of_linear_models():
    model, weights = build("regression", "auto")
    weights.non_trainable[-1][[bool(each.encoding) for each in candidates.CANDIDATES.values()]] = 0
    header, intercept, *rows = linear.coefficient_rows(model, linear.fold(model, weights))
    assert header == ["feature", "coefficient", "clip_low", "clip_high"]
    assert [row[0] for row in rows] == [f"f_{index}" for index in range(1, 8)]
    coefficients, low, high = np.array([row[1:] for row in rows]).T
    x = np.vstack([X, X[:5] * 1000])
    found = np.clip(x[:, 1:], low, high) @ coefficients + intercept[1]
    np.testing.assert_allclose(found, forward(model, weights, x)["prediction"], atol=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"task": "multiclass"},
        {"task": "multiclass", "labels": (3, 4)},
        {"decision_threshold": 0.8},
        {"task": "multiclass", "class_shares": (0.9, 0.09, 0.01)},
        {"task": "regression"},
        {"task": "ranking"},
    ],
)
def test_liblinear_gives_the_models_predictions(tmp_path, changes):
    if not shutil.which("liblinear-predict") and not os.environ.get("CI"):
        pytest.skip("liblinear-tools is not installed")
    model, weights = build(**changes)
    (tmp_path / "model").write_text("".join(linear.liblinear_lines(model, weights)))
    (tmp_path / "rows").write_text("".join(f"0 {line}\n" for line in lines_of(X)))
    flags = ["-b", "1"] * (not changes)
    subprocess.run(["liblinear-predict", "-q", *flags, "rows", "model", "found"], cwd=tmp_path, check=True)
    found, expected = np.loadtxt(tmp_path / "found", skiprows=len(flags) // 2, ndmin=2), forward(model, weights, X)
    assert len(np.unique(found[:, 0])) > 1
    np.testing.assert_allclose(found[:, 0], expected["prediction"], atol=1e-3)
    if flags:
        np.testing.assert_allclose(found[:, :0:-1], expected["scores"], atol=1e-4)


def test_onnx_takes_a_tables_columns_by_name(tmp_path):
    columns = (
        schema.Column("age (years)", schema.NUMBER, 40),
        schema.Column("Ward", schema.CATEGORY, 0, ("North", "süd")),
        schema.Column("scores", schema.BOOLEAN, 0.25),
        schema.Column("seen", schema.DATE, 3),
    )
    table = schema.Table("outcome", target=schema.Column("outcome", schema.CATEGORY, 0, ("no", "yes")), columns=columns)
    features = fl.Features(table=table, missing_values=("-999",))
    model, weights = build(features=features, width=features.width, labels=(0, 1), sparse="factor", dense_columns=())
    weights.non_trainable[0][0], weights.trainable[1][0] = 0.02, 0
    wards = ["North", "SÜD", "elsewhere", "", "n/a", "-999"]
    cells = {
        "age (years)": ["30", "-999", "", "0", "55", "1"],
        "Ward": wards,
        "scores": ["yes", "no", "", "yes", "no", "no"],
        "seen": ["1970-01-02", "", "1970-01-01", "1970-01-05", "1969-12-25", "1970-01-02"],
    }
    numbers = {
        "age (years)": [30, -999, np.nan, 0, 55, 1],
        "scores_input": [1, 0, np.nan, 1, 0, 0],
        "seen": [1, np.nan, 0, 4, -7, 1],
    }
    fl.export_model(tmp_path, model, weights)
    loaded = tf.saved_model.load(str(tmp_path))
    names = serving_inputs.input_names([column.name for column in columns])
    expected = loaded.signatures["serving_columns"](**dict(zip(names, map(tf.constant, cells.values()), strict=True)))
    session = onnxruntime.InferenceSession(onnx_graph.to_onnx(model, weights).SerializeToString())
    inputs = {"Ward": np.array(wards, object), **{name: np.float32(values) for name, values in numbers.items()}}
    prediction, scores = session.run(["prediction", "scores"], inputs)
    assert [label.encode() for label in prediction] == expected["prediction"].numpy().tolist()
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-4)
    with pytest.raises(fl.UserError, match="CSV"):
        linear.liblinear_lines(model, weights)


def test_onnx_fills_in_missing_values(tmp_path):
    features = fl.Features(missing_values=("-999",), centres=[(1, 0.5, True), (3, -2, False), (5, 1, True)])
    model, weights = build(features=features, width=features.offset + 8, dense_columns=())
    weights.non_trainable[0][0] = 1
    x = X[:4] * [1, 1, 0, 1, 0, 1, 1, 1]
    x[[0, 1, 2, 3], [1, 3, 5, 6]] = np.nan, -999, -999, np.nan
    check_onnx(model, weights, served(tmp_path, model, weights, x), features=np.float32(x))
