"""The one step in which a site draws secret randomness: the noise that it adds, and the key that samples its rows.

TensorFlow's generators are not fit for secrets, so a runtime knows the step by `NODE` and answers it with `drawn`.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import randomgen
import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations import clients

NODE = "fedlight_site_noise"
KEY_SIZE = 4


class Request(NamedTuple):
    """What the noise is for: a Gaussian mechanism on `size` sums of sensitivity 1, over a sample of the rows.

    `key` is float64[KEY_SIZE], secret but for the coordinator. A site on another host ignores it.
    """

    key: Any
    noise_multiplier: Any
    sampling_rate: Any
    size: Any


def new_key(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2**52, size=KEY_SIZE).astype(np.float64)


@functools.cache
def draw() -> tff.Computation:
    """(<paths=string[?], request=`Request`> -> <key=int32[4], noise=float64[size]>), to be mapped at the clients."""
    vector = tff.TensorType(np.float64, [None])

    @tff.tensorflow.computation(clients.PATHS, Request(vector, np.float64, np.float64, np.float64))
    def step(paths: tf.Tensor, request: Request) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.control_dependencies([tf.raw_ops.Assert(condition=False, data=["This runtime's sites add no noise."])]):
            return tf.identity(tf.zeros([4], tf.int32), NODE), tf.identity(request.key)

    return step


def drawn(secret: bytes, request: Request) -> tuple[np.ndarray, np.ndarray]:
    """The result of `draw`, from AES in counter mode under the first 16 bytes of `secret`."""
    rng = np.random.Generator(randomgen.AESCounter(key=int.from_bytes(secret[:16])))
    return rng.integers(-(2**31), 2**31, 4, np.int32), rng.normal(0, request.noise_multiplier, int(request.size))
