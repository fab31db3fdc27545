"""A user's Keras model as a head: called with tensors in the place of its variables."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras.src
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context as eager_context

from program_logic import errors
from program_logic.models.heads import Dropout, Tensors

HeadFn = Callable[[int, int], "tf.keras.Model"]


class KerasHead:
    """Wraps `head_fn(hidden_units, outputs)`, a Keras model from [rows, hidden_units] to [rows, outputs].

    Weights that Keras freezes, or that get no gradient, are frozen here, so no optimizer ever sees them.
    Layers run in inference mode, which keeps a client update pure; `Dropout` is applied, from the round's seed.
    """

    def __init__(self, head_fn: HeadFn, units: int, outputs: int) -> None:
        self.units = units
        self._build = functools.partial(_build, head_fn, units, outputs)
        self._model = self._build(seed=0)
        with tf.GradientTape() as tape:
            logits = self._model(tf.ones([2, units]), training=False)
        gradients = tape.gradient(logits, self._model.trainable_weights)
        learning = {w.ref() for w, g in zip(self._model.trainable_weights, gradients, strict=True) if g is not None}
        self._learns = [weight.ref() in learning for weight in self._model.weights]
        self._variables = [variable for part in self._split(self._model.weights) for variable in part]

    def _split(self, weights: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(weights, self._learns, strict=True))
        return [w for w, learns in pairs if learns], [w for w, learns in pairs if not learns]

    def initial_weights(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return self._split(self._build(seed=int(rng.integers(2**31))).get_weights())

    def __call__(
        self, hidden: tf.Tensor, dense: tf.Tensor | None, trainable: Tensors, frozen: Tensors, dropout: Dropout | None
    ) -> tf.Tensor:
        tensors = {id(v): tf.convert_to_tensor(t) for v, t in zip(self._variables, [*trainable, *frozen], strict=True)}
        with contextlib.ExitStack() as stack:
            for number, layer in enumerate([self._model, *self._model.submodules]):
                for name, value in list(vars(layer).items()):
                    if name.startswith(("_trainable_weights", "_non_trainable_weights", "_self_")):
                        continue
                    if any(id(leaf) in tensors for leaf in _leaves(value)):
                        swapped = tf.nest.map_structure(lambda leaf: tensors.get(id(leaf), leaf), value)
                        stack.enter_context(_replaced(layer, name, swapped))
                if dropout and isinstance(layer, tf.keras.layers.Dropout):
                    stack.enter_context(_replaced(layer, "call", functools.partial(_drop, dropout, layer, number)))
            return self._model(hidden, training=False)


def _build(head_fn: HeadFn, units: int, outputs: int, seed: int) -> "tf.keras.Model":
    try:
        with _seeded(seed):
            model = head_fn(units, outputs)
            shape = model(tf.ones([2, units]), training=False).shape
    except Exception as error:
        raise errors.UserError(f"The model function failed when called as fn({units}, {outputs}): {error}") from error
    if not isinstance(model, tf.keras.layers.Layer) or shape != (2, outputs):
        raise errors.UserError(
            f"The model function must return a Keras model from [rows, {units}] to [rows, {outputs}], "
            f"but its result gives {shape.as_list()} for 2 rows."
        )
    return model


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators that a user's function may draw from, and then puts them back as they were."""
    # Neither TensorFlow nor Keras has a public way to read or restore its generator.
    context, keras_seeds = eager_context.context(), keras.src.backend._SEED_GENERATOR
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with (
        _replaced(context, "_seed", None),
        _replaced(context, "_rng", None),
        _replaced(keras_seeds, "generator", None),
    ):
        tf.keras.utils.set_random_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _leaves(value: object) -> list[object]:
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    return [value] if values is None else [leaf for item in values for leaf in _leaves(item)]


def _drop(dropout: Dropout, layer: Any, number: int, inputs: tf.Tensor, **_: object) -> tf.Tensor:
    return dropout(inputs, layer.rate, number, layer.noise_shape)


@contextlib.contextmanager
def _replaced(layer: object, name: str, value: object) -> Iterator[None]:
    # Through vars(), because Keras's own __setattr__ would stop tracking the variable.
    attributes = vars(layer)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
