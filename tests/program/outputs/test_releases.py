import asyncio

import numpy as np
import tensorflow_federated as tff

from program.outputs.metric_files import CsvFile
from program.outputs.releases import MetricsManager, ModelManager


def release(path, *rows):
    manager = MetricsManager([CsvFile(path)])
    for key, row in rows:
        asyncio.run(manager.release(row, key))
    manager.flush()
    return path.read_text()


def test_numbers_of_any_kind_and_depth_are_written_and_nothing_else(tmp_path):
    row = {"a": np.float32(0.1), "b": {"c": np.array(2), "d": True}, "text": "=1+1", "table": np.eye(2)}
    assert release(tmp_path / "m.csv", (1, {}), (2, row)) == "round,a,b/c,b/d\n2,0.1,2,1\n"


def test_a_round_released_again_replaces_itself_and_later_ones(tmp_path):
    assert release(tmp_path / "m.csv", (1, {"a": 1}), (2, {"a": 2}), (2, {"a": 3})) == "round,a\n1,1\n2,3\n"
    assert release(tmp_path / "m.csv", (1, {"a": 4})) == "round,a\n1,4\n"


class Reference(tff.program.MaterializableValueReference):
    type_signature = tff.TensorType(np.float32)

    async def get_value(self):
        return np.float32(0.5)


def test_references_are_released_as_their_values(tmp_path):
    assert release(tmp_path / "m.csv", (1, {"a": Reference(), "b": {"c": Reference()}})) == "round,a,b/c\n1,0.5,0.5\n"
    exported = []
    manager = ModelManager(tmp_path / "model", tmp_path / "models", lambda _, weights: exported.append(weights))
    asyncio.run(manager.release([Reference()], "final"))
    assert exported == [[0.5]]
