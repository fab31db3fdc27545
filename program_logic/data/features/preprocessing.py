"""One feature's preprocessing: its steps checked, then run in order on a vector of values."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from program_logic import errors
from program_logic.data.features import builtin_functions, custom_functions, feature_config

DTYPES = {"float": tf.float32, "int64": tf.int64, "string": tf.string}
_BUILT_IN = builtin_functions.ON_TEXT | builtin_functions.ON_NUMBERS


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
            try:
                call = _bind(step, functions, spec.dtype)
                if single or step.fn in functions:
                    call, spec = custom_functions.trace(call, spec)
                    single.append(call)
                else:
                    spec = handed_over = tf.TensorSpec.from_tensor(call(tf.zeros(spec.shape, spec.dtype)))
                    self._batched.append(call)
            except (errors.UserError, ValueError, OverflowError) as error:
                raise errors.UserError(f"fn {step.fn}: {error}") from None
            if (spec.shape.num_elements() or 0) > feature_config.MAX_DENSE_VALUES:
                raise errors.UserError(f"fn {step.fn} gives more than {feature_config.MAX_DENSE_VALUES:,} values")
        self.gives_text = spec.dtype == tf.string
        self.size = spec.shape.num_elements()
        if not self.gives_text and not self.size:
            raise errors.UserError("its numbers need a fixed shape. State it with tf.reshape or tf.ensure_shape.")
        self._unsplit = self.size == 1 and spec.shape.rank <= 1
        self._mapped = None
        if single:
            self._mapped = custom_functions.map_examples(functools.partial(_chain, single), handed_over, spec)

    def __call__(self, values: tf.Tensor) -> tuple[custom_functions.Batch, tf.Tensor | None]:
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
    for call in calls:
        tensor = call(tensor)
    return tensor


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
