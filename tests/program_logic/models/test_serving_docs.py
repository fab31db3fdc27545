"""Runs what docs/feature-config.md and docs/serving.md show."""

import re

import pytest

from program_logic.data.features.features import Features, load_feature_config
from program_logic.data.svmlight import decoding
from program_logic.models import serving
from program_logic.models.model import Model, ModelSpec


@pytest.fixture
def blocks(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def find(page, language):
        return re.findall(f"```{language}\n(.*?)```", (pytestconfig.rootpath / "docs" / page).read_text(), re.DOTALL)

    return find


def test_the_config_reads_the_line_shown(blocks, tmp_path):
    (tmp_path / "features.yaml").write_text(blocks("feature-config.md", "yaml")[0])
    names = {}
    exec("".join(blocks("feature-config.md", "python")), names)
    features = names["features"]
    assert features.config == load_feature_config("features.yaml")
    assert names["first_characters"](["étés"], count=2).numpy().tolist() == ["ét".encode()]

    rows, _ = features.transform(
        decoding.decode_lines(blocks("feature-config.md", "text")[:1], features.decode_options)[0]
    )
    found = [features.column_name(column).split()[0] for column in rows.indices]
    assert sorted(zip(found, rows.values.numpy().astype(float).round(2), strict=True)) == [
        ("f_1", 4.8),
        ("f_12", 5),
        ("f_4", 0.5),
        ("query_text", 1),
        ("query_text", 1),
    ]


def test_both_signatures_are_called_as_shown(blocks):
    model = Model(ModelSpec("regression", 20), Features())
    weights = model.initial_weights()
    weights.trainable[0][:, 0] = range(20)
    serving.export_model("out/model", model, weights)
    names = {}
    for block, expected in zip(blocks("serving.md", "python"), ([18.5, 8], [18.5]), strict=True):
        exec(block, names)
        assert names["result"]["prediction"].numpy().tolist() == expected
