"""A user's preprocessing function and model head, for the benchmarks."""

import tensorflow as tf


def drop_vowels(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(text, "[aeiou]", "")


def head(hidden_units: int, outputs: int) -> tf.keras.Model:
    layers = tf.keras.layers
    return tf.keras.Sequential([layers.ReLU(), layers.Dense(hidden_units, "relu"), layers.Dense(outputs)])
