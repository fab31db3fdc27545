"""The inputs of an ONNX model that was trained on CSV files: a vector for each column, named by its header.

A category is a string. Any other column is float32 with NaN for a gap: 0 or 1 for false or true, and for a date the
days from 1970.
"""

import unicodedata
from collections.abc import Sequence

import numpy as np
import onnx
import tensorflow as tf
from onnx import helper

from program_logic.data.tables import cells as cells_lib
from program_logic.data.tables import schema

_PREFIX = "fedlight/"  # For the graph's own names, which a header must not meet.


def gaps(values: tf.Tensor, missing_values: Sequence[str]) -> tf.Tensor:
    """Where float32 `values` are NaN or one of `missing_values`."""
    missing = tf.math.is_nan(values)
    for number in cells_lib.missing_numbers(missing_values):
        missing |= tf.equal(values, number)
    return missing


def encode(table: schema.Table, missing_values: Sequence[str], cells: tf.Tensor) -> tf.Tensor:
    """What `encoding.entries` gives, as a matrix. `cells` is [rows, columns], with a category's place for its text."""
    sizes = np.diff(table.starts)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    place = np.arange(table.width) - np.repeat(table.starts[:-1], sizes)
    kinds, centres = np.array([each.kind for each in table.columns]), [each.centre for each in table.columns]
    missing = tf.math.is_nan(cells) | (gaps(cells, missing_values) & (kinds == schema.NUMBER))
    filled = tf.gather(
        tf.where(missing, np.where(kinds == schema.CATEGORY, -1, centres).astype("f4"), cells), owner, axis=1
    )
    chosen = tf.cast(tf.equal(filled, place.astype(np.float32)), tf.float32)
    flags = tf.gather(tf.cast(missing, tf.float32), owner, axis=1)
    return tf.where(place == sizes[owner] - 1, flags, tf.where(kinds[owner] == schema.CATEGORY, chosen, filled))


def with_named_inputs(model: onnx.ModelProto, table: schema.Table, missing_values: Sequence[str]) -> onnx.ModelProto:
    """`model`, whose one input is the `cells` of `encode`, with an input for each column in its place."""
    outputs = [output.name for output in model.graph.output]
    model = onnx.compose.add_prefix(model, _PREFIX)
    graph, axis, nodes, parts = model.graph, f"{_PREFIX}column_axis", [], []
    cells = graph.input.pop().name
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([1], np.int64), axis))
    for number, column in enumerate(table.columns):
        name = f"{column.name}_input" if column.name in outputs else column.name
        is_text = column.kind == schema.CATEGORY
        kind = onnx.TensorProto.STRING if is_text else onnx.TensorProto.FLOAT
        graph.input.append(helper.make_tensor_value_info(name, kind, ["N"]))
        if is_text:
            nodes.append(_lookup(column, missing_values, name, name := f"{_PREFIX}place_{number}"))
        parts.append(f"{_PREFIX}column_{number}")
        nodes.append(helper.make_node("Unsqueeze", [name, axis], parts[-1:]))
    nodes += [helper.make_node("Concat", parts, [cells], axis=1), *graph.node]
    for output, name in zip(graph.output, outputs, strict=True):
        nodes.append(helper.make_node("Identity", [output.name], [name]))
        output.name = name
    del graph.node[:]
    graph.node.extend(nodes)
    if all(opset.domain != "ai.onnx.ml" for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    return model


def _lookup(column: schema.Column, missing_values: Sequence[str], text: str, place: str) -> onnx.NodeProto:
    """ONNX Runtime folds case only where a locale is installed, so the usual spellings are each listed."""
    known = [*enumerate(column.categories), *((np.nan, word) for word in (*schema.MISSING, *missing_values))]
    places = {
        unicodedata.normalize(form, spell(word)): float(at)
        for at, word in known
        for spell in (str, str.lower, str.upper, str.title, str.capitalize)
        for form in ("NFC", "NFD")
    }
    return helper.make_node(
        "LabelEncoder",
        [text],
        [place],
        domain="ai.onnx.ml",
        keys_strings=list(places),
        values_floats=list(places.values()),
        default_float=float(len(column.categories)),
    )
