import pathlib
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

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
