"""Writes a model as a SavedModel that scores raw input with TensorFlow alone."""

import os
import pathlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from program_logic.data.faults import Fault, describe_fault, fault_where, first_fault
from program_logic.data.features import fields, preprocessing
from program_logic.data.features.feature_config import Feature
from program_logic.data.rows import Entries
from program_logic.models.model import Model, Weights
from program_logic.models.released import canonical, model_files, serving_inputs
from program_logic.models.released.model_files import read_model, read_record

__all__ = ["export_model", "read_model", "read_record"]

_Outputs = dict[str, tf.Tensor]

# Past every table, with room to add an offset.
_UNSEEN_INDEX = 2**62

# Tracing is most of an export's time, so a run that releases often does it once.
_servables: weakref.WeakKeyDictionary[Model, tf.Module] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def export_model(directory: str | os.PathLike, model: Model, weights: Weights) -> None:
    """Writes the weights, the declared settings, and a graph with the decoder, preprocessing and scaling.

    Args:
      directory: Becomes a SavedModel, whose signatures docs/serving.md describes.
      model: What was trained.
      weights: Its weights, as in `TrainingResult.weights`.

    Raises:
      OSError: If it cannot be written.
    """
    with _lock:
        if model not in _servables:
            # A proxy, or the entry would keep its own key alive.
            _servables[model] = _build_servable(weakref.proxy(model), weights)
        servable = _servables[model]
        for variable, value in zip(servable.weights, [*weights.trainable, *weights.non_trainable], strict=True):
            variable.assign(value)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            tf.saved_model.save(servable, os.fspath(directory), servable.entry_points, options)
        except tf.errors.OpError as error:
            raise OSError(error.message.rpartition("; ")[2]) from error
    canonical.renumber_functions(pathlib.Path(directory))
    logged = {feature.node_name: _column_names(feature) for feature in _logged(model)}
    record = model_files.Record(model.spec, model.features.settings(), logged, *map(len, weights))
    model_files.write_record(pathlib.Path(directory), record)


def _build_servable(model: Model, weights: Weights) -> tf.Module:
    features = model.features
    held = Weights(*(tuple(tf.Variable(value, trainable=False, name="weight") for value in part) for part in weights))
    fields_spec = {f.node_name: _vector(preprocessing.DTYPES[f.dtype]) for f in features.parsed if not f.indices}

    @_traced(Entries(_vector(tf.int64), _vector(tf.float32), _vector(tf.int32)), fields_spec, _vector(tf.int64))
    def score(given: Entries, values: fields.Fields, lines: tf.Tensor) -> tuple[_Outputs, tf.Tensor, Fault]:
        return _score(model, held, given, values, lines)

    def results(examples: serving_inputs.Examples) -> dict[str, Any]:
        outputs, columns, fault = score(examples.given, examples.values, examples.lines)
        logged = {feature.node_name: examples.value_of(feature) for feature in _logged(model)}
        fault = first_fault(examples.fault, fault)
        return {"outputs": outputs, "logged": logged, "columns": columns, "fault": tuple(fault)}

    @_traced(_vector(tf.string))
    def score_lines(lines: tf.Tensor) -> dict[str, Any]:
        return results(serving_inputs.from_lines(features, lines))

    @_traced(_vector(tf.string, "lines"))
    def serve_lines(lines: tf.Tensor) -> _Outputs:
        result = score_lines(lines)
        return _unless(Fault(*result["fault"]), "lines", result["outputs"])

    @_traced(_vector(tf.string, "protos"))
    def serve_protos(protos: tf.Tensor) -> _Outputs:
        examples = serving_inputs.from_protos(features, protos)
        outputs, _, fault = score(examples.given, examples.values, examples.lines)
        return _unless(first_fault(examples.fault, fault), "protos", outputs)

    servable = tf.Module()
    servable.weights = [*held.trainable, *held.non_trainable]
    servable.score_lines = score_lines
    # Through vars(), so that they are saved as signatures only.
    vars(servable)["entry_points"] = {"serving_default": serve_lines, "serving_tfrecord": serve_protos}
    if features.table:
        _add_table_inputs(servable, model, results)
    return servable


def _add_table_inputs(servable: tf.Module, model: Model, results: Callable[[serving_inputs.Examples], Any]) -> None:
    """`score_table` takes what pandas has read, for `predict`, and `serving_columns` the cells themselves."""
    features = model.features
    assert features.table
    names, labels = serving_inputs.column_names(features), features.table.label_names
    inputs = serving_inputs.input_names(names)
    matrix = tf.TensorSpec([None, len(features.table.columns)])

    @_traced(matrix, tf.TensorSpec([None, len(features.table_fields)], tf.string))
    def score_table(matrix: tf.Tensor, texts: tf.Tensor) -> dict[str, Any]:
        return results(serving_inputs.from_table(features, matrix, texts))

    @tf.function(autograph=False)
    def serve_columns(**cells: tf.Tensor) -> _Outputs:
        result = results(
            serving_inputs.from_columns(features, {n: cells[i] for n, i in zip(names, inputs, strict=True)})
        )
        outputs = _unless(Fault(*result["fault"]), "columns", result["outputs"])
        if labels and model.spec.task in ("binary", "multiclass"):
            outputs["prediction"] = tf.gather(labels, tf.cast(outputs["prediction"], tf.int32))
        return outputs

    servable.score_table = score_table
    specs = {name: _vector(tf.string, name) for name in inputs}
    servable.entry_points["serving_columns"] = serve_columns.get_concrete_function(**specs)


def _score(
    model: Model, weights: Weights, given: Entries, values: fields.Fields, lines: tf.Tensor
) -> tuple[_Outputs, tf.Tensor, Fault]:
    if not model.features.hash_buckets:  # An index from 2**63 up is negative here.
        given = given._replace(keys=tf.where(given.keys < 0, _UNSEEN_INDEX, tf.minimum(given.keys, _UNSEEN_INDEX)))
    columns, fault = model.features.columns(given, values, lines)
    logits = model.logits(weights, tf.size(lines), columns.owners(), columns.keys, columns.values)
    outputs = model.task.predict(logits)
    overflows = ~tf.reduce_all(tf.math.is_finite(outputs["scores"]), axis=1)
    filled = columns.select(tf.not_equal(columns.values, 0)).keys
    return outputs, filled, first_fault(fault, fault_where(overflows, lines, "the values are too large to score"))


def _logged(model: Model) -> list[Feature]:
    return [feature for feature in model.features.parsed if feature.log_at_inference]


def _column_names(feature: Feature) -> list[str]:
    return [f"f_{index}" for index in feature.indices] if len(feature.indices) > 1 else [feature.node_name]


def _unless(fault: Fault, name: str, outputs: _Outputs) -> _Outputs:
    """`outputs`, or an InvalidArgumentError such as `lines:3: cause`."""
    check = tf.raw_ops.Assert(condition=tf.equal(fault.cause, ""), data=[describe_fault(name, fault)])
    with tf.control_dependencies([check]):
        return {key: tf.identity(value) for key, value in outputs.items()}


def _traced(*signature: Any) -> Callable:
    return tf.function(input_signature=signature, autograph=False)


def _vector(dtype: tf.DType, name: str | None = None) -> tf.TensorSpec:
    return tf.TensorSpec([None], dtype, name)
