"""Checkpoints and models that were written earlier, by tools/store_formats.py, must stay usable."""

import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf

from program import flags, program
from program.outputs import checkpoint_files
from program.settings import Settings
from program_logic.models import serving
from program_logic.models.released import model_files

STORED = sorted((pathlib.Path(__file__).parent / "stored").iterdir())
each_stored = pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)


def resume(stored, output, rounds):
    places = [f"--train_data={stored / 'clients'}", f"--output_dir={output}"]
    words = [f"--flagfile={stored / 'flags.txt'}", *places, f"--total_rounds={rounds}"]
    program.run(flags.parse(Settings, words))


def served(folder):
    model = tf.saved_model.load(str(folder / "model"))
    return model.signatures["serving_default"](lines=tf.constant(["1:2 3:1", "2:2 3:1"]))


@pytest.mark.parametrize("module", [checkpoint_files, model_files])
def test_the_current_format_is_among_the_stored(module):
    assert f"format_{module.FORMAT_VERSION}" in [path.name for path in STORED]


@each_stored
def test_a_stored_checkpoint_gives_the_stored_model_and_trains_on(stored, tmp_path):
    shutil.copytree(stored / "checkpoints", tmp_path / "checkpoints")
    spec, weights = serving.read_model(stored / "model")
    resume(stored, tmp_path, 4)
    np.testing.assert_equal(serving.read_model(tmp_path / "model"), (spec, weights))
    np.testing.assert_allclose(served(tmp_path)["scores"], served(stored)["scores"], atol=1e-6)
    assert served(stored)["prediction"].numpy().tolist() == [1, -1]
    resume(stored, tmp_path, 5)
    assert [line.partition(",")[0] for line in (tmp_path / "metrics" / "train.csv").read_text().split()] == [
        "round",
        "5",
    ]
    assert served(tmp_path)["scores"][0, 1] > served(stored)["scores"][0, 1]
    resume(stored, tmp_path, 6)  # From a checkpoint of today's, with the same command still.
    assert checkpoint_files.versions(tmp_path / "checkpoints")[-1] == 6


def test_the_first_stored_model_scores_as_its_weights_say():
    _, ((table, bias), (scale,)) = serving.read_model(STORED[0] / "model")
    logits = np.array([[0, 2, 0, 1], [0, 0, 2, 1]]) * scale @ table + bias
    np.testing.assert_allclose(served(STORED[0])["scores"][:, 1:], 1 / (1 + np.exp(-logits)), rtol=1e-5)
