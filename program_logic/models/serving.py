"""Writes a model as a SavedModel that scores raw input with TensorFlow alone."""

import os
import pathlib
import threading
import weakref
from typing import Any

import tensorflow as tf

from program_logic.data import decoding, derivation, fields, layout, preprocessing
from program_logic.data.entries import Entries
from program_logic.data.rows import Fault, describe_fault, first_fault
from program_logic.models import released, serving_inputs
from program_logic.models.model import Model, Weights
from program_logic.models.released import read_model, read_record

__all__ = ["export_model", "read_model", "read_record"]

# Past every table, with room to add an offset.
_UNSEEN_INDEX = 2**62

# Tracing is most of an export's time, so a run that releases often does it once.
_servables: weakref.WeakKeyDictionary[Model, tf.Module] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def export_model(directory: str | os.PathLike, model: Model, weights: Weights) -> None:
    """Writes the weights, the declared settings, and a graph with the decoder, preprocessing and scaling."""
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
    logged = {
        feature.node_name: [f"f_{index}" for index in feature.indices]
        if len(feature.indices) > 1
        else [feature.node_name]
        for feature in model.features.parsed
        if feature.log_at_inference
    }
    record = released.Record(model.spec, model.features.settings(), logged, *map(len, weights))
    released.write_record(pathlib.Path(directory), record)


def _build_servable(model: Model, weights: Weights) -> tf.Module:
    features = model.features
    held = Weights(*(tuple(tf.Variable(value, trainable=False, name="weight") for value in part) for part in weights))
    entries_spec = Entries(_vector(tf.int64), _vector(tf.float32), _vector(tf.int32))
    fields_spec = {f.node_name: _vector(preprocessing.DTYPES[f.dtype]) for f in features.parsed if not f.indices}

    def score(given: Entries, values: fields.Fields, lines: tf.Tensor) -> tuple[dict[str, tf.Tensor], Fault]:
        if not features.hash_buckets:
            given = given._replace(keys=tf.where(given.keys < 0, _UNSEEN_INDEX, tf.minimum(given.keys, _UNSEEN_INDEX)))
        columns, fault = features.columns(given, values, lines)
        cells = tf.stack([columns.owners(), columns.keys], axis=1)
        x = tf.SparseTensor(cells, columns.values, [tf.size(lines, tf.int64), model.spec.width])
        outputs = model.predict(held, x)
        overflows = ~tf.reduce_all(tf.math.is_finite(outputs["scores"]), axis=1)
        return outputs, first_fault(fault, fields.fault_where(overflows, lines, "the values are too large to score"))

    score = _trace(score, entries_spec, fields_spec, _vector(tf.int64))

    def score_rows(*parts: tf.Tensor) -> dict[str, Any]:
        given, (qids, comments, lines) = Entries(*parts[:3]), parts[3:]
        values, fault = features.read_fields(qids, comments, lines)
        outputs, later_fault = score(given, values, lines)
        logged = {}
        for feature in features.parsed:
            if feature.log_at_inference and feature.indices:
                logged[feature.node_name] = derivation.to_dense(given, layout.IndexSet([feature.indices]))
            elif feature.log_at_inference:
                logged[feature.node_name] = values[feature.node_name]
        return {"outputs": outputs, "logged": logged, "fault": tuple(first_fault(fault, later_fault))}

    score_rows = _trace(score_rows, *entries_spec, _vector(tf.string), _vector(tf.string), _vector(tf.int64))

    def serve_lines(lines: tf.Tensor) -> dict[str, tf.Tensor]:
        rows, fault = decoding.decode_lines(lines, decoding.DecodeOptions(None, features.repeated_indices))
        result = score_rows(*released.scored_parts(rows))
        return _unless(first_fault(fault, Fault(*result["fault"])), "lines", result["outputs"])

    def serve_protos(protos: tf.Tensor) -> dict[str, tf.Tensor]:
        examples = serving_inputs.from_protos(features, protos)
        outputs, fault = score(examples.given, examples.values, examples.lines)
        return _unless(first_fault(examples.fault, fault), "protos", outputs)

    servable = tf.Module()
    servable.weights = [*held.trainable, *held.non_trainable]
    servable.score_rows = score_rows
    vars(servable)["entry_points"] = {  # Through vars(), so that they are saved as signatures only.
        "serving_default": _trace(serve_lines, _vector(tf.string, "lines")),
        "serving_tfrecord": _trace(serve_protos, _vector(tf.string, "protos")),
    }
    return servable


def _unless(fault: Fault, name: str, outputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """`outputs`, or an InvalidArgumentError such as `lines:3: cause`."""
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=tf.equal(fault.cause, ""), data=[describe_fault(name, fault)])]
    ):
        return {key: tf.identity(value) for key, value in outputs.items()}


def _trace(function: Any, *signature: Any) -> Any:
    return tf.function(function, input_signature=signature, autograph=False)


def _vector(dtype: tf.DType, name: str | None = None) -> tf.TensorSpec:
    return tf.TensorSpec([None], dtype, name)
