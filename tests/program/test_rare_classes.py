"""`class_weight` and `decision_threshold`, from the settings to the released model."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from sklearn import linear_model, metrics

import program
from program_logic import ModelSpec, UserError, read_model

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6000, 3)).round(3)
CHANCES = special.expit(X @ [1.2, -0.8, 0] - 3.5)
Y = (RNG.random(6000) < CHANCES).astype(int)
TRAIN, TEST = slice(0, 4000), slice(4000, None)


@pytest.fixture
def train(tmp_path, as_svmlight):
    """The summary, and the released model's outputs for the test rows."""
    for name, rows in (("train.svm", TRAIN), ("test.svm", TEST)):
        (tmp_path / name).write_text(as_svmlight(X[rows], Y[rows]))

    def run(**settings):
        data = {"train_data": tmp_path / "train.svm", "test_data": tmp_path / "test.svm"}
        summary = program.train(**data, output_dir=tmp_path / "out", model="linear", total_rounds=150, **settings)
        model = tf.saved_model.load(str(tmp_path / "out/model"))
        served = model.signatures["serving_default"](lines=tf.constant(data["test_data"].read_text().splitlines()))
        assert summary["test"]["recall"] == pytest.approx(metrics.recall_score(Y[TEST], served["prediction"]))
        return summary, served["prediction"].numpy(), served["scores"].numpy()[:, 1]

    return run


def test_balanced_classes_predict_as_scikit_learn_does_and_the_scores_stay_calibrated(train):
    summary, prediction, scores = train(class_weight="balanced")
    pooled = linear_model.LogisticRegression(class_weight="balanced").fit(X[TRAIN], Y[TRAIN])
    assert np.mean(prediction == pooled.predict(X[TEST])) > 0.98
    assert scores.mean() == pytest.approx(CHANCES[TEST].mean(), rel=0.15)
    assert summary["test"]["loss"] == pytest.approx(metrics.log_loss(Y[TEST], scores), rel=1e-4)
    assert (summary["headline"]["metric"], summary["headline"]["verdict"]) == ("average_precision", "better")


def test_a_threshold_is_chosen_on_validation_rows_and_saved(train, tmp_path):
    summary, prediction, scores = train(decision_threshold="f1")
    threshold = summary["decision_threshold"]
    assert read_model(tmp_path / "out/model")[0].decision_threshold == threshold
    np.testing.assert_array_equal(prediction, scores > threshold)
    assert summary["model"]["validation_rows"] == pytest.approx(400, abs=2)
    assert summary["test"]["f1"] > metrics.f1_score(Y[TEST], scores > 0.5) + 0.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decision_threshold": 1.5}, "between 0 and 1"),
        ({"decision_threshold": "f1", "validation_fraction": 0}, "validation rows"),
        ({"class_weight": "balanced", "dp_epsilon": 1, "dp_delta": 1e-6}, "private run"),
        ({"decision_threshold": 0.2, "task": "regression"}, "binary or multilabel"),
        ({"class_weight": "balanced", "task": "regression"}, "has none"),
    ],
)
def test_what_cannot_be_done_is_refused(train, settings, message):
    with pytest.raises(UserError, match=message):
        train(**settings)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_the_weighted_loss_is_lowest_at_the_true_chances(task):
    """With rows that are all alike, those are the classes' shares."""
    shares = np.array([0.9, 0.1] if task == "binary" else [0.7, 0.2, 0.1])
    built = ModelSpec(task, 1, range(len(shares)), class_shares=shares).build_task()
    labels = np.repeat(np.arange(len(shares), dtype=float), np.int32(np.round(shares * 10)))[:, None]
    logits = tf.constant((np.log if task == "multiclass" else special.logit)(shares)[-built.outputs :], tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        losses, _ = built.losses(tf.tile(logits[None], [10, 1]), labels, tf.zeros(10, tf.int32))
    np.testing.assert_allclose(tape.gradient(losses, logits), 0, atol=1e-5)
    assert losses[-1] > losses[0]  # The rarest label's row weighs more.
    slightly_more = built.predict(logits[None] + np.eye(built.outputs, dtype=np.float32)[-1] * 0.1)["prediction"]
    assert np.ravel(slightly_more)[-1] == (1 if task == "multilabel" else len(shares) - 1)


def test_a_threshold_moves_the_prediction_and_not_the_scores():
    logits = tf.constant(special.logit([[0.19], [0.21]]), tf.float32)
    for task, labels in (("binary", (0, 1)), ("multilabel", (7,))):
        found = ModelSpec(task, 1, labels, decision_threshold=0.2).build_task().predict(logits)
        assert np.ravel(found["prediction"]).tolist() == [0, 1]
        np.testing.assert_allclose(found["scores"][:, -1], [0.19, 0.21], rtol=1e-5)
