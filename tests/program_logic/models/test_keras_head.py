import random

import numpy as np
import tensorflow as tf

from program_logic.models.model import Model, ModelSpec


def head(units, outputs):
    from_numpy = tf.keras.initializers.Constant(np.random.normal(size=outputs))
    return tf.keras.Sequential([tf.keras.layers.Dense(outputs, bias_initializer=from_numpy)])


def initial_weights(seed):
    spec = ModelSpec("regression", 2, architecture="custom", hidden_units=3)
    return np.concatenate([part.ravel() for part in Model(spec, head_fn=head).initial_weights(seed).trainable[2:]])


def draws(between):
    tf.keras.utils.set_random_seed(5)
    between()
    in_keras = tf.keras.initializers.RandomNormal()([1])[0]
    return [random.random(), np.random.random(), float(tf.random.uniform([])), float(in_keras)]


def test_a_head_follows_the_seed_and_leaves_the_global_generators_alone():
    assert draws(lambda: initial_weights(1)) == draws(lambda: None)
    np.testing.assert_array_equal(initial_weights(1), initial_weights(1))
    assert np.all(initial_weights(1) != initial_weights(2))
