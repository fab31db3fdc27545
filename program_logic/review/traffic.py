"""How many bytes a federated computation would move between a coordinator and each site, from its types."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow_federated as tff
from google.protobuf import message


class Traffic(NamedTuple):
    """Bytes of tensors. The clients' paths and the framing of messages come on top."""

    to_site: int
    from_site: int


def traffic_of(computation: tff.Computation) -> Traffic:
    """What one call broadcasts to a site, and what that site adds to the aggregations."""
    to_site = from_site = 0
    for node in _intrinsics(tff.framework.serialize_computation(computation)):
        operand = node.type.function.parameter
        if node.intrinsic.uri == "federated_broadcast":
            to_site += _bytes(tff.types.deserialize_type(operand))
        elif node.intrinsic.uri.endswith(("sum", "sum_bitwidth", "mean", "aggregate")):
            addend = operand.struct.element[0].value if operand.HasField("struct") else operand
            from_site += _bytes(tff.types.deserialize_type(addend))
    return Traffic(to_site, from_site)


def _intrinsics(part: message.Message) -> Iterator[Any]:
    """The intrinsics in any part of a computation's proto."""
    for field, value in part.ListFields():
        if field.name == "intrinsic":
            yield part
        elif field.message_type and field.name not in ("type", "tensorflow"):
            for child in [value] if isinstance(value, message.Message) else value:
                yield from _intrinsics(child)


def _bytes(type_spec: tff.Type) -> int:
    if isinstance(type_spec, tff.TensorType):
        return math.prod(type_spec.shape) * np.dtype(type_spec.dtype).itemsize
    return sum(map(_bytes, type_spec.children()))
