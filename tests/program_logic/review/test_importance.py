import asyncio

import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from sklearn import metrics

import program_logic as fl
from program_logic.review import importance


def linear(task, table, bias, features=None, labels=()):
    model = fl.Model(fl.ModelSpec(task, len(table), labels), features)
    return model, model.initial_weights()._replace(trainable=(np.float32(table), np.float32(bias)))


def measure(model, weights, source, **arguments):
    return dict(asyncio.run(importance.measure_importance(model, weights, source, **arguments)))


def test_the_gain_is_that_of_setting_a_column_to_its_mean(in_process, plain_loader, population_of, as_svmlight):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(200, 5)) * (rng.random((200, 5)) < 0.6) + [0, 0, 0, 0, 100]).round(2)
    table = rng.normal(size=(4, 3))  # The last column is past the model's table.
    y = np.argmax(x[:, :4] @ table + rng.gumbel(size=(200, 3)), axis=1)
    source = population_of(as_svmlight(x[:50], y[:50]), "", as_svmlight(x[50:], y[50:]))
    found = measure(*linear("multiclass", table, [0, 0, 0], labels=range(3)), source, loader=plain_loader)

    def loss(column):
        neutral = np.where(np.arange(5) == column, x.mean(0), x)
        return metrics.log_loss(y, special.softmax(neutral[:, :4] @ table, axis=1))

    assert found == pytest.approx({f"f_{column}": loss(column) - loss(-1) for column in range(4)}, abs=1e-5)
    assert list(found.values()) == sorted(found.values(), reverse=True)


def test_among_many_columns_in_any_units_a_sample_finds_those_that_matter(
    in_process, plain_loader, population_of, as_svmlight, monkeypatch
):
    monkeypatch.setattr(importance, "_MOST_ROWS", 100)
    rng = np.random.default_rng(1)
    z, units, effects = rng.normal(size=(400, 100)), 10.0 ** rng.uniform(-4, 4, 100), np.full(100, 0.05)
    offsets = np.full(100, 200.0)  # Measured from 0, every other column would move the logits more.
    effects[[3, 50, 97]], offsets[[3, 50, 97]] = (3, -2, 1), 0
    source = population_of(as_svmlight((z + offsets) * units, z @ effects))
    found = measure(
        *linear("regression", (effects / units)[:, None], [-offsets @ effects]), source, loader=plain_loader
    )
    assert list(found)[:3] == ["f_3", "f_50", "f_97"] and len(found) == importance.MOST_FEATURES
    assert found["f_3"] == pytest.approx(3**2 / 2, rel=0.3)


def test_a_categorys_columns_count_as_one_and_what_they_share_does_not_count(in_process, population_of, tmp_path):
    entry = "  - {{name: {}, dtype: string, trainable: true, hash_buckets: 64}}\n"
    (tmp_path / "features.yaml").write_text("features:\n" + entry.format("colour") + entry.format("shape"))
    features = fl.Features(config=fl.load_feature_config(tmp_path / "features.yaml"))
    table = np.zeros((129, 1))
    table[tf.strings.to_hash_bucket_fast("red", 64)], table[64:128] = 2, 5
    rows = [f"{2 * (c == 'red')} # colour = {c} shape = {s}\n" for c in ("red", "blue") for s in ("round", "flat")]
    found = measure(*linear("regression", table, [-5], features), population_of("".join(rows)))
    assert found == pytest.approx({"colour": 0.5, "shape": 0}, abs=1e-6)
