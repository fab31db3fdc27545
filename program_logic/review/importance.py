"""Feature importance: the loss that held-out rows gain when a feature is set to its centre in all of them.

It only calls the model's forward function, so it serves every model. A first pass finds the columns' means and how far
each moves the logits. A second scores the rows once for each of the features that move them most.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations import clients, evaluation, fed_avg, steps
from program_logic.data import segments, site_rows
from program_logic.data.source import SvmlightDataSource
from program_logic.models.metrics import scores
from program_logic.models.model import Model, Weights

MOST_FEATURES = 64
_MOST_MEANS = 32  # Of a feature's columns, those with the largest means are set to them, and the others to 0.
_MOST_ROWS, _MOST_LOGITS = 2**12, 2**19  # What a site scores for each feature.


class Importance(NamedTuple):
    feature: str
    loss_gain: float


async def measure_importance(
    model: Model,
    weights: Weights,
    source: SvmlightDataSource,
    *,
    loader: clients.ClientLoader | None = None,
    skip_bad_clients: bool = False,
    fraction: float = 1,
) -> list[Importance]:
    """Up to `MOST_FEATURES` features, the most important first. The arguments are `evaluation.Evaluator`'s."""
    built = (loader or clients.ClientLoader(model.features), model, skip_bad_clients, fraction)
    column_sums = build_column_sums(*built)
    sums = await evaluation.sum_over_clients(column_sums, source, (weights, np.zeros(model.spec.width, np.float32)))
    means = (sums["values"] / (sums["weight"] or 1)).astype(np.float32)
    if dense := list(model.spec.dense_columns):  # Robust scaling knows a centre that no outlier moves.
        centres, _, _, bounds = weights.non_trainable[1]
        means[dense] = np.where(bounds < 1e38, centres, means[dense])
    if np.count_nonzero(sums["effects"]) > MOST_FEATURES:  # To choose among them, measure from their means.
        sums = await evaluation.sum_over_clients(column_sums, source, (weights, means))
    features = _candidates(model, sums["effects"])

    spans = np.zeros((MOST_FEATURES, 2), np.int32)
    columns, values = np.zeros((MOST_FEATURES, _MOST_MEANS), np.int32), np.zeros((MOST_FEATURES, _MOST_MEANS), "f4")
    for at, (_, span) in enumerate(features):
        largest = span.start + np.argsort(-np.abs(means[span.start : span.stop]), kind="stable")[:_MOST_MEANS]
        spans[at], columns[at, : len(largest)], values[at, : len(largest)] = (
            (span.start, span.stop),
            largest,
            means[largest],
        )
    found = await evaluation.sum_over_clients(build_losses(*built), source, (weights, spans, columns, values))
    gains = (found["neutralised"] - found["loss"][0]) / (found["loss"][1] or 1)
    ranked = [Importance(name, float(gain)) for (name, _), gain in zip(features, gains, strict=False)]
    return sorted(ranked, key=lambda each: -each.loss_gain)


def _candidates(model: Model, effects: np.ndarray) -> list[tuple[str, range]]:
    """The name and the columns of the features that move the logits most."""
    found, alone = [], effects.copy()
    for name, span in model.features.groups():
        found.append((effects[span.start : span.stop].sum(), name, span))
        alone[span.start : span.stop] = 0
    used = np.flatnonzero(alone)
    for column in used[np.argsort(-alone[used], kind="stable")[:MOST_FEATURES]]:
        found.append((alone[column], model.features.column_name(column), range(column, column + 1)))
    return [(name, span) for effect, name, span in sorted(found, key=lambda each: -each[0])[:MOST_FEATURES] if effect]


