"""Federated validation: the loss of each candidate, and of blends of them, on the rows that clients hold out."""

from typing import Any, NamedTuple

import attrs
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations import clients, fed_avg
from program_logic.computations.at_site import batch_gradient, row_sampling
from program_logic.data import packing, site_rows
from program_logic.models import model as model_lib


@attrs.frozen
class ValidationSettings:
    """Which rows are scored.

    Attributes:
      fraction: The share of each client's rows or queries, as in `row_sampling.is_held_out`.
      clients: How many clients take part. They are the same in every round.
      sampling: The chance of each to be among them.
    """

    fraction: float
    clients: int
    sampling: row_sampling.RowSampling


class ValidationSums(NamedTuple):
    """All float64."""

    losses: Any  # [BLENDS], weighted
    weight: Any  # Of the rows that have a loss.
    rows: Any


def blend_count(model: model_lib.Model) -> int:
    """How many blends one call scores."""
    return 1 if model.candidate_count == 1 else 5 * model.candidate_count + 2


def build_validation(
    model: model_lib.Model, settings: ValidationSettings, loader: clients.ClientLoader, skip_bad_clients: bool = False
) -> tff.Computation:
    """(<Weights@SERVER, blends=float32[`blend_count`, candidates]@SERVER, {string[?]}@CLIENTS> -> sums@SERVER)."""
    weights_type = fed_avg.type_of(model.initial_weights(spread=0))
    blends_type = tff.TensorType(np.float32, [blend_count(model), model.candidate_count])

    @tff.tensorflow.computation(weights_type, blends_type, clients.PATHS, loader.type)
    def score(weights: Any, blends: tf.Tensor, paths: tf.Tensor, data: packing.Clients) -> ValidationSums:
        rows = site_rows.site_rows(data, clients.usable_or_stop(paths, data, model.task, skip_bad_clients))
        rows = rows.take(
            tf.reshape(tf.where(row_sampling.held_out_rows(rows, settings.fraction, model.task.grouped)), [-1])
        )
        rows = row_sampling.weighted(rows, 1 / settings.sampling.chances(data.sizes()[packing.ROWS]))
        logits = tf.tensordot(blends, batch_gradient.candidate_logits(model, weights, rows), 1)
        losses, weight = batch_gradient.loss_function(model.task, rows)(logits)
        sums = tf.reshape(losses, [blend_count(model)]), weight, tf.size(rows.client)
        return ValidationSums(*(tf.cast(part, tf.float64) for part in sums))

    at_server = (tff.FederatedType(member, tff.SERVER) for member in (weights_type, blends_type))

    @tff.federated_computation(*at_server, clients.PATHS_AT_CLIENTS)
    def validate(weights: tff.Value, blends: tff.Value, paths: tff.Value) -> tff.Value:
        sent = tff.federated_broadcast(weights), tff.federated_broadcast(blends)
        return tff.federated_sum(tff.federated_map(score, (*sent, paths, loader.load(paths))))

    return validate
