"""Metrics as sums: each site sums over its rows, the sums add up, and the server finishes them.

Every task gives each client a numerator and a denominator of its main metric. From those come the overall value
and the spread across clients.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from program_logic.models import ranking_metrics, tasks

Sums = dict[str, tf.Tensor]

_SPREAD_STEPS = 1000  # A client's metric is rounded to this many steps of its range.
_SHOWN_BINS = 20
_RMSE_RANGE = 4  # In standard deviations of the target, for clients' RMSE and for residuals.
_MOST_CONFUSED_CLASSES = 1000


class Scored(NamedTuple):
    """A site's rows after the forward pass."""

    logits: tf.Tensor  # float32[rows, outputs]
    labels: tf.Tensor  # float64[rows, most labels in a row], padded with NaN
    query: tf.Tensor  # int32[rows], from 0 and below `rows`
    client: tf.Tensor  # int32[rows]


class _Parts(NamedTuple):
    """The main metric is sum(numerator) / sum(denominator), over items that each belong to a client."""

    numerator: tf.Tensor
    denominator: tf.Tensor
    client: tf.Tensor
    others: Sums


def sums(task: tasks.Task, scored: Scored) -> Sums:
    """float64 tensors of fixed shapes."""
    parts = _METRICS[type(task)].parts(task, scored)
    count = tf.reduce_max(tf.concat([[0], parts.client + 1], axis=0))
    top, bottom = (tf.math.unsorted_segment_sum(_f64(part), parts.client, count) for part in parts[:2])
    each = tf.boolean_mask(_main_metric(task, top, bottom), bottom > 0)
    steps = tf.cast(tf.round(tf.minimum(each / _metric_range(task), 1) * _SPREAD_STEPS), tf.int32)
    lists = ranking_metrics.lists(*scored[:3]) if task.grouped else scored[:3]
    losses, counts = task.losses(*lists)
    losses, counts = _f64(losses), _f64(counts)
    pairs = {
        "loss": (losses * counts, counts),
        "main": (top, bottom),
        "client_moments": (each, tf.square(each)),
    }
    return {
        **{name: tf.stack([tf.reduce_sum(part) for part in pair]) for name, pair in pairs.items()},
        "rows": _f64(tf.size(scored.client)),
        "client_steps": _count(steps, _SPREAD_STEPS + 1),
        **parts.others,
    }