@steps.builder("importance_columns", kind="evaluation")
def build_column_sums(
    loader: clients.ClientLoader, model: Model, skip_bad_clients: bool, fraction: float
) -> tff.Computation:
    """Given centres, sums each column's values, and the squared change in the logits that its distance explains."""
    width = model.spec.width

    def sums(rows: site_rows.SiteRows, weights: Weights, centres: tf.Tensor) -> dict[str, tf.Tensor]:
        def add_block(block: site_rows.Block, carry: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
            start, total = carry
            columns = tf.gather(rows.columns, block.positions)
            with tf.GradientTape() as tape:
                tape.watch(block.values)
                logits = model.logits(weights, block.row_count, block.rows, columns, block.values)
            # Random signs give all outputs' squared slopes, on average, in one backward pass.
            signs = tf.sign(tf.random.stateless_normal(tf.shape(logits), [0, 0]))
            slopes = tape.gradient(logits, block.values, signs)
            held = tf.not_equal(block.values, 0) & (columns < width)
            columns = tf.minimum(columns, width - 1)
            change = tf.cast(slopes * (block.values - tf.gather(centres, columns)), tf.float64)
            weight = tf.cast(tf.gather(rows.weight, start + block.rows) * tf.cast(held, tf.float32), tf.float64)
            terms = tf.stack([tf.cast(block.values, tf.float64) * weight, tf.square(change) * weight], axis=-1)
            return start + block.row_count, tf.tensor_scatter_nd_add(total, columns[..., None], terms)

        _, total = rows.fold_blocks(add_block, (0, tf.zeros([width, 2], tf.float64)))
        return {
            "values": total[:, 0],
            "effects": total[:, 1],
            "weight": tf.reduce_sum(tf.cast(rows.weight, tf.float64)),
        }

    return _over_a_sample(loader, model, skip_bad_clients, fraction, sums, tff.TensorType(np.float32, [width]))


@steps.builder("importance_losses", kind="evaluation")
def build_losses(
    loader: clients.ClientLoader, model: Model, skip_bad_clients: bool, fraction: float
) -> tff.Computation:
    """Sums the loss as it is, and with each span of columns emptied and some of them then set to given values."""

    def sums(rows: site_rows.SiteRows, weights: Weights, spans: Any, columns: Any, values: Any) -> dict[str, Any]:
        def loss(span: tf.Tensor, set_columns: tf.Tensor, set_values: tf.Tensor) -> tf.Tensor:
            used = segments.positions(tf.not_equal(set_values, 0))
            set_columns, set_values = tf.gather(set_columns, used), tf.gather(set_values, used)

            def logits(_: Weights, count: tf.Tensor, owners: tf.Tensor, at: tf.Tensor, given: tf.Tensor) -> tf.Tensor:
                first, stop = tf.unstack(span)
                kept = tf.where(tf.not_equal(given, 0) & ((at < first) | (at >= stop)))
                old = (tf.gather_nd(part, kept) for part in (tf.broadcast_to(owners, tf.shape(at)), at, given))
                new = (
                    segments.owners(tf.fill([count], tf.size(used))),
                    tf.tile(set_columns, [count]),
                    tf.tile(set_values, [count]),
                )
                entries = (tf.expand_dims(tf.concat(pair, 0), 1) for pair in zip(old, new, strict=True))
                return model.logits(weights, count, *entries)

            return scores.loss_sums(model.task, evaluation.scored(model, weights, rows, logits))

        # An empty span comes first, and gives the loss as it is.
        count = tf.reduce_sum(tf.cast(spans[:, 1] > 0, tf.int32))
        edits = tuple(tf.pad(part[:count], [[1, 0], [0, 0]]) for part in (spans, columns, values))
        each = tf.autograph.experimental.do_not_convert(lambda edit: loss(*edit))  # Converting takes a second.
        losses = tf.map_fn(each, edits, fn_output_signature=tf.float64, parallel_iterations=1)
        neutralised = tf.pad(losses[1:, 0], [[0, MOST_FEATURES - count]])
        return {"loss": tf.reshape(losses[0], [2]), "neutralised": tf.reshape(neutralised, [MOST_FEATURES])}

    shapes = (np.int32, 2), (np.int32, _MOST_MEANS), (np.float32, _MOST_MEANS)
    types = (tff.TensorType(dtype, [MOST_FEATURES, size]) for dtype, size in shapes)
    return _over_a_sample(loader, model, skip_bad_clients, fraction, sums, *types)


def _over_a_sample(
    loader: clients.ClientLoader,
    model: Model,
    skip_bad_clients: bool,
    fraction: float,
    sums: Callable[..., Any],
    *types: tff.Type,
) -> tff.Computation:
    """Adds up `sums(rows, weights, ...)` over sites. A large site's rows stand for it in an even sample."""
    given_type = tff.to_type((fed_avg.type_of(model.initial_weights(spread=0)), *types))

    def site_sums(given: Any, rows: site_rows.SiteRows, _: tf.Tensor) -> Any:
        most = min(_MOST_ROWS, _MOST_LOGITS // model.task.outputs)
        share = tf.minimum(most / tf.cast(tf.size(rows.client), tf.float64), 1)
        units = tf.unique(rows.query)[1] if model.task.grouped else tf.range(tf.size(rows.client))
        # Multiples of the golden ratio are spread evenly, and follow no pattern that a file has.
        places = tf.where(tf.cast(units, tf.float64) * 0.6180339887498949 % 1 < share)[:, 0]
        sample = rows.take(places)
        return sums(sample._replace(weight=sample.weight / tf.cast(share, tf.float32)), *given)

    return evaluation.sum_over_sites(loader, model, skip_bad_clients, fraction, given_type, site_sums)
