"""Runs a TFF TensorFlow computation in this process."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.util import tf_stack
from tensorflow_federated.proto.v0 import computation_pb2

from program_logic import errors

_QUICK_SECONDS, _LONG_TEXT_BYTES = 0.005, 2**21
_QUICK_CALLS = 100  # After so many, it pays to prepare a graph once more, for the calling thread.
_LARGEST_SHARED_BYTES = 2**21
_INLINE = "_lower_using_switch_merge"  # Only a loop whose iterations may overlap gains by it.
_IN_THIS_THREAD = config_pb2.RunOptions(inter_op_thread_pool=-1)
# The optimiser would cost more at start-up than it ever saves.
_CONFIG = config_pb2.ConfigProto(device_count={"GPU": 0})
_CONFIG.graph_options.rewrite_options.disable_meta_optimizer = True
_CONFIG.graph_options.optimizer_options.opt_level = config_pb2.OptimizerOptions.L0


def serialise_dataset(dataset: tf.data.Dataset) -> bytes:
    """A sequence as a value: its graph, as on TFF's worker."""
    return tf.raw_ops.DatasetToGraphV2(input_dataset=tf.data.experimental.to_variant(dataset)).numpy()


def without_stack_traces() -> contextlib.AbstractContextManager:
    """Saves an eighth of tracing: TensorFlow notes the stack at which each op is made, and TFF then drops that."""
    return mock.patch.object(tf_stack, "extract_stack", functools.cache(tf_stack.extract_stack))


def flatten(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in flatten(part)] if isinstance(value, tuple) else [value]


def graph_of(computation: tff.framework.CompiledComputation) -> "Graph":
    """Runs in one process share their recent graphs, since making one ready can take a second."""
    serialised = computation.proto.tensorflow.SerializeToString(deterministic=True)
    return (_shared_graph if len(serialised) < _LARGEST_SHARED_BYTES else Graph)(serialised)


class Graph:
    """One computation, callable from any thread on nested tuples of NumPy values.

    A session's callable takes arrays without a copy and costs a twentieth of a call to a wrapped function.

    A computation spreads its ops over TensorFlow's threads, so that a site with one large client uses every core. One
    that has often been quick runs in the calling thread, unless it was slow last time or is given a long text. So
    does one whose work is a single compiled loop. The result is the same.
    """

    def __init__(self, serialised: bytes) -> None:
        self._proto = computation_pb2.TensorFlow.FromString(serialised)
        self._graph_def = tf.compat.v1.GraphDef()
        self._proto.graph_def.Unpack(self._graph_def)
        self.node_names = frozenset(node.name for node in self._graph_def.node)
        functions = self._graph_def.library.function
        self.needs_xla = any(node.op.startswith("Xla") for function in functions for node in function.node_def)
        for node in itertools.chain(self._graph_def.node, *(function.node_def for function in functions)):
            _lighten(node)
        self._lock, self._was_slow, self._quick_calls = threading.Lock(), True, 0

    def __call__(self, argument: Any) -> Any:
        feeds, start = [] if argument is None else flatten(argument), time.monotonic()
        try:
            with self._lock:
                initialise, prepare_run, pack = self._callables
                is_quick = self.needs_xla or (not self._was_slow and self._quick_calls >= _QUICK_CALLS)
                run = prepare_run(not is_quick or any(map(_is_long_text, feeds[:1])))
                if initialise:  # Variables live in the session, so such a computation runs one call at a time.
                    initialise(*feeds)
                    return pack(iter(run(*feeds)))
            return pack(iter(run(*feeds)))
        except tf.errors.OpError as error:
            raise errors.data_error_in(error.message) or error from None
        finally:
            self._was_slow = time.monotonic() - start > _QUICK_SECONDS
            self._quick_calls += not self._was_slow

    @functools.cached_property
    def _callables(self) -> tuple[Callable[..., Any] | None, Callable[..., Any], Callable[[Iterator[Any]], Any]]:
        proto, fetches, datasets = self._proto, [], {}
        feeds: list[str] = []
        with tf.Graph().as_default() as graph:
            for binding in _leaves(proto.parameter):
                if binding.HasField("sequence"):
                    text = tf.compat.v1.placeholder(tf.string, [], f"sequence_{len(feeds)}")
                    datasets[binding.sequence.variant_tensor_name] = tf.raw_ops.DatasetFromGraph(graph_def=text)
                feeds.append(text.name if binding.HasField("sequence") else binding.tensor.tensor_name)
            tf.import_graph_def(self._graph_def, datasets, name="tff")
            feeds = [name if name.startswith("sequence_") else f"tff/{name}" for name in feeds]
            for binding in _leaves(proto.result):
                if binding.HasField("sequence"):
                    dataset = graph.get_tensor_by_name(f"tff/{binding.sequence.variant_tensor_name}")
                    fetches.append(tf.raw_ops.DatasetToGraphV2(input_dataset=dataset).name)
                else:
                    fetches.append(f"tff/{binding.tensor.tensor_name}")
        session = tf.compat.v1.Session(graph=graph, config=_CONFIG)

        def prepare(**wanted: Any) -> Callable[..., Any]:
            return session._make_callable_from_options(config_pb2.CallableOptions(feed=feeds, **wanted))

        @functools.cache
        def prepare_run(spread: bool) -> Callable[..., Any]:
            return prepare(fetch=fetches, run_options=None if spread else _IN_THIS_THREAD) if fetches else lambda *_: ()

        initialise = prepare(target=[f"tff/{proto.initialize_op}"]) if proto.initialize_op else None
        return initialise, prepare_run, _packer(proto.result)


_shared_graph = functools.lru_cache(maxsize=64)(Graph)


def _lighten(node: tf.compat.v1.NodeDef) -> None:
    """Spares the node work that TensorFlow would do before its first run."""
    if "config_proto" in node.attr:  # A function's call takes its settings from here, not from the session.
        node.attr["config_proto"].s = _CONFIG.SerializeToString()
    if _INLINE in node.attr and not (node.op.endswith("While") and node.attr["parallel_iterations"].i > 1):
        del node.attr[_INLINE]


def _is_long_text(value: Any) -> bool:
    is_text = isinstance(value, np.ndarray) and value.dtype == object
    return is_text and any(len(text) > _LONG_TEXT_BYTES for text in value.flat)


def _leaves(binding: Any) -> list[Any]:
    if binding.HasField("struct"):
        return [leaf for element in binding.struct.element for leaf in _leaves(element)]
    return [binding] if binding.WhichOneof("binding") else []


def _packer(binding: Any) -> Callable[[Iterator[Any]], Any]:
    if not binding.HasField("struct"):
        return next
    parts = [_packer(element) for element in binding.struct.element]
    return lambda leaves: tuple([part(leaves) for part in parts])
