"""TFF values as the runtimes hold them: a struct is a plain tuple, and a tensor is a NumPy value."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import tensorflow_federated as tff

from program.runtimes.in_process import graphs

Value = Any
_ALIGNMENT = 64  # TensorFlow takes an array without copying it only if it starts at a multiple of this.


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def importer(type_spec: tff.Type) -> Callable[[Any, set[int]], Value]:
    """A function that converts a caller's argument of this type, and notes how many clients it has in a set."""
    if isinstance(type_spec, tff.StructType):
        names, types = zip(*tff.structure.iter_elements(type_spec), strict=True) if len(type_spec) else ((), ())
        parts = [importer(part) for part in types]
        return lambda value, counts: tuple(
            [part(element, counts) for part, element in zip(parts, _elements(value, names), strict=True)]
        )
    if isinstance(type_spec, tff.FederatedType):
        member = importer(type_spec.member)
        if type_spec.placement is tff.SERVER:
            return member

        def at_clients(values: Any, counts: set[int]) -> Callable[[int], Value]:
            if type_spec.all_equal:
                return lambda _: member(values, counts)
            counts.add(len(values))
            return [member(value, counts) for value in values].__getitem__

        return at_clients
    if isinstance(type_spec, tff.SequenceType):
        return lambda dataset, _: graphs.serialise_dataset(dataset)
    dtype = np.dtype(object if type_spec.dtype.type is np.str_ else type_spec.dtype)
    return lambda value, _: np.asarray(value, dtype)


def exporter(type_spec: tff.Type) -> Callable[[Value], Any]:
    """A function that puts a result of this type into the Python containers that the type names."""
    if isinstance(type_spec, tff.FederatedType):
        return exporter(type_spec.member)
    if isinstance(type_spec, tff.SequenceType):
        raise NotImplementedError("A sequence cannot be the result of a computation in this runtime.")
    if not isinstance(type_spec, tff.StructType):
        return lambda value: value[()] if getattr(value, "ndim", None) == 0 else value
    elements = list(tff.structure.iter_elements(type_spec))
    names, parts = [name for name, _ in elements], [exporter(part) for _, part in elements]
    container = type_spec.python_container or (collections.OrderedDict if names and all(names) else tuple)
    by_name = issubclass(container, Mapping) or hasattr(container, "_fields") or attrs.has(container)

    def export(value: Value) -> Any:
        exported = [part(element) for part, element in zip(parts, value, strict=True)]
        return container(**dict(zip(names, exported, strict=True))) if by_name else container(exported)

    return export


def assemble(type_spec: tff.Type, tensors: Iterator[np.ndarray]) -> Value:
    """The next value of this type in `tensors`, which another party sent. Raises `ValueError` if they do not fit."""
    if isinstance(type_spec, tff.StructType):
        return tuple([assemble(part, tensors) for part in type_spec])
    tensor = next(tensors, None)
    if not isinstance(type_spec, tff.TensorType) or tensor is None:
        raise ValueError(f"there is no tensor for {type_spec}")
    if tensor.dtype != (object if type_spec.dtype.type is np.str_ else type_spec.dtype) or not (
        type_spec.shape is None
        or (
            len(type_spec.shape) == tensor.ndim
            and all(wanted in (None, size) for wanted, size in zip(type_spec.shape, tensor.shape, strict=True))
        )
    ):
        raise ValueError(f"{tensor.dtype}{list(tensor.shape)} is not {type_spec}")
    return tensor


def _elements(value: Any, names: tuple[str | None, ...]) -> Any:
    if isinstance(value, tuple | list | tff.structure.Struct):
        return value
    if isinstance(value, Mapping):
        return [value[name] for name in names] if all(names) else value.values()
    return attrs.astuple(value, recurse=False)
