"""A model as an ONNX graph: tf2onnx converts the model's own TensorFlow code, behind inputs that suit ONNX."""

import functools
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx

from program_logic import errors
from program_logic.data.features import layout
from program_logic.data.features.features import Features
from program_logic.models import scaling, tasks
from program_logic.models.export import onnx_columns
from program_logic.models.model import Model, Weights

MOST_DENSE_INPUTS = 100_000
_OPSET = 17


def to_onnx(model: Model, weights: Weights) -> onnx.ModelProto:
    """A graph with the SavedModel's outputs `prediction` and `scores`.

    Its input is `features`, float32[N, highest index + 1]. Past `MOST_DENSE_INPUTS` columns the inputs are `indices`,
    int64[N, K], and `values`, float32[N, K], where a shorter row is padded with values of 0. A model of a
    table takes a vector for each column: see `onnx_columns`.

    Raises:
      UserError: If some preprocessing cannot be exported. It is named.
    """
    features, inputs = model.features, model.spec.width - model.features.offset
    if features.hash_buckets:
        raise _refusal("the hashing of `hash_buckets`")
    plan = layout.Layout(features.config.features, features.preprocessing_keys_to_fns, None)
    blocks = plan.blocks
    for block in blocks:
        _check(block, is_wide=inputs > MOST_DENSE_INPUTS)
    if features.table:
        table = features.table

        def from_cells(cells: tf.Tensor) -> dict[str, tf.Tensor]:
            outputs = _from_matrix(model, weights, onnx_columns.encode(table, features.missing_values, cells))
            if table.label_names and isinstance(model.task, tasks.Multiclass):
                outputs["prediction"] = tf.gather(table.label_names, tf.cast(outputs["prediction"], tf.int32))
            return outputs

        graph = _convert(from_cells, [tf.TensorSpec([None, len(table.columns)], tf.float32, "cells")], "the model")
        return onnx_columns.with_named_inputs(graph, table, features.missing_values)
    if inputs > MOST_DENSE_INPUTS:
        if features.missing_values:
            raise _refusal(f"`missing_values` in a model of more than {MOST_DENSE_INPUTS:,} columns")
        signature = [
            tf.TensorSpec([None, None], tf.int64, "indices"),
            tf.TensorSpec([None, None], tf.float32, "values"),
        ]
        return _convert(functools.partial(_from_entries, model, weights), signature, "the model")
    # A feature that no training row held may lie past the table.
    inputs = max([inputs, *(block.feature.indices.stop for block in blocks if block.columns)])
    return _convert(
        lambda matrix: _from_matrix(model, weights, _columns(features, plan, matrix)[:, : model.spec.width]),
        [tf.TensorSpec([None, inputs], tf.float32, "features")],
        "the model",
    )


def _check(block: layout.Block, is_wide: bool) -> None:
    what = f"the feature {block.feature.node_name}"
    if not block.feature.indices or block.pipeline.gives_text:
        raise _refusal(f"{what}, which a feature config reads from text or from a field")
    what += f" ({', '.join(step.fn for step in block.feature.steps)})"
    if is_wide:
        raise _refusal(f"{what} in a model of more than {MOST_DENSE_INPUTS:,} columns")
    _convert(functools.partial(_preprocess, block), [tf.TensorSpec([None, len(block.feature.indices)])], what)


def _preprocess(block: layout.Block, matrix: tf.Tensor) -> tf.Tensor:
    values = tf.cast(tf.reshape(matrix, [-1]), tf.int64 if block.feature.dtype == "int64" else tf.float32)
    return tf.reshape(block.pipeline(values)[0], [-1, matrix.shape[1] * block.pipeline.size])


def _columns(features: Features, plan: layout.Layout, matrix: tf.Tensor) -> tf.Tensor:
    """What `Features.columns` gives, for dense rows: the derived columns, flags for gaps, and the indices' own."""
    flags = matrix[:, :0]
    if features.missing_values:
        centres, missing = np.zeros(matrix.shape[1], np.float32), onnx_columns.gaps(matrix, features.missing_values)
        for index, centre, _ in features.centres or ():
            centres[index : index + 1] = centre
        if flagged := [index for index, _, has_flag in features.centres or () if has_flag]:
            flags = tf.gather(tf.cast(missing, tf.float32), flagged, axis=1)
        matrix = tf.where(missing, centres, matrix)
    blocks, passed = plan.blocks, matrix
    if plan.named.size > plan.plain.size:
        with tf.init_scope():
            indices = tf.range(matrix.shape[1], dtype=tf.int64)
            passes = (~plan.named.holds(indices) | plan.plain.holds(indices)).numpy()
        passed = matrix * passes.astype(np.float32)
    derived, own, done = [], [], 0
    for block in blocks:
        if block.columns:
            derived.append(_preprocess(block, matrix[:, block.feature.indices.start : block.feature.indices.stop]))
    for block in sorted((block for block in blocks if not block.columns), key=lambda b: b.feature.indices.start):
        start, stop = block.feature.indices.start, block.feature.indices.stop
        if start < matrix.shape[1]:
            own += [passed[:, done:start], _preprocess(block, matrix[:, start:stop])]
            done = stop
    return tf.concat([part for part in (*derived, flags, *own, passed[:, done:]) if part.shape[1]], axis=1)


