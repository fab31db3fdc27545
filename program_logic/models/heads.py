"""What follows the first layer. A head is a forward function of its weights, which are plain tensors."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import attrs
import numpy as np
import tensorflow as tf

Tensors: TypeAlias = Sequence[tf.Tensor]
_MASKS = 64


@attrs.frozen
class Dropout:
    """Drops units in training.

    Attributes:
      seed: int64[2].
      row_keys: int32[rows], random. With them, a row's mask does not depend on which rows share its batch.
    """

    seed: tf.Tensor
    row_keys: tf.Tensor | None = None

    def __call__(self, inputs: tf.Tensor, rate: float, layer: int, noise_shape: Any = None) -> tf.Tensor:
        """`inputs`, [rows, ...], with the share `rate` set to 0 and the rest scaled up. Masks differ by `layer`."""
        drop = tf.nn.experimental.stateless_dropout
        if self.row_keys is None or noise_shape is not None:
            return drop(inputs, rate, self.seed + layer, "philox", noise_shape)
        masks = drop(tf.ones(tf.concat([[_MASKS], tf.shape(inputs)[1:]], 0)), rate, self.seed + layer, "philox")
        return inputs * tf.gather(masks, self.row_keys % _MASKS)


class Head(Protocol):
    """To add a model, write one of these and choose it in `Model.__init__`."""

    def initial_weights(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The trainable and the frozen weights."""

    def __call__(
        self, hidden: tf.Tensor, dense: tf.Tensor | None, trainable: Tensors, frozen: Tensors, dropout: Dropout | None
    ) -> tf.Tensor:
        """Maps the first layer, [rows, units], to [rows, outputs].

        `dense` is the scaled dense columns, if the model has any. `dropout` is given in training only.
        """


class LinearHead:
    """No head at all: the first layer gives the logits."""

    def initial_weights(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return [], []

    def __call__(
        self, hidden: tf.Tensor, dense: tf.Tensor | None, trainable: Tensors, frozen: Tensors, dropout: Dropout | None
    ) -> tf.Tensor:
        return hidden


@attrs.frozen
class MlpHead:
    """relu(hidden) @ kernel + bias."""

    units: int
    outputs: int

    def initial_weights(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        kernel = rng.normal(0, self.units**-0.5, (self.units, self.outputs))
        return [kernel.astype(np.float32), np.zeros(self.outputs, np.float32)], []

    def __call__(
        self, hidden: tf.Tensor, dense: tf.Tensor | None, trainable: Tensors, frozen: Tensors, dropout: Dropout | None
    ) -> tf.Tensor:
        kernel, bias = trainable
        return tf.matmul(tf.nn.relu(hidden), kernel) + bias
