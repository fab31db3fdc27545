"""Carries out a `Layout` on a batch of rows, in the graph."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from program_logic.data.features import entries, fields, layout
from program_logic.data.features.entries import Entries
from program_logic.data.svmlight.rows import Fault, first_fault

_NOT_FINITE = "preprocessing gives NaN or infinity for the feature "


def derive(
    plan: layout.Layout, given: Entries, values: fields.Fields, lines: tf.Tensor, place: Callable[[Entries], Entries]
) -> tuple[Entries, Fault]:
    """The columns of `given` rows, whose keys are indices. `place` turns indices into their own columns."""
    passed = given
    if plan.named.size > plan.plain.size or any(block.feature.indices for block in plan.blocks):
        passed = given.select(~plan.named.holds(given.keys) | plan.plain.holds(given.keys))
    by_index, by_column = [passed], []
    faults: list[Fault] = []
    own: list[tuple[layout.Block, tf.Tensor]] = []
    derived: list[tuple[layout.Block, tf.Tensor]] = []

    written_out = layout.IndexSet(block.feature.indices for block in plan.blocks if not block.sparse)
    matrix: tf.Tensor = to_dense(given, written_out) if written_out.size else None
    for block in plan.blocks:
        indices = block.feature.indices
        if block.sparse:
            part = given.select((given.keys >= indices.start) & (given.keys < indices.stop))
            numbers = tf.reshape(_run(block, part.values, tf.gather(lines, part.owners()), faults), [-1])
            bad = part.count(~tf.math.is_finite(numbers)) > 0
            faults.append(fields.fault_where(bad, lines, _NOT_FINITE + block.feature.node_name))
            by_index.append(part._replace(values=numbers))
            continue
        count = len(indices) or 1
        inputs = matrix[:, written_out.slice_of(indices)] if indices else values[block.feature.node_name]
        results = _run(block, tf.reshape(inputs, [-1]), lines if count == 1 else tf.repeat(lines, count), faults)
        if block.pipeline.gives_text:
            by_column.append(_hash_tokens(block, results, count))
        else:
            (derived if block.columns else own).append((block, tf.reshape(results, [-1, count * block.pipeline.size])))

    for group, parts in ((own, by_index), (derived, by_column)):
        if group:
            part, fault = _non_zeros(group, lines)
            parts.append(part)
            faults.append(fault)
    return entries.merge([*by_column, place(entries.merge(by_index))]), first_fault(*faults)


def to_dense(given: Entries, wanted: layout.IndexSet) -> tf.Tensor:
    """float32[rows, wanted.size], with 0 where an index is absent."""
    part = given.select(wanted.holds(given.keys))
    cells = tf.stack([part.owners(), wanted.number(part.keys)], axis=1)
    return tf.scatter_nd(cells, part.values, [tf.size(given.lengths, tf.int64), wanted.size])


def _run(block: layout.Block, inputs: tf.Tensor, lines: tf.Tensor, faults: list[Fault]) -> tf.Tensor:
    """The block's results for `inputs`, which stand on `lines`. Adds what goes wrong to `faults`."""
    feature = block.feature
    if feature.indices and feature.dtype == "int64":
        whole = tf.equal(inputs, tf.round(inputs)) & (tf.abs(inputs) < 2.0**63)
        faults.append(fields.fault_where(~whole, lines, f"the int64 feature {feature.node_name} is not a whole number"))
        inputs = tf.cast(inputs, tf.int64)
    results, failed = block.pipeline(inputs)
    if failed is not None:
        names = ", ".join(step.fn for step in feature.steps)
        cause = f"preprocessing ({names}) fails on this row's value of the feature {feature.node_name}"
        faults.append(fields.fault_where(failed, lines, cause))
    return results


def _hash_tokens(block: layout.Block, tokens: tf.RaggedTensor, inputs_per_row: int) -> Entries:
    assert block.columns
    columns = block.columns.start + tf.strings.to_hash_bucket_fast(tokens.values, len(block.columns))
    bounds = tf.cast(tokens.row_splits[::inputs_per_row], tf.int32)
    padded = Entries(columns, tf.ones_like(columns, tf.float32), bounds[1:] - bounds[:-1])
    return padded.select(tf.not_equal(tokens.values, ""))


def _non_zeros(group: list[tuple[layout.Block, tf.Tensor]], lines: tf.Tensor) -> tuple[Entries, Fault]:
    """Joins the blocks' dense results first, so that the graph stays small however many features there are."""
    spans = [block.columns or block.feature.indices for block, _ in group]
    matrix = tf.concat([results for _, results in group], axis=1)
    row, column = tf.unstack(tf.where(~tf.math.is_finite(matrix))[:1], num=2, axis=1)
    culprit = tf.gather(np.repeat(np.arange(len(spans)), list(map(len, spans))), column)
    causes = [_NOT_FINITE + block.feature.node_name for block, _ in group]
    fault = Fault(tf.reduce_sum(tf.gather(lines, row)), tf.strings.reduce_join(tf.gather(causes, culprit)))
    return entries.from_dense(matrix, tf.constant([key for span in spans for key in span], tf.int64)), fault