def finish(task: tasks.Task, total: Sums) -> Sums:
    """The metrics: scalars, and arrays that only the report shows."""
    kind, reach = _METRICS[type(task)], _metric_range(task)
    steps = total["client_steps"]
    clients = tf.reduce_sum(steps)
    mean, mean_square = tf.unstack(tf.math.divide_no_nan(total["client_moments"], clients))

    def quantile(share: float) -> tf.Tensor:
        return tf.reduce_sum(_f64(tf.cumsum(steps) < share * clients - 1e-9)) * reach / _SPREAD_STEPS

    bins = tf.minimum(tf.range(_SPREAD_STEPS + 1) * _SHOWN_BINS // _SPREAD_STEPS, _SHOWN_BINS - 1)
    return {
        "loss": tf.math.divide_no_nan(*tf.unstack(total["loss"])),
        kind.name: _main_metric(task, *tf.unstack(total["main"])),
        **kind.finish(task, total),
        "client_p10": quantile(0.1),
        "client_median": quantile(0.5),
        "client_p90": quantile(0.9),
        "client_std": tf.sqrt(tf.maximum(mean_square - tf.square(mean), 0)),
        "rows": tf.cast(total["rows"], tf.int64),
        "client_histogram": tf.math.unsorted_segment_sum(steps, bins, _SHOWN_BINS),
        "client_bins": _f64(tf.range(_SHOWN_BINS + 1)) * reach / _SHOWN_BINS,
    }


def _main_metric(task: tasks.Task, top: tf.Tensor, bottom: tf.Tensor) -> tf.Tensor:
    ratio = tf.math.divide_no_nan(top, bottom)
    return tf.sqrt(ratio) if isinstance(task, tasks.Regression) else ratio


def _metric_range(task: tasks.Task) -> float:
    return _RMSE_RANGE * task.target_scale if isinstance(task, tasks.Regression) else 1.0


def _class_parts(task: tasks.Multiclass, scored: Scored) -> _Parts:
    logits, truth = task.class_logits(scored.logits), task.indicators(scored.labels)
    classes, known = len(task.labels), tf.reduce_sum(truth, axis=1)
    guess, true = (tf.argmax(part, axis=1, output_type=tf.int32) for part in (logits, truth))

    # AUC comes from histograms of each class's log-odds, in bins that are finest near 0.
    odds = scored.logits
    if task.outputs > 1:
        log_share = tf.nn.log_softmax(_f64(logits))
        odds = tf.cast(log_share - tf.math.log(-tf.math.expm1(log_share)), tf.float32)
    bins, outputs = max(256, 2**14 // max(1, task.outputs // 8)), task.outputs
    place = tf.clip_by_value(
        tf.cast((tf.asinh(tf.clip_by_value(odds, -400, 400) * 50) / 22 + 0.5) * bins, tf.int32), 0, bins - 1
    )
    cell = (tf.cast(truth[:, -outputs:], tf.int32) * outputs + tf.range(outputs)) * bins + place
    others = {"odds": tf.reshape(_count(tf.boolean_mask(cell, known > 0), 2 * outputs * bins), [2, outputs, bins])}
    if classes <= _MOST_CONFUSED_CLASSES:
        confused = _count(tf.boolean_mask(true * classes + guess, known > 0), classes**2)
        others["confusion"] = tf.reshape(confused, [classes, classes])
    return _Parts(tf.cast(tf.equal(guess, true), tf.float32) * known, tf.ones_like(known), scored.client, others)


def _class_finish(task: tasks.Task, total: Sums) -> Sums:
    """AUC is the mean over classes of one against the rest, leaving out classes for which it is undefined."""
    negatives, positives = tf.unstack(total["odds"])
    pairs = tf.reduce_sum(negatives, axis=1) * tf.reduce_sum(positives, axis=1)
    ordered = tf.reduce_sum(positives * (tf.cumsum(negatives, axis=1) - negatives / 2), axis=1)
    auc = tf.reduce_sum(tf.math.divide_no_nan(ordered, pairs)) / tf.reduce_sum(_f64(pairs > 0))
    return {"auc": auc, **{name: total[name] for name in total.keys() & {"confusion"}}}


def _multilabel_parts(task: tasks.Task, scored: Scored) -> _Parts:
    truth, guess = task.indicators(scored.labels), tf.cast(scored.logits > 0, tf.float32)
    right = truth * guess
    # Counting the row's own labels, not the known ones, makes a label unseen in training a miss.
    given = tf.reduce_sum(tf.cast(~tf.math.is_nan(scored.labels), tf.float32), axis=1)
    outcomes = tf.stack([tf.reduce_sum(_f64(part), axis=0) for part in (right, guess - right, truth - right)], axis=1)
    bottom = given + tf.reduce_sum(guess, axis=1)
    return _Parts(2 * tf.reduce_sum(right, axis=1), bottom, scored.client, {"label_outcomes": outcomes})


def _regression_parts(task: tasks.Task, scored: Scored) -> _Parts:
    residuals = task.predict(scored.logits)["prediction"] - scored.labels[:, 0]
    place = tf.clip_by_value((residuals / _metric_range(task) + 1) * 2 * _SHOWN_BINS, 0, 4 * _SHOWN_BINS - 1)
    others = {"residual_histogram": _count(tf.cast(place, tf.int32), 4 * _SHOWN_BINS)}
    return _Parts(tf.square(residuals), tf.ones_like(residuals), scored.client, others)


def _regression_finish(task: tasks.Task, total: Sums) -> Sums:
    edges = (_f64(tf.range(4 * _SHOWN_BINS + 1)) / (2 * _SHOWN_BINS) - 1) * _metric_range(task)
    return {"residual_histogram": total["residual_histogram"], "residual_bins": edges}


def _ranking_parts(task: tasks.Task, scored: Scored) -> _Parts:
    queries, query = tf.unique(scored.query)
    ndcg, precision = ranking_metrics.by_query(scored.logits[:, 0], scored.labels[:, 0], query, tf.size(queries))
    client = tf.math.unsorted_segment_max(scored.client, query, tf.size(queries))
    others = {"ndcg_by_cutoff": tf.reduce_sum(ndcg, axis=0), "map": tf.reduce_sum(precision)}
    return _Parts(ndcg[:, -1], tf.ones_like(precision), client, others)


def _ranking_finish(task: tasks.Task, total: Sums) -> Sums:
    return {name: tf.math.divide_no_nan(total[name], total["main"][1]) for name in ("map", "ndcg_by_cutoff")}


def _f64(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float64)


def _count(cells: tf.Tensor, size: int) -> tf.Tensor:
    """float64[size]: how often each number occurs. The cell of a NaN, which may be any number, is clipped."""
    cells = tf.clip_by_value(tf.reshape(cells, [-1]), 0, size - 1)
    return tf.reshape(tf.raw_ops.DenseBincount(input=cells, size=size, weights=tf.zeros([0], tf.float64)), [size])


class _Kind(NamedTuple):
    name: str
    parts: Callable[..., _Parts]
    finish: Callable[[tasks.Task, Sums], Sums]


_METRICS: dict[type[tasks.Task], _Kind] = {
    tasks.Binary: _Kind("accuracy", _class_parts, _class_finish),
    tasks.Multiclass: _Kind("accuracy", _class_parts, _class_finish),
    tasks.Multilabel: _Kind(
        "micro_f1", _multilabel_parts, lambda _, total: {"label_outcomes": total["label_outcomes"]}
    ),
    tasks.Regression: _Kind("rmse", _regression_parts, _regression_finish),
    tasks.Ranking: _Kind("ndcg_at_10", _ranking_parts, _ranking_finish),
}
