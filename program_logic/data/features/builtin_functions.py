"""The built-in preprocessing functions. Each takes a tensor of any shape, so a whole batch at once.

The first three have the names, arguments and defaults that ml4ir gives them.
"""

import itertools
import string
from collections.abc import Callable

import tensorflow as tf

from program_logic.data.features import feature_config


def split_and_pad_string(text: tf.Tensor, split_char: str = ",", max_length: int = 20) -> tf.Tensor:
    """[...] -> [..., max_length]: the first tokens of each text, padded with ""."""
    if not 1 <= max_length <= feature_config.MAX_DENSE_VALUES:
        raise ValueError(f"max_length must be between 1 and {feature_config.MAX_DENSE_VALUES:,}")
    tokens = tf.strings.split(tf.reshape(text, [-1]), sep=split_char, maxsplit=max_length)
    padded = tf.reshape(tokens.to_tensor("", shape=[None, max_length]), tf.concat([tf.shape(text), [max_length]], 0))
    return tf.ensure_shape(padded, text.shape.concatenate([max_length]))


def preprocess_text(
    text: tf.Tensor,
    remove_punctuation: bool = False,
    to_lower: bool = False,
    punctuation: str = string.punctuation,
    replace_with_whitespace: bool = False,
    remove_quotes: bool = False,
) -> tf.Tensor:
    """Removes quotation marks; removes punctuation, or makes each run of it and of spaces one; lowers the case."""
    if remove_quotes:
        text = _remove_quotes(text)
    marks = "".join(rf"\x{{{ord(mark):x}}}" for mark in punctuation)
    if remove_punctuation and replace_with_whitespace:
        text = tf.strings.strip(tf.strings.regex_replace(text, f"[ {marks}]+", " "))
    elif remove_punctuation and marks:
        text = tf.strings.regex_replace(text, f"[{marks}]+", "")
    return tf.strings.lower(text, encoding="utf-8") if to_lower else text


def _remove_quotes(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(text, "[\"']", "")


def natural_log(x: tf.Tensor, shift: int | float = 1.0) -> tf.Tensor:
    """log(x + shift)."""
    return tf.math.log(tf.cast(x, tf.float32) + float(shift))


def clip(x: tf.Tensor, min_value: int | float = -float("inf"), max_value: int | float = float("inf")) -> tf.Tensor:
    """`x`, held between two bounds."""
    if not min_value <= max_value:
        raise ValueError("min_value must not be above max_value")
    return tf.minimum(tf.maximum(tf.cast(x, tf.float32), float(min_value)), float(max_value))


def scale(x: tf.Tensor, factor: int | float = 1.0, offset: int | float = 0.0) -> tf.Tensor:
    """x * factor + offset."""
    return tf.cast(x, tf.float32) * float(factor) + float(offset)


def bucketize(x: tf.Tensor, boundaries: list) -> tf.Tensor:
    """[...] -> [..., len(boundaries) + 1], one-hot. A boundary belongs to the bucket above it."""
    numbers = all(isinstance(boundary, int | float) for boundary in boundaries)
    if not (boundaries and numbers and all(low < high for low, high in itertools.pairwise(boundaries))):
        raise ValueError("boundaries must be a list of ascending numbers")
    x = tf.cast(x, tf.float32)
    bucket = tf.raw_ops.Bucketize(input=x, boundaries=list(map(float, boundaries)))
    # A NaN from an earlier step must be reported, not hidden in a bucket.
    return tf.where(tf.math.is_nan(x)[..., None], float("nan"), tf.one_hot(bucket, len(boundaries) + 1))


ON_TEXT: dict[str, Callable] = {
    "split_and_pad_string": split_and_pad_string,
    "preprocess_text": preprocess_text,
    "remove_quotes": _remove_quotes,
}
ON_NUMBERS: dict[str, Callable] = {"natural_log": natural_log, "clip": clip, "scale": scale, "bucketize": bucketize}
