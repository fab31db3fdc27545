"""The custom preprocessing function that feature_config.yaml calls."""

import tensorflow as tf


def strip_endings(text: tf.Tensor, endings: list[str]) -> tf.Tensor:
    """Makes "cheap", "cheaper" and "cheapest" one token. `text` is one example, of shape [1]."""
    return tf.strings.regex_replace(text, rf"(?:{'|'.join(endings)})\b", "")
