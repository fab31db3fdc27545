import pathlib
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from sklearn import metrics

import program
from program import export
from program_logic import UserError

STORED = pathlib.Path(__file__).parent / "outputs/stored/format_1/model"


def test_the_command_exports_a_model_of_the_first_release(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "program", "export", f"--model={STORED}", f"--output={tmp_path}/new/model.onnx"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    session, saved = onnxruntime.InferenceSession(tmp_path / "new/model.onnx"), tf.saved_model.load(str(STORED))
    x = np.eye(session.get_inputs()[0].shape[1], dtype=np.float32)
    expected = saved.signatures["serving_default"](lines=tf.constant([f"{index}:1" for index in range(len(x))]))
    np.testing.assert_allclose(session.run(["scores"], {"features": x})[0], expected["scores"], atol=1e-4)


def test_the_output_cannot_replace_the_model(tmp_path):
    model = shutil.copytree(STORED, tmp_path / "model")
    for output, cause in ((model, "not an ordinary file"), (model / "saved_model.pb", "a part of the model")):
        with pytest.raises(UserError, match=cause):
            export.export(export.Options(model=model, output=output))


def test_a_model_of_csv_files_goes_from_training_to_onnx(tmp_path):
    rng = np.random.default_rng(0)
    ages, wards = rng.normal(60, 9, 120).round(), rng.choice(["North", "South"], 120)
    outcomes = np.where(ages + 15 * (wards == "North") + rng.normal(0, 3, 120) > 68, "ill", "well")
    lines = map("{},{},{}\n".format, ages, wards, outcomes)
    (tmp_path / "rows.csv").write_text("Age,Ward,Outcome\n" + "".join(lines))
    data = {"train_data": tmp_path / "rows.csv", "test_data": tmp_path / "rows.csv", "label_column": "Outcome"}
    summary = program.train(**data, output_dir=tmp_path / "run", model="linear", total_rounds=20)
    export.export(export.Options(model=tmp_path / "run/model", output=tmp_path / "model.onnx"))
    inputs = {"Age": np.float32(ages), "Ward": wards.astype(object)}
    prediction, scores = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["prediction", "scores"], inputs)
    assert np.mean(prediction == outcomes) == summary["test"]["accuracy"] > 0.8
    assert metrics.log_loss(outcomes, scores) == pytest.approx(summary["test"]["loss"], abs=1e-4)
    assert "\nWard = North," in (tmp_path / "run/coefficients.csv").read_text()
