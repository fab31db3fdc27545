"""What a released model accepts, svmlight lines, `tf.train.Example`s or a table's columns, brought to one form."""

import keyword
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import tensorflow as tf

from program_logic.data import rows as rows_lib
from program_logic.data import segments
from program_logic.data.faults import Fault, fault_where, first_fault
from program_logic.data.features import feature_config, fields, layout, preprocessing
from program_logic.data.features.features import Features
from program_logic.data.rows import Entries, Rows
from program_logic.data.svmlight import decoding, grammar, parsing
from program_logic.data.tables import cells, encoding

_INDICES, _VALUES = feature_config.INDICES_KEY, feature_config.VALUES_KEY


class Examples(NamedTuple):
    """A batch before preprocessing. `lines` numbers its rows for faults, and `fault` is the first so far."""

    given: Entries
    values: fields.Fields
    lines: tf.Tensor
    fault: Fault

    def value_of(self, feature: feature_config.Feature) -> tf.Tensor:
        """[rows] for a field, and [rows, indices] otherwise."""
        if feature.indices:
            return layout.to_dense(self.given, layout.IndexSet([feature.indices]))
        return self.values[feature.node_name]


def from_lines(features: Features, lines: tf.Tensor) -> Examples:
    """Reads string[n] svmlight lines. No index is too high here."""
    max_index = None
    if not features.hash_buckets:
        lines, max_index = _without_long_indices(lines), 10**grammar.INT64_DIGITS
    rows, fault = decoding.decode_lines(lines, attrs.evolve(features.decode_options, max_index=max_index))
    values, field_fault = features.read_fields(rows.qids, rows.comments, rows.lines)
    return Examples(
        Entries(rows.indices, rows.values, rows.row_lengths), values, rows.lines, first_fault(fault, field_fault)
    )


def from_table(features: Features, matrix: tf.Tensor, texts: tf.Tensor) -> Examples:
    """Reads what `TableReader.features` gives."""
    lines = tf.range(1, tf.shape(matrix, tf.int64)[0] + 1)
    given, values, fault = features.from_table(matrix, texts, lines)
    return Examples(given, values, lines, fault)


def column_names(features: Features) -> list[str]:
    """The columns of its table that a model reads."""
    assert features.table
    return list(dict.fromkeys([*(column.name for column in features.table.columns), *dict(features.table_fields)]))


def input_names(columns: Sequence[str]) -> list[str]:
    """A signature's name for each column: its own, with `_` for what TensorFlow does not allow in one."""
    names: dict[str, str] = {}
    for column in columns:
        name = re.sub(r"^(?![A-Za-z])", "c_", re.sub(r"\W", "_", column, flags=re.ASCII))
        while name.lower() in names or keyword.iskeyword(name.lower()):  # Loading makes each an argument in lower case.
            name += "_"
        names[name.lower()] = name
    return list(names.values())


def from_columns(features: Features, columns: Mapping[str, tf.Tensor]) -> Examples:
    """Reads a string[n] of cells for each of `column_names`."""
    assert features.table
    lines = tf.range(1, tf.size(next(iter(columns.values())), tf.int64) + 1)
    texts = tf.zeros([tf.size(lines), 0], tf.string)
    if features.table_fields:
        flat = fields.as_utf8(tf.concat([columns[name] for name, _ in features.table_fields], 0))
        flat = tf.where(cells.is_missing(flat, features.missing_values), "", tf.strings.strip(flat))
        texts = tf.transpose(tf.reshape(flat, [len(features.table_fields), tf.size(lines)]))
    matrix, fault = encoding.from_texts(features.table, columns, features.missing_values, lines)
    examples = from_table(features, matrix, texts)
    return examples._replace(fault=first_fault(fault, examples.fault))


def _without_long_indices(lines: tf.Tensor) -> tf.Tensor:
    """Drops the pairs whose index is too long to convert, and so was never seen in training. Comments are kept."""
    long_index = rf"[1-9]\d{{{grammar.INT64_DIGITS},}}:"
    pair_or_comment = rf"(#\C*)|\b0*{long_index}{grammar.NUMBER}(?:\s|$|(#\C*))"
    return tf.cond(
        tf.reduce_any(tf.strings.regex_full_match(lines, rf"\C*{long_index}\C*")),
        lambda: tf.strings.regex_replace(lines, pair_or_comment, r"\1\2"),
        lambda: lines,
    )


