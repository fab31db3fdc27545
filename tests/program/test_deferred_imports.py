import subprocess
import sys

SCRIPT = """
import sys
from program import cli

cli.start_quickly()
import tensorflow as tf
import tensorflow_federated as tff
from program_logic import processes

costly = ["jax", "pandas", "scipy.stats", "tensorflow_privacy", "keras.src.layers"]
print(*(name in sys.modules for name in costly))

assert tf.keras.layers.Dense(2)(tf.ones([1, 3])).shape == (1, 2)
assert isinstance(tff.learning.robust_aggregator(), tff.aggregators.WeightedAggregationFactory)
assert tf.lite.TFLiteConverter and not hasattr(tff.aggregators, "nothing")
print(*(name in sys.modules for name in costly))
"""


def test_what_a_command_does_not_need_is_imported_once_a_users_code_asks_for_it(pytestconfig):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=pytestconfig.rootpath, text=True)
    assert output.split() == ["False"] * 5 + ["True"] * 5
