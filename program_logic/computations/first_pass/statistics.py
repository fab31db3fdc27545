"""The first pass: one federated computation that describes a population without collecting its rows."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations import clients
from program_logic.computations.first_pass import tallies
from program_logic.data import source as source_lib
from program_logic.training_rounds import materialize

ANY_TASK = (True, False, False)


@attrs.frozen(eq=False)
class Statistics:
    """A population, less the clients that were left out for a fault.

    Attributes:
        totals: plain numbers.
        columns: ascending by key.
        labels: ascending by key.
        fault_counts: how many files have each of the kinds of fault in `packing`, left out or not.
        faults: for each kind, the first few as `PATH:LINE: cause`.
        widest_path: a file that holds the highest column.
    """

    totals: tallies.Totals
    columns: tallies.Columns
    labels: tallies.Labels
    fault_counts: tuple[int, ...]
    faults: tuple[tuple[str, ...], ...]
    widest_path: str

    @property
    def width(self) -> int:
        return int(self.columns.keys[-1]) + 1 if len(self.columns.keys) else 0


def concatenate_at_server(value: tff.Value) -> tff.Value:
    """{T}@CLIENTS -> T@SERVER, where each tensor of T is joined on its first axis, whose length must be unknown."""
    member = value.type_signature.member

    def no_rows(leaf: tff.TensorType) -> tf.Tensor:
        return tf.zeros([0, *leaf.shape[1:]], tf.string if leaf.dtype.type is np.str_ else leaf.dtype)

    empty = tff.tensorflow.computation(lambda: tff.types.structure_from_tensor_type_tree(no_rows, member))
    join = tff.tensorflow.computation(lambda one, other: _concatenate([one, other]), member, member)
    return tff.federated_aggregate(value, empty(), join, join, tff.federated_computation(lambda total: total, member))


@functools.lru_cache(maxsize=1)
def build_statistics(loader: clients.ClientLoader) -> tff.Computation:
    """(<kinds=bool[3]@SERVER, paths={string[?]}@CLIENTS> -> `tallies.Tallies`@SERVER), the sites' end to end."""

    @tff.tensorflow.computation
    def tally(paths: tf.Tensor, data: Any, kinds: tf.Tensor) -> tallies.Tallies:
        return tf.nest.map_structure(_any_length, tallies.tally_site(paths, data, kinds))

    @tff.federated_computation(tff.FederatedType(tff.TensorType(np.bool_, [3]), tff.SERVER), clients.PATHS_AT_CLIENTS)
    def statistics(kinds: tff.Value, paths: tff.Value) -> tff.Value:
        return concatenate_at_server(
            tff.federated_map(tally, (paths, loader.load(paths), tff.federated_broadcast(kinds)))
        )

    return statistics


async def collect_statistics(
    source: source_lib.SvmlightDataSource, loader: clients.ClientLoader, kinds: Sequence[bool] = ANY_TASK
) -> Statistics:
    """Visits every client once, in the current context, and leaves out those with the given `kinds` of fault."""
    parts: list[tallies.Tallies] = []
    for group in source.everyone():
        parts.append(await materialize(build_statistics(loader)(np.array(kinds), group)))
        # Merging only when the rest has outgrown what is merged keeps both time and memory in proportion.
        if len(parts) > 256 or sum(len(part.columns.keys) for part in parts[1:]) > len(parts[0].columns.keys) + 2**22:
            parts = [_merged(parts)]
    totals, columns, labels, faults, widest = _merged(parts)
    return Statistics(
        totals=tallies.Totals(*(part.item() for part in totals)),
        columns=_sorted_by_key(columns),
        labels=_sorted_by_key(labels),
        fault_counts=tuple(faults.counts[0].tolist()),
        faults=tuple(tuple(sorted(map(os.fsdecode, faults.messages[faults.kinds == kind]))) for kind in range(3)),
        widest_path="".join(map(os.fsdecode, widest.paths)),
    )


def _concatenate(parts: Sequence[Any]) -> Any:
    return tf.nest.map_structure(lambda *leaves: tf.concat(leaves, axis=0), *parts)


def _any_length(tensor: tf.Tensor) -> tf.Tensor:
    return tf.compat.v1.placeholder_with_default(tensor, [None, *tensor.shape[1:]])


def _merged(parts: Sequence[tallies.Tallies]) -> tallies.Tallies:
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), tallies.merge(_concatenate(parts)))


def _sorted_by_key(table: Any) -> Any:
    order = np.argsort(table.keys)
    return type(table)(*(part[order] for part in table))
