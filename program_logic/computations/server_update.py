"""The server's optimizers, and one step of them."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import tensorflow as tf
import tensorflow_federated as tff

_stock = tff.learning.optimizers
Optimizer: TypeAlias = tff.learning.optimizers.Optimizer

# Each takes a rate and an epsilon: the size of update below which an adaptive optimizer stops magnifying it.
OPTIMIZERS: dict[str, Callable[[float, float], Optimizer]] = {
    "sgd": lambda rate, _: _stock.build_sgdm(rate),
    "sgdm": lambda rate, _: _stock.build_sgdm(rate, momentum=0.9),
    "adam": lambda rate, epsilon: _stock.build_adam(rate, beta_2=0.99, epsilon=epsilon),
    "adamw": lambda rate, epsilon: _stock.build_adamw(rate, beta_2=0.99, epsilon=epsilon, weight_decay=1e-3),
    "adagrad": lambda rate, epsilon: _stock.build_adagrad(rate, initial_preconditioner_value=0.0, epsilon=epsilon**2),
    "yogi": lambda rate, epsilon: _stock.build_yogi(
        rate, beta_2=0.99, epsilon=epsilon, initial_preconditioner_value=epsilon**2
    ),
    "rmsprop": lambda rate, epsilon: _stock.build_rmsprop(rate, epsilon=epsilon),
    # Its steps are relative to the weights' size, down to epsilon_2, and a linear model starts at zero.
    "adafactor": lambda rate, epsilon: _stock.build_adafactor(rate, epsilon_1=epsilon**2, epsilon_2=1.0),
}


@attrs.frozen
class ServerSettings:
    """The server's optimizer. With `cosine_rounds`, its steps shrink along half a cosine over that many rounds."""

    optimizer: Optimizer
    cosine_rounds: int | None = None


class ServerUpdate:
    """Applies mean updates to weights of the given specs. The optimizer's state is a flat tuple of tensors."""

    def __init__(self, settings: ServerSettings, specs: tuple[tf.TensorSpec, ...]) -> None:
        self._settings, self._specs = settings, specs

    def initial_state(self) -> tuple[tf.Tensor, ...]:
        leaves = tf.nest.flatten(self._settings.optimizer.initialize(self._specs))
        return tuple(tf.convert_to_tensor(leaf) for leaf in leaves if not isinstance(leaf, bool))

    def step(self, state: Any, weights: Any, update: Any, denominator: tf.Tensor, done: tf.Tensor) -> tuple[Any, Any]:
        """The new state and weights, after `done` earlier rounds."""
        optimizer, horizon = self._settings.optimizer, self._settings.cosine_rounds
        # Adafactor branches on a bool in Python, so bools stay constants and are no part of the state.
        layout, tensors = optimizer.initialize(self._specs), iter(state)
        full = tf.nest.map_structure(lambda leaf: leaf if isinstance(leaf, bool) else next(tensors), layout)
        full, stepped = optimizer.next(full, tuple(weights), tuple(part * (-1 / denominator) for part in update))
        if horizon:
            # Every optimizer's step is proportional to its rate, and not all of them can be given a new rate.
            share = (1 + tf.cos(math.pi * tf.minimum(tf.cast(done, tf.float32) / horizon, 1))) / 2
            stepped = tuple(old + share * (new - old) for old, new in zip(weights, stepped, strict=True))
        leaves = [leaf for leaf in tf.nest.flatten(full) if not isinstance(leaf, bool)]
        return tuple(tf.cast(new, old.dtype) for new, old in zip(leaves, state, strict=True)), tuple(stepped)
