"""How many bytes a federated computation would move between a coordinator and each site, from its types."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow_federated as tff


class Traffic(NamedTuple):
    """Bytes of tensors. The clients' paths and the framing of messages come on top."""

    to_site: int
    from_site: int


def traffic_of(computation: tff.Computation) -> Traffic:
    """What one call broadcasts to a site, and what that site adds to the aggregations."""
    to_site = from_site = 0
    for intrinsic in _intrinsics(computation.to_building_block()):
        operand = intrinsic.type_signature.parameter
        if intrinsic.uri == "federated_broadcast":
            to_site += _bytes(operand)
        elif intrinsic.uri.endswith(("sum", "sum_bitwidth", "mean", "aggregate")):
            from_site += _bytes(operand if isinstance(operand, tff.FederatedType) else operand[0])
    return Traffic(to_site, from_site)


def _intrinsics(node: Any) -> Iterator[tff.framework.Intrinsic]:
    if isinstance(node, tff.framework.Intrinsic):
        yield node
    for child in node.children():
        yield from _intrinsics(child)


def _bytes(type_spec: tff.Type) -> int:
    if isinstance(type_spec, tff.TensorType):
        return math.prod(type_spec.shape) * np.dtype(type_spec.dtype).itemsize
    return sum(map(_bytes, type_spec.children()))