def _from_matrix(model: Model, weights: Weights, matrix: tf.Tensor) -> dict[str, tf.Tensor]:
    spec, hidden = model.spec, tf.zeros([tf.shape(matrix)[0], model.spec.units])
    if spec.table_rows:
        hidden = tf.matmul(_scaled(model, matrix, weights.non_trainable[0]), weights.trainable[0])
    dense = tf.gather(matrix, spec.dense_columns, axis=1) if spec.dense_columns else None
    return _outputs(model, weights, hidden, dense)


def _from_entries(model: Model, weights: Weights, indices: tf.Tensor, values: tf.Tensor) -> dict[str, tf.Tensor]:
    spec, hidden, dense = model.spec, tf.zeros([tf.shape(values)[0], model.spec.units]), None
    known = (indices >= 0) & (indices < spec.width)
    indices, values = indices * tf.cast(known, tf.int64), values * tf.cast(known, tf.float32)
    if spec.table_rows:
        scaled = _scaled(model, values, tf.gather(weights.non_trainable[0], indices) if spec.scaled else None)
        hidden = tf.reduce_sum(scaled[:, :, None] * tf.gather(weights.trainable[0], indices), axis=1)
    if spec.dense_columns:
        matches = tf.equal(indices[:, :, None], np.array(spec.dense_columns, np.int64))
        dense = tf.reduce_sum(values[:, :, None] * tf.cast(matches, tf.float32), axis=1)
    return _outputs(model, weights, hidden, dense)


def _scaled(model: Model, values: tf.Tensor, factors: Any) -> tf.Tensor:
    """[rows, n]: the values as the table reads them."""
    if not model.spec.scaled:
        return values
    scaled = scaling.scale_sparse(model.spec.sparse_scaling, values, factors)
    if model.spec.sparse_scaling != "tf_idf":
        return scaled
    return scaled / scaling.row_length(tf.reduce_sum(scaling.length_terms(scaled, factors), axis=1, keepdims=True))


def _outputs(model: Model, weights: Weights, hidden: tf.Tensor, dense: tf.Tensor | None) -> dict[str, tf.Tensor]:
    trainable, frozen = ([tf.constant(weight) for weight in part[1:]] for part in weights)
    each = model.from_sparse_layer(hidden, dense, trainable, frozen, None)
    return model.task.predict(tf.reduce_sum(each * np.reshape(model.blend(weights), [-1, 1, 1]), axis=0))


def _convert(function: Any, signature: list[tf.TensorSpec], what: str) -> onnx.ModelProto:
    handlers = {"MulNoNan": _multiply, "SelectV2": _select, "Bucketize": _bucketize}
    traced = tf.function(lambda *inputs: function(*inputs), autograph=False)
    try:
        proto, _ = tf2onnx.convert.from_function(
            traced,
            signature,
            opset=_OPSET,
            custom_op_handlers={op: (handler, []) for op, handler in handlers.items()},
        )
        onnx.checker.check_model(proto, full_check=True)  # tf2onnx only logs an op that it cannot convert.
    except (ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise _refusal(f"{what}: {str(error).strip().splitlines()[0][:200]}") from error
    return proto


def _multiply(graph: Any, node: Any, *_: Any) -> None:
    node.type = "Mul"  # The two differ only on infinite inputs.


def _select(graph: Any, node: Any, *_: Any) -> None:
    node.type = "Where"  # tf2onnx would multiply by the mask, which lets a NaN through.


def _bucketize(graph: Any, node: Any, *_: Any) -> None:
    """A value's bucket is the number of boundaries that it reaches."""
    last = graph.make_const(f"{node.name}_axis", np.array([-1], np.int64)).output[0]
    boundaries = graph.make_const(f"{node.name}_boundaries", np.array(node.get_attr("boundaries").floats, np.float32))
    values = graph.make_node("Unsqueeze", [node.input[0], last]).output[0]
    reached = graph.make_node("GreaterOrEqual", [values, boundaries.output[0]]).output[0]
    counted = graph.make_node("Cast", [reached], {"to": onnx.TensorProto.INT32}).output[0]
    graph.remove_node(node.name)
    graph.make_node("ReduceSum", [counted, last], {"keepdims": 0}, name=node.name, outputs=node.output)


def _refusal(what: str) -> errors.UserError:
    return errors.UserError(f"ONNX cannot hold {what.removesuffix('.')}. Serve the SavedModel instead.")
