"""Which columns each trainable feature of a config fills, and the graph that fills them."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs
import numpy as np
import tensorflow as tf

from program_logic import errors
from program_logic.data import limits, rows
from program_logic.data.faults import Fault, fault_where, first_fault
from program_logic.data.features import feature_config, fields, preprocessing
from program_logic.data.features.feature_config import Feature
from program_logic.data.rows import Entries

_NOT_FINITE = "preprocessing gives NaN or infinity for the feature "


class IndexSet:
    """A union of ranges, numbered in order from 0."""

    def __init__(self, ranges: Iterable[range]) -> None:
        self._edges: list[int] = []  # Start, stop, start, stop, ...
        for span in sorted(filter(None, ranges), key=lambda span: span.start):
            if self._edges and span.start <= self._edges[-1]:
                self._edges[-1] = max(self._edges[-1], span.stop)
            else:
                self._edges += [span.start, span.stop]
        starts, stops = np.array(self._edges, np.int64).reshape(-1, 2).T
        self._shifts = stops - np.cumsum(stops - starts)
        self.size = int(np.sum(stops - starts))

    def overlaps(self, span: range) -> bool:
        after = bisect.bisect_right(self._edges, span.start)
        return bool(span) and (after % 2 == 1 or bisect.bisect_left(self._edges, span.stop) > after)

    def slice_of(self, span: range) -> slice:
        """The numbers of a range that lies within the set."""
        start = span.start - int(self._shifts[bisect.bisect_right(self._edges, span.start) // 2])
        return slice(start, start + len(span))

    def holds(self, indices: tf.Tensor) -> tf.Tensor:
        return tf.equal(self._edges_below(indices) % 2, 1)

    def number(self, indices: tf.Tensor) -> tf.Tensor:
        """The numbers of indices that lie within the set."""
        return indices - tf.gather(self._shifts, self._edges_below(indices) // 2)

    def _edges_below(self, indices: tf.Tensor) -> tf.Tensor:
        return tf.searchsorted(tf.constant(self._edges, tf.int64), indices, side="right")


@attrs.frozen
class Block:
    """A feature that must be computed.

    Attributes:
        columns: its derived columns. None, if its numbers go back into its indices' own columns.
        sparse: whether it leaves zeros alone, so that only the written values need computing.
    """

    feature: Feature
    pipeline: preprocessing.Pipeline
    columns: range | None
    sparse: bool


class Layout:
    """The columns that each feature fills, in the order of the config. Building it checks the features' functions.

    Attributes:
        blocks: the features that must be computed.
        offset: the number of derived columns, which come before those of the indices.
        named: the indices that the config names. They do not pass through unless they are also `plain`.
    """

    def __init__(self, features: Sequence[Feature], functions: Mapping[str, Callable], highest_index: int | None):
        self.blocks: list[Block] = []
        self.offset = self._dense_values = 0
        self._claimed: list[range] = []  # Indices whose own columns a feature uses.
        self._plain: list[range] = []
        self._trained = IndexSet(feature.indices for feature in features if feature.trainable)
        pipelines: dict[str, preprocessing.Pipeline] = {}  # Features with the same steps share one trace.
        for feature in features:
            with errors.prefixed(f"feature {feature.node_name}"):
                if (steps := repr((feature.dtype, feature.steps))) not in pipelines:
                    pipelines[steps] = preprocessing.Pipeline(feature, functions)
                self._add(feature, pipelines[steps], highest_index)
        self.named = IndexSet(feature.indices for feature in features)
        self.plain = IndexSet(self._plain)

    def derived_name(self, column: int) -> str:
        block, columns = next((b, b.columns) for b in self.blocks if b.columns and column in b.columns)
        feature, position = block.feature, column - columns.start
        if block.pipeline.gives_text:
            return f"{feature.node_name} (token bucket {position})"
        member, part = divmod(position, block.pipeline.size)
        name = f"{feature.node_name} (f_{feature.indices[member]})" if len(feature.indices) > 1 else feature.node_name
        return f"{name}[{part}]" if block.pipeline.size > 1 else name

    def _add(self, feature: Feature, pipeline: preprocessing.Pipeline, highest_index: int | None) -> None:
        indices, count = feature.indices, len(feature.indices) or 1
        self._dense_values += len(indices) * feature.log_at_inference
        taken = any(indices.start < span.stop and span.start < indices.stop for span in self._claimed)
        if not feature.trainable:
            if self._trained.overlaps(indices):
                raise errors.UserError("it is not trainable, but another feature trains on the same index")
        elif pipeline.gives_text or pipeline.size > 1 or taken or not indices:
            size = feature.hash_buckets if pipeline.gives_text else count * pipeline.size
            self.blocks.append(Block(feature, pipeline, range(self.offset, self.offset + size), sparse=False))
            self.offset += size
            self._dense_values += count if pipeline.gives_text else size
        else:
            self._claimed.append(indices)
            if not feature.steps:
                self._plain.append(indices)
            else:
                sparse = count > 1 and pipeline.keeps_zero()
                if not sparse and highest_index is not None and indices[-1] > highest_index:
                    raise errors.UserError(
                        f"it is above the highest index allowed, {highest_index}: see `num_features`"
                    )
                self.blocks.append(Block(feature, pipeline, None, sparse))
                self._dense_values += 0 if sparse else count
        if self._dense_values > feature_config.MAX_DENSE_VALUES:
            raise errors.UserError(
                f"the config computes more than the limit of {feature_config.MAX_DENSE_VALUES:,} values for every row. "
                "A range costs one for each index and bucket, unless it is not logged and its functions map 0 to 0."
            )
        if self.offset > limits.MAX_INDEX:
            raise errors.UserError(f"the config adds more than the limit of {limits.MAX_INDEX:,} columns")


def derive(
    plan: Layout, given: Entries, values: fields.Fields, lines: tf.Tensor, place: Callable[[Entries], Entries]
) -> tuple[Entries, Fault]:
    """The columns of `given` rows, whose keys are indices. `place` turns indices into their own columns."""
    passed = given
    if plan.named.size > plan.plain.size or any(block.feature.indices for block in plan.blocks):
        passed = given.select(~plan.named.holds(given.keys) | plan.plain.holds(given.keys))
    by_index, by_column = [passed], []
    faults: list[Fault] = []
    own: list[tuple[Block, tf.Tensor]] = []
    derived: list[tuple[Block, tf.Tensor]] = []

    written_out = IndexSet(block.feature.indices for block in plan.blocks if not block.sparse)
    matrix: tf.Tensor = to_dense(given, written_out) if written_out.size else None
    for block in plan.blocks:
        indices = block.feature.indices
        if block.sparse:
            part = given.select((given.keys >= indices.start) & (given.keys < indices.stop))
            numbers = tf.reshape(_run(block, part.values, tf.gather(lines, part.owners()), faults), [-1])
            bad = part.count(~tf.math.is_finite(numbers)) > 0
            faults.append(fault_where(bad, lines, _NOT_FINITE + block.feature.node_name))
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
    return rows.merge([*by_column, place(rows.merge(by_index))]), first_fault(*faults)


def to_dense(given: Entries, wanted: IndexSet) -> tf.Tensor:
    """float32[rows, wanted.size], with 0 where an index is absent."""
    part = given.select(wanted.holds(given.keys))
    cells = tf.stack([part.owners(), wanted.number(part.keys)], axis=1)
    return tf.scatter_nd(cells, part.values, [tf.size(given.lengths, tf.int64), wanted.size])


def _run(block: Block, inputs: tf.Tensor, lines: tf.Tensor, faults: list[Fault]) -> tf.Tensor:
    """The block's results for `inputs`, which stand on `lines`. Adds what goes wrong to `faults`."""
    feature = block.feature
    if feature.indices and feature.dtype == "int64":
        whole = tf.equal(inputs, tf.round(inputs)) & (tf.abs(inputs) < 2.0**63)
        faults.append(fault_where(~whole, lines, f"the int64 feature {feature.node_name} is not a whole number"))
        inputs = tf.cast(inputs, tf.int64)
    results, failed = block.pipeline(inputs)
    if failed is not None:
        names = ", ".join(step.fn for step in feature.steps)
        cause = f"preprocessing ({names}) fails on this row's value of the feature {feature.node_name}"
        faults.append(fault_where(failed, lines, cause))
    return results


def _hash_tokens(block: Block, tokens: tf.RaggedTensor, inputs_per_row: int) -> Entries:
    assert block.columns
    columns = block.columns.start + tf.strings.to_hash_bucket_fast(tokens.values, len(block.columns))
    bounds = tf.cast(tokens.row_splits[::inputs_per_row], tf.int32)
    padded = Entries(columns, tf.ones_like(columns, tf.float32), bounds[1:] - bounds[:-1])
    return padded.select(tf.not_equal(tokens.values, ""))


def _non_zeros(group: list[tuple[Block, tf.Tensor]], lines: tf.Tensor) -> tuple[Entries, Fault]:
    """Joins the blocks' dense results first, so that the graph stays small however many features there are."""
    spans = [block.columns or block.feature.indices for block, _ in group]
    matrix = tf.concat([results for _, results in group], axis=1)
    causes = [_NOT_FINITE + b.feature.node_name for (b, _), span in zip(group, spans, strict=True) for _ in span]
    fault = fault_where(~tf.math.is_finite(matrix), lines, causes)
    return rows.from_dense(matrix, tf.constant([key for span in spans for key in span], tf.int64)), fault
