"""One feature's preprocessing: its steps checked, then run in order on a vector of values."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from program_logic import errors
from program_logic.data.features import builtin_functions, feature_config

DTYPES = {"float": tf.float32, "int64": tf.int64, "string": tf.string}
_BUILT_IN = builtin_functions.ON_TEXT | builtin_functions.ON_NUMBERS
# Stateful ops that leave a function pure, and the other way round.
_PURE = {"Assert", "CheckNumerics", "CheckNumericsV2", "If", "Case", "While", "StatefulPartitionedCall"}
_IMPURE = {"PyFuncStateless", "ReadFile", "MatchingFiles"}

Batch: TypeAlias = tf.Tensor | tf.RaggedTensor


class Pipeline:
    """Built-ins run on the whole batch. From the first custom function on, each distinct value runs by itself.

    Attributes:
        gives_text: whether the results are tokens, and not numbers.
        size: how many results a value has, or None if that varies.
    """

    def __init__(self, feature: feature_config.Feature, functions: Mapping[str, Callable]) -> None:
        self._dtype = DTYPES[feature.dtype]
        self._batched: list[Callable] = []
        single: list[Callable] = []
        spec = handed_over = tf.TensorSpec([1], self._dtype)
        for step in feature.steps:
            with errors.prefixed(f"fn {step.fn}", ValueError, OverflowError):
                call = _bind(step, functions, spec.dtype)
                if single or step.fn in functions:
                    call, spec = _trace(call, spec)
                    single.append(call)
                else:
                    spec = handed_over = tf.TensorSpec.from_tensor(call(tf.zeros(spec.shape, spec.dtype)))
                    self._batched.append(call)
            if (spec.shape.num_elements() or 0) > feature_config.MAX_DENSE_VALUES:
                raise errors.UserError(f"fn {step.fn} gives more than {feature_config.MAX_DENSE_VALUES:,} values")
        self.gives_text = spec.dtype == tf.string
        self.size = spec.shape.num_elements()
        if not self.gives_text and not self.size:
            raise errors.UserError("its numbers need a fixed shape. State it with tf.reshape or tf.ensure_shape.")
        self._unsplit = self.size == 1 and spec.shape.rank <= 1
        self._mapped = None
        if single:
            self._mapped = _map_examples(functools.partial(_chain, single), handed_over, spec)

    def __call__(self, values: tf.Tensor) -> tuple[Batch, tf.Tensor | None]:
        """[n] -> float32[n, size] or ragged tokens, and bool[n] that marks a custom function's first failure."""
        failed = None
        if self._mapped is None:
            results = tf.reshape(_chain(self._batched, tf.expand_dims(values, 1)), [-1, self.size])
        else:
            # The functions are pure, and a query's text or a count comes back in many rows.
            distinct, positions = tf.unique(values)
            results, first_failure = self._mapped(_chain(self._batched, tf.expand_dims(distinct, 1)))
            failed = tf.equal(positions, first_failure)
            filler = tf.zeros([1, self.size or 0], results.dtype)
            good = tf.cast(tf.equal(first_failure, tf.size(distinct)), tf.int32)
            results = tf.gather(tf.concat([results, filler], 0), positions * good)
        if not self.gives_text:
            return tf.cast(results, tf.float32), failed
        if self._unsplit:
            return tf.strings.split(results[:, 0]), failed
        return results if isinstance(results, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(results), failed

    def keeps_zero(self) -> bool:
        """Whether f(0) is the one number 0, so that sparse values stay sparse."""
        if self.gives_text or self.size != 1:
            return False
        results, failed = self(tf.zeros([1], self._dtype))
        return not results.numpy().any() and (failed is None or not failed.numpy().any())


def _chain(calls: Sequence[Callable], tensor: tf.Tensor) -> tf.Tensor:
    return functools.reduce(lambda value, call: call(value), calls, tensor)


def _bind(step: feature_config.Step, functions: Mapping[str, Callable], dtype: tf.DType) -> Callable:
    known = {**_BUILT_IN, **functions}
    if step.fn not in known:
        raise errors.UserError(
            f"unknown function. {errors.nearest(step.fn, known)} Your own come from `preprocessing_fns=FILE.py`."
        )
    signature = inspect.signature(known[step.fn])
    parameters = dict(list(signature.parameters.items())[1:])
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name in step.args:
        if name not in parameters and not takes_any:
            raise errors.UserError(f"unknown argument {name!r}. {errors.nearest(str(name), parameters)}")
    try:
        signature.bind(None, **step.args)
    except TypeError as error:
        raise errors.UserError(str(error)) from None
    if step.fn not in functions:
        if (step.fn in builtin_functions.ON_TEXT) != (dtype == tf.string):
            wanted = "numbers" if dtype == tf.string else "text"
            raise errors.UserError(
                f"it takes {wanted}, but is given {dtype.name}. Check the dtype and the steps before."
            )
        for name, value in step.args.items():
            if not isinstance(value, kind := parameters[name].annotation):
                raise errors.UserError(f"{name} must be {getattr(kind, '__name__', 'a number')}, not {value!r}")
    return functools.partial(known[step.fn], **step.args)


def _trace(function: Callable, example: tf.TensorSpec) -> tuple[Callable[[tf.Tensor], tf.Tensor], tf.TensorSpec]:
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


def _map_examples(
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