def from_protos(features: Features, protos: tf.Tensor) -> Examples:
    """Reads string[n] serialised `tf.train.Example`s; docs/serving.md has their layout."""
    dtypes = {_INDICES: tf.int64, _VALUES: tf.float32}
    dtypes |= {feature.serving_name: preprocessing.DTYPES[feature.dtype] for feature in features.parsed}
    # The bare op: `tf.io.parse_example` builds ragged tensors, which are slow to trace.
    parsed = tf.raw_ops.ParseExampleV2(
        serialized=protos,
        names=tf.constant([], tf.string),
        sparse_keys=tf.constant([], tf.string),
        dense_keys=tf.constant([], tf.string),
        ragged_keys=list(dtypes),
        dense_defaults=[],
        num_sparse=0,
        sparse_types=[],
        ragged_value_types=list(dtypes.values()),
        ragged_split_types=[tf.int32] * len(dtypes),
        dense_shapes=[],
    )
    lists = {
        key: (flat, splits[1:] - splits[:-1])
        for key, flat, splits in zip(dtypes, parsed.ragged_values, parsed.ragged_row_splits, strict=True)
    }
    lines = tf.range(1, tf.size(protos, tf.int64) + 1)

    (indices, lengths), (numbers, counts) = lists[_INDICES], lists[_VALUES]
    faults = [fault_where(tf.not_equal(lengths, counts), lines, f"{_INDICES} and {_VALUES} differ in length")]
    if features.missing_values:
        numbers = tf.where(tf.math.is_nan(numbers), float(grammar.MISSING_VALUE), numbers)
    size = tf.size(indices)
    parts = [Entries(indices, tf.pad(numbers, [[0, size]])[:size], lengths)]  # Aligned, even where that is a fault.

    values = {}
    for feature in features.parsed:
        if not feature.indices:
            flat, counts = lists[feature.serving_name]
            flat = fields.as_utf8(flat) if feature.dtype == "string" else flat
            values[feature.node_name], fault = fields.apply_serving_info(
                feature, feature.serving_name, fields.firsts(flat, counts), counts, lines
            )
            faults.append(fault)
    named = {feature.serving_name: feature.indices for feature in features.parsed if feature.indices}
    if named:
        part, fault = _named_indices(named, lists, lines)
        parts.append(part)
        faults.append(fault)

    given, fault = _tidy(rows_lib.merge(parts), lines, first_fault(*faults), features.repeated_indices)
    count = tf.size(given.lengths)  # 0 after a fault.
    return Examples(given, {name: value[:count] for name, value in values.items()}, lines[:count], fault)


def _named_indices(
    named: dict[str, range], lists: dict[str, tuple[tf.Tensor, tf.Tensor]], lines: tf.Tensor
) -> tuple[Entries, Fault]:
    """An index or a range under its serving name: a list with no value, or one for each of its indices."""
    counts = tf.stack([lists[key][1] for key in named])
    wrong = (counts > 0) & tf.not_equal(tf.cast(counts, tf.int64), [[len(span)] for span in named.values()])
    causes = [f"{key} must hold {len(span)} value{'s' * (len(span) > 1)}, or none" for key, span in named.items()]
    fault = fault_where(tf.transpose(wrong), lines, causes)

    starts = tf.constant([span.start for span in named.values()], tf.int64)
    lengths = tf.reshape(counts, [-1])
    places = tf.cast(segments.ranges(0, lengths), tf.int64)
    indices = places + tf.repeat(starts, tf.reduce_sum(counts, axis=1))
    numbers = tf.concat([tf.cast(lists[key][0], tf.float32) for key in named], 0)
    return rows_lib.interleave(Entries(indices, numbers, lengths), len(named)), fault


def _tidy(given: Entries, lines: tf.Tensor, fault: Fault, repeated_indices: str) -> tuple[Entries, Fault]:
    """The decoder's own rules for order, repeats, zeros and finite values."""
    absent = tf.fill(tf.shape(lines), "")
    numbers = tf.where(tf.math.is_nan(given.values), float("inf"), given.values)  # Text never decodes to NaN.
    no_labels = tf.zeros([0], tf.float64), tf.zeros_like(given.lengths)
    rows = Rows(given.keys, numbers, given.lengths, *no_labels, absent, absent, lines, tf.ones_like(lines, tf.float32))
    rows, fault = parsing.tidy(rows, fault, None, repeated_indices)
    return Entries(rows.indices, rows.values, rows.row_lengths), fault
