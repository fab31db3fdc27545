"""Plans, once, which columns each trainable feature of a config fills."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs
import numpy as np
import tensorflow as tf

from program_logic import errors
from program_logic.data import limits
from program_logic.data.features import feature_config, preprocessing
from program_logic.data.features.feature_config import Feature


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


@attrs.frozen
class Layout:
    """`named` indices do not pass through unless they are also `plain`. There are `offset` derived columns."""

    blocks: tuple[Block, ...]
    named: IndexSet
    plain: IndexSet
    offset: int

    def derived_name(self, column: int) -> str:
        block, columns = next((b, b.columns) for b in self.blocks if b.columns and column in b.columns)
        feature, position = block.feature, column - columns.start
        if block.pipeline.gives_text:
            return f"{feature.node_name} (token bucket {position})"
        member, part = divmod(position, block.pipeline.size)
        name = f"{feature.node_name} (f_{feature.indices[member]})" if len(feature.indices) > 1 else feature.node_name
        return f"{name}[{part}]" if block.pipeline.size > 1 else name


def plan(features: Sequence[Feature], functions: Mapping[str, Callable], highest_index: int | None) -> Layout:
    """Checks every feature's functions, and deals out the columns in the order of the list."""
    planner = _Planner(functions, highest_index, IndexSet(feature.indices for feature in features if feature.trainable))
    for feature in features:
        try:
            planner.add(feature)
        except errors.UserError as error:
            raise errors.UserError(f"feature {feature.node_name}: {error}") from None
    named = IndexSet(feature.indices for feature in features)
    return Layout(tuple(planner.blocks), named, IndexSet(planner.plain), planner.offset)


@attrs.define
class _Planner:
    functions: Mapping[str, Callable]
    highest_index: int | None
    trained: IndexSet
    blocks: list[Block] = attrs.Factory(list)
    plain: list[range] = attrs.Factory(list)
    offset: int = 0
    _claimed: list[range] = attrs.Factory(list)
    _dense_values: int = 0
    _pipelines: dict[str, preprocessing.Pipeline] = attrs.Factory(dict)

    def add(self, feature: Feature) -> None:
        pipeline, indices = self._pipeline(feature), feature.indices
        count = len(indices) or 1
        if feature.log_at_inference:
            self._spend(len(indices))
        if not feature.trainable:
            if self.trained.overlaps(indices):
                raise errors.UserError("it is not trainable, but another feature trains on the same index")
        elif pipeline.gives_text:
            self._spend(count)
            self._derive(feature, pipeline, feature.hash_buckets)
        elif pipeline.size > 1 or not self._claim(indices):
            self._spend(count * pipeline.size)
            self._derive(feature, pipeline, count * pipeline.size)
        elif not feature.steps:
            self.plain.append(indices)
        elif count > 1 and pipeline.keeps_zero():
            self.blocks.append(Block(feature, pipeline, None, sparse=True))
        else:
            if self.highest_index is not None and indices[-1] > self.highest_index:
                raise errors.UserError(
                    f"it is above the highest index allowed, {self.highest_index}: see `num_features`"
                )
            self._spend(count)
            self.blocks.append(Block(feature, pipeline, None, sparse=False))

    def _pipeline(self, feature: Feature) -> preprocessing.Pipeline:
        """Features with the same steps share one, so that it is traced once."""
        recipe = repr((feature.dtype, feature.steps))
        if recipe not in self._pipelines:
            self._pipelines[recipe] = preprocessing.Pipeline(feature, self.functions)
        return self._pipelines[recipe]

    def _claim(self, indices: range) -> bool:
        """Whether these are indices whose own columns were still free."""
        if not indices or any(indices.start < span.stop and span.start < indices.stop for span in self._claimed):
            return False
        self._claimed.append(indices)
        return True

    def _derive(self, feature: Feature, pipeline: preprocessing.Pipeline, size: int) -> None:
        self.blocks.append(Block(feature, pipeline, range(self.offset, self.offset + size), sparse=False))
        self.offset += size
        if self.offset > limits.MAX_INDEX:
            raise errors.UserError(f"the config adds more than the limit of {limits.MAX_INDEX:,} columns")

    def _spend(self, values: int) -> None:
        self._dense_values += values
        if self._dense_values > feature_config.MAX_DENSE_VALUES:
            raise errors.UserError(
                f"the config computes more than the limit of {feature_config.MAX_DENSE_VALUES:,} values for every row. "
                "A range costs one for each index and bucket, unless it is not logged and its functions map 0 to 0."
            )
