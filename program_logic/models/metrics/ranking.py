"""NDCG and average precision for each query, with scikit-learn's treatment of tied scores."""

import numpy as np
import tensorflow as tf

from program_logic.data import segments

CUTOFF = 10
_LIST_SIZE = 16


def by_query(scores: tf.Tensor, labels: tf.Tensor, query: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """NDCG at each cutoff, float64[count, CUTOFF], and average precision, float64[count].

    The gain is 2^label - 1, and a row is relevant if its label is above 0. A query with nothing relevant scores 0.
    """
    # Dividing a query's gains by the largest leaves its NDCG as it is, and keeps a large label from overflowing.
    labels = tf.maximum(labels, 0)
    highest = tf.gather(tf.math.unsorted_segment_max(labels, query, count), query)
    gains = 2 ** (labels - highest) - 2**-highest

    order, ranked_query, rank = _ranked(scores, query, count)
    ranked_scores = tf.gather(scores, order)
    tie = tf.cumsum(tf.cast(tf.equal(rank, 0) | tf.not_equal(ranked_scores, tf.roll(ranked_scores, 1, 0)), tf.int32))

    def dcg(ranked_gains: tf.Tensor) -> tf.Tensor:
        cell = tf.where(rank < CUTOFF, ranked_query * CUTOFF + rank, -1)
        top = tf.reshape(tf.math.unsorted_segment_sum(ranked_gains, cell, count * CUTOFF), [-1, CUTOFF])
        return tf.cumsum(top / np.log2(np.arange(CUTOFF) + 2), axis=1)

    found = dcg(tf.gather(tf.math.segment_mean(tf.gather(gains, order), tie), tie))
    ndcg = tf.math.divide_no_nan(found, dcg(tf.gather(gains, _ranked(labels, query, count)[0])))

    relevant = tf.cast(tf.gather(labels, order) > 0, tf.float64)
    totals = tf.math.unsorted_segment_sum(relevant, ranked_query, count)
    so_far = tf.cumsum(relevant) - tf.gather(tf.cumsum(totals, exclusive=True), ranked_query)
    precision = so_far / tf.cast(rank + 1, tf.float64)
    end_of_tie = tf.gather(tf.math.segment_max(tf.range(tf.size(tie)), tie), tie)
    precisions = tf.math.unsorted_segment_sum(relevant * tf.gather(precision, end_of_tie), ranked_query, count)
    return ndcg, tf.math.divide_no_nan(precisions, totals)


def lists(logits: tf.Tensor, labels: tf.Tensor, query: tf.Tensor, weight: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """The rows as [lists, 16, ...], for a pairwise loss in linear time: a longer query is dealt into several."""
    count = tf.size(query)
    order, ranked_query, rank = _ranked(tf.zeros([count]), query, count)
    list_counts = (tf.math.unsorted_segment_sum(tf.ones_like(query), query, count) + (_LIST_SIZE - 1)) // _LIST_SIZE
    first, dealt = (tf.gather(part, ranked_query) for part in (tf.cumsum(list_counts, exclusive=True), list_counts))
    at = tf.stack([first + rank % dealt, rank // dealt], axis=1)
    shape = [tf.reduce_sum(list_counts), _LIST_SIZE]
    present = tf.scatter_nd(at, tf.ones_like(query), shape)
    logits, labels = (tf.scatter_nd(at, tf.gather(part, order), [*shape, 1]) for part in (logits, labels))
    labels = tf.where(present[..., None] > 0, labels, tf.constant(np.nan, tf.float64))
    return logits, labels, present - 1, tf.scatter_nd(at, tf.gather(weight, order), shape)


def _ranked(scores: tf.Tensor, query: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The rows by query and then by falling score: their positions, their queries, and their ranks from 0."""
    order = tf.math.top_k(scores, tf.size(scores)).indices
    order = tf.gather(order, tf.math.top_k(-tf.gather(query, order), tf.size(scores)).indices)
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(query), query, count)
    return order, tf.gather(query, order), segments.ranges(tf.zeros_like(sizes), sizes)
