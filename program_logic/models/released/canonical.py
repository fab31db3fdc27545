"""Makes a SavedModel's bytes depend on the model alone.

TensorFlow numbers the functions that it traces from one counter for the whole process, so the same model gets other
names after a resume.
"""

import pathlib
import re
from collections.abc import Iterable
from typing import Any

from tensorflow.core.protobuf import saved_model_pb2

_LABEL = "_user_specified_name"


def renumber_functions(directory: pathlib.Path) -> None:
    """Numbers the graph's functions from 0, in the order in which the graph refers to them."""
    path = directory / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    (graph,) = saved.meta_graphs
    functions, objects = graph.graph_def.library.function, graph.object_graph_def
    new = {old: re.sub(r"_\d+$", f"_{number}", old) for number, old in enumerate(_in_order_of_use(graph))}

    _rename_calls(graph.graph_def.node, new)
    for function in functions:
        function.signature.name = new.get(function.signature.name, function.signature.name)
        _rename_calls(function.node_def, new)
        for spare in function.signature.input_arg:  # An argument that a loop's condition ignores bears its name.
            spare.name = re.sub(r".*___(?=redundant_placeholder)", "", spare.name)
        for argument in function.arg_attr.values():  # A captured variable is labelled with a number from that counter.
            if _LABEL in argument.attr and argument.attr[_LABEL].s.isdigit():
                del argument.attr[_LABEL]
    functions.sort(key=lambda function: function.signature.name)

    concrete = {name: objects.concrete_functions[name].SerializeToString() for name in objects.concrete_functions}
    objects.ClearField("concrete_functions")
    for name, stored in concrete.items():
        objects.concrete_functions[new[name]].ParseFromString(stored)
    for node in objects.nodes:
        if node.HasField("function"):
            node.function.concrete_functions[:] = [new[name] for name in node.function.concrete_functions]
        if node.HasField("bare_concrete_function"):
            bare = node.bare_concrete_function
            bare.concrete_function_name = new[bare.concrete_function_name]

    path.write_bytes(saved.SerializeToString(deterministic=True))
    (directory / "fingerprint.pb").unlink()  # Optional, and a checksum of the file as it was.


def _in_order_of_use(graph: Any) -> list[str]:
    """The functions' names. The order of tracing would not do: a second export in a process traces only some again."""
    unseen = {function.signature.name: function for function in graph.graph_def.library.function}
    saved = [name for node in graph.object_graph_def.nodes for name in node.function.concrete_functions]
    names, queue = [], [*_callees(graph.graph_def.node), *saved]
    for name in queue:
        if name in unseen:
            names.append(name)
            queue += _callees(unseen.pop(name).node_def)
    return [*names, *sorted(unseen)]


def _callees(nodes: Iterable[Any]) -> list[str]:
    return [name for node in nodes for name in (node.op, *(called.name for called in _function_attrs(node)))]


def _function_attrs(node: Any) -> list[Any]:
    values = (node.attr[key] for key in sorted(node.attr))
    return [called for value in values for called in ((value.func,) if value.HasField("func") else value.list.func)]


def _rename_calls(nodes: Iterable[Any], new: dict[str, str]) -> None:
    for node in nodes:
        node.op = new.get(node.op, node.op)
        node.attr.pop("_gradient_op_type", None)  # Numbered too, and names a gradient that is not saved.
        for called in _function_attrs(node):
            called.name = new.get(called.name, called.name)
