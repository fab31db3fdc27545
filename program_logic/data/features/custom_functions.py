"""Runs a user's functions in the graph, one example at a time, and keeps their errors from escaping."""

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from program_logic import errors

Batch: TypeAlias = tf.Tensor | tf.RaggedTensor

# Stateful ops that leave a function pure, and the other way round.
_PURE = {"Assert", "CheckNumerics", "CheckNumericsV2", "If", "Case", "While", "StatefulPartitionedCall"}
_IMPURE = {"PyFuncStateless", "ReadFile", "MatchingFiles"}


def trace(function: Callable, example: tf.TensorSpec) -> tuple[Callable[[tf.Tensor], tf.Tensor], tf.TensorSpec]:
    """`function` as self-contained graph code, and what it returns. Refuses one that a model could not carry."""

    def call(tensor: tf.Tensor) -> tf.Tensor:
        result = function(tensor)
        is_tokens = isinstance(result, tf.RaggedTensor) and result.dtype == tf.string
        return result.to_tensor("") if is_tokens else result

    try:
        traced = tf.function(call).get_concrete_function(example)
    except Exception as error:
        raise errors.UserError(
            f"it cannot be saved with the model, as it does not run as TensorFlow graph code on one "
            f"{example.dtype.name} tensor of shape {example.shape}: {_gist(error)}"
        ) from None
    result = traced.structured_outputs
    if not isinstance(result, tf.Tensor) or result.dtype.is_complex or result.dtype in (tf.variant, tf.resource):
        raise errors.UserError("it must return one tensor of text or of real numbers")
    graph_def = traced.graph.as_graph_def()
    _check_pure(traced, graph_def)

    def with_constants(tensor: tf.Tensor) -> tf.Tensor:
        # TFF cannot serialise a captured eager tensor, so large constants are copied into the graph.
        values = [tensor, *(tf.constant(value, captured.dtype) for captured, value in constants)]
        inputs = {placeholder.name: value for placeholder, value in zip(traced.inputs, values, strict=True)}
        return tf.import_graph_def(graph_def, inputs, [traced.outputs[0].name])[0]

    constants = [(captured, captured.numpy()) for captured in traced.captured_inputs]
    return with_constants if constants else traced, tf.TensorSpec(result.shape, result.dtype)


def _gist(error: Exception) -> str:
    """The cause, without the stack that AutoGraph puts before it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    named = [line for line in lines if line.startswith(f"{type(error).__name__}:")]
    return (named[0] if named else f"{type(error).__name__}: {lines[0] if lines else ''}")[:400]


def _check_pure(traced: tf.types.experimental.ConcreteFunction, graph_def: tf.compat.v1.GraphDef) -> None:
    if any(captured.dtype == tf.resource for captured in traced.captured_inputs):
        raise errors.UserError(
            "it cannot be saved with the model, as it uses a variable or a lookup table. "
            "For a vocabulary, compare with a constant through tf.equal."
        )
    # A meta graph says which of its ops are stateful, but does not look into the bodies of conditions and loops.
    inner_nodes = [node for body in graph_def.library.function for node in body.node_def]
    flat = tf.compat.v1.GraphDef(node=[*graph_def.node, *inner_nodes], library=graph_def.library)
    meta_graph = tf.compat.v1.train.export_meta_graph(graph_def=flat, graph=traced.graph, collection_list=[])
    for op in meta_graph.meta_info_def.stripped_op_list.op:
        if op.name in _IMPURE or (op.is_stateful and op.name not in _PURE):
            raise errors.UserError(
                f"it cannot be saved with the model, as it uses the op {op.name}. Its result must follow from "
                "its input alone, by TensorFlow ops: no py_function, files, printing or random numbers."
            )


def map_examples(
    function: Callable[[tf.Tensor], tf.Tensor], example: tf.TensorSpec, result: tf.TensorSpec
) -> Callable[[tf.Tensor], tuple[Batch, tf.Tensor]]:
    """Lifts `function` from one example to a batch of them.

    The lifted function gives the flattened results, [n, size] or ragged where sizes differ, and the position of
    the first example on which `function` fails, or n. After a failure the results have no rows.
    """
    size = result.shape.num_elements()
    row = (
        tf.RaggedTensorSpec([None], result.dtype, ragged_rank=0)
        if size is None
        else tf.TensorSpec([size], result.dtype)
    )

    def flat(tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(function(tensor), [-1 if size is None else size])

    @tf.autograph.experimental.do_not_convert
    def map_all(batch: tf.Tensor) -> tuple[Batch, bool]:
        return tf.map_fn(flat, batch, fn_output_signature=row), True

    batch_spec = tf.TensorSpec([None, *example.shape], example.dtype)

    @tf.function(input_signature=[batch_spec], autograph=False)
    def attempt(batch: tf.Tensor) -> tuple[Batch, tf.Tensor]:
        # TensorFlow's errors quote the values that caused them, and `ignore_errors` is a graph's only try/except.
        tried = tf.data.Dataset.from_tensors(batch).map(map_all).ignore_errors()
        nothing = tf.zeros([0, size or 0], result.dtype)
        nothing = tf.RaggedTensor.from_tensor(nothing) if size is None else nothing
        return tried.concatenate(tf.data.Dataset.from_tensors((nothing, False))).take(1).get_single_element()

    def halve(batch: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        middle = (low + high) // 2
        _, good = attempt(batch[low:middle])
        return batch, tf.where(good, middle, low), tf.where(good, high, middle)

    @tf.function(input_signature=[batch_spec], autograph=False)
    def mapped(batch: tf.Tensor) -> tuple[Batch, tf.Tensor]:
        results, good = attempt(batch)
        count = tf.shape(batch)[0]
        suspects = (batch, tf.where(good, count, 0), count)
        return results, tf.while_loop(lambda _, low, high: high - low > 1, halve, suspects)[1]

    return mapped
