"""What follows the sparse first layer. A head is a forward function of its weights, which are plain tensors."""

from collections.abc import Sequence
from typing import Protocol

import attrs
import numpy as np
import tensorflow as tf


class Head(Protocol):
    @property
    def units(self) -> int:
        """How wide the first layer is."""

    def initial_weights(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The trainable and the frozen weights."""

    def __call__(
        self, hidden: tf.Tensor, trainable: Sequence[tf.Tensor], frozen: Sequence[tf.Tensor], seed: tf.Tensor | None
    ) -> tf.Tensor:
        """Maps [rows, units] to [rows, outputs]. `seed`, an int64[2], is given in training only."""


@attrs.frozen
class LinearHead:
    """No head at all: the first layer gives the logits."""

    units: int

    def initial_weights(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return [], []

    def __call__(
        self, hidden: tf.Tensor, trainable: Sequence[tf.Tensor], frozen: Sequence[tf.Tensor], seed: tf.Tensor | None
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
        self, hidden: tf.Tensor, trainable: Sequence[tf.Tensor], frozen: Sequence[tf.Tensor], seed: tf.Tensor | None
    ) -> tf.Tensor:
        kernel, bias = trainable
        return tf.matmul(tf.nn.relu(hidden), kernel) + bias
