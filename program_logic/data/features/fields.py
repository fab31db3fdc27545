"""The fields of a row: its qid, and the `key = value` pairs in its comment."""

from collections.abc import Sequence

import tensorflow as tf

from program_logic.data import limits
from program_logic.data.faults import Fault, fault_where, first_fault
from program_logic.data.features import feature_config
from program_logic.data.features.feature_config import Feature
from program_logic.data.rows import Entries
from program_logic.data.svmlight import grammar

# One value for each row, by the feature's node name.
Fields = dict[str, tf.Tensor]

# A key, then its value in one of four groups. In `a= b=2`, `a` is empty and does not swallow `b`.
_PAIR = r'([^\s=#]+)(?:\s*=\s*"([^"]*)"|\s+=\s*(\S*)|=(\S+)|=\s+([^\s=]+)(?:\s|$)|=)'
_NUMBERS = {"float": (grammar.NUMBER, tf.float32), "int64": (rf"[+-]?\d{{1,{grammar.INT64_DIGITS}}}", tf.int64)}


def read(features: Sequence[Feature], qids: tf.Tensor, comments: tf.Tensor, lines: tf.Tensor) -> tuple[Fields, Fault]:
    """The fields that `features` name, typed, with defaults filled in."""
    fields, faults = {}, []
    if any(feature.name != feature_config.QID for feature in features):
        keys, texts, lengths = _pairs(comments)
    for feature in features:
        if feature.name == feature_config.QID:
            text, counts = as_utf8(qids), tf.cast(tf.not_equal(qids, ""), tf.int32)
        else:
            text, counts = Entries(keys, texts, lengths).select(tf.equal(keys, feature.name))[1:]
            text = firsts(text, counts)
            unclosed = tf.strings.regex_full_match(text, r'"\C*')
            faults.append(fault_where(unclosed, lines, f"the field {feature.name} has no closing quotation mark"))
        fields[feature.node_name], fault = typed(feature, text, counts, lines)
        faults.append(fault)
    return fields, first_fault(*faults)


def typed(feature: Feature, text: tf.Tensor, counts: tf.Tensor, lines: tf.Tensor) -> tuple[tf.Tensor, Fault]:
    """A field's values in its dtype, from the `text` that each row gave `counts` times."""
    faults = []
    if feature.dtype != "string":
        counts *= tf.cast(tf.not_equal(text, ""), tf.int32)
        text, fault = _to_number(feature, text, lines)
        faults.append(fault)
    values, fault = apply_serving_info(feature, feature.name, text, counts, lines)
    return values, first_fault(*faults, fault)


def firsts(values: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """[rows]: the first of each row's `counts` values, or 0 or "" where it has none."""
    padded = tf.concat([tf.zeros([1], values.dtype), values], 0)
    return tf.gather(padded, tf.where(counts > 0, tf.cumsum(counts, exclusive=True) + 1, 0))


def apply_serving_info(
    feature: Feature, key: str, values: tf.Tensor, counts: tf.Tensor, lines: tf.Tensor
) -> tuple[tf.Tensor, Fault]:
    """Applies what `serving_info` says to `values`, [rows], of a field that each row gave `counts` times as `key`."""
    missing = tf.equal(counts, 0)
    faults = [fault_where(counts > 1, lines, f"the field {key} has more than one value")]
    if feature.required:
        faults.append(fault_where(missing, lines, f"the required field {key} is missing"))
    if feature.dtype == "float":
        faults.append(fault_where(~tf.math.is_finite(values), lines, f"the field {key} is not a finite float32"))
    return tf.where(missing, tf.constant(feature.default_value, values.dtype), values), first_fault(*faults)


def _pairs(comments: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The keys and values of all comments, and how many each has."""
    # One pass from the left, so that a quoted value is never searched for keys. Splitting gives
    # rest, key, value, rest, key, value, ..., rest for each comment.
    flat = tf.strings.regex_replace(as_utf8(comments), "\n", " ")
    marked = tf.strings.regex_replace(flat, _PAIR, "\n\\1\n\\2\\3\\4\\5\n") + "\n\n"
    cells, parts, _ = tf.raw_ops.StringSplit(input=marked, delimiter="\n", skip_empty=False)
    _, keys, values = tf.unstack(tf.reshape(parts, [-1, 3]), num=3, axis=1)
    owners = cells[::3, 0]
    return keys, values, tf.math.unsorted_segment_sum(tf.ones_like(owners, tf.int32), owners, tf.size(comments))


def as_utf8(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.unicode_transcode(text, "UTF-8", "UTF-8", errors="replace")


def _to_number(feature: Feature, text: tf.Tensor, lines: tf.Tensor) -> tuple[tf.Tensor, Fault]:
    pattern, dtype = _NUMBERS[feature.dtype]
    text = tf.strings.regex_replace(text, grammar.SURPLUS_DECIMALS if dtype.is_floating else r"(\d)\.0*$", r"\1")
    valid = tf.strings.regex_full_match(text, pattern) & (tf.strings.length(text) <= limits.MAX_NUMBER_CHARACTERS)
    kind = "a number, such as 0.5" if dtype.is_floating else f"a whole number of up to {grammar.INT64_DIGITS} digits"
    fault = fault_where(~valid & tf.not_equal(text, ""), lines, f"the field {feature.name} is not {kind}")
    return tf.strings.to_number(tf.where(valid, text, "0"), dtype), fault
