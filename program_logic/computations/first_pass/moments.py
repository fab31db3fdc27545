"""The last step of the first pass: the rows' weight by label, and the second moments of the scaled dense columns."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from program_logic.computations import clients, steps
from program_logic.computations.at_site import row_sampling
from program_logic.computations.first_pass import counts, histograms
from program_logic.data import packing, segments, site_rows
from program_logic.data import source as source_lib
from program_logic.models import model as model_lib
from program_logic.models import scaling, tasks

_ENOUGH_ROWS = 100_000  # For second moments, which cost the square of the dense columns for each row.
_FEWEST_ROWS = 10  # The products of a smaller sample would give its rows away.


class Moments(NamedTuple):
    label_weights: np.ndarray  # [the model's labels]
    products: np.ndarray  # [dense, dense]: the mean of each product of two scaled columns.


async def collect_moments(
    source: source_lib.SvmlightDataSource,
    loader: clients.ClientLoader,
    model: model_lib.Model,
    weights: model_lib.Weights,
    rows: float,
) -> Moments:
    """Visits the clients, which hold so many `rows`, in the current context. The scaling is that in `weights`."""
    spec, size = model.spec, len(model.spec.dense_columns)
    dense = np.r_[spec.dense_columns, weights.non_trainable[1].ravel()] if size else ()
    argument = np.r_[clients.fault_kinds(model.task), bool(spec.labels), min(_ENOUGH_ROWS / rows, 1), dense]
    found = await histograms.sum_histograms(source, loader, count_moments, argument)
    (sampled,) = found["sampled"].sums
    by_label = dict(zip(found["labels"].keys.view(np.float64), found["labels"].sums, strict=True))
    products = found["products"].dense(size**2).reshape(size, size) / max(sampled, 1e-30)
    return Moments(np.array([by_label.get(label, 0) for label in spec.labels]), products)


@steps.named
def count_moments(_: tf.Tensor, data: packing.Clients, argument: tf.Tensor) -> histograms.Histograms:
    """A site's part of `collect_moments`.

    `argument` is the three kinds of fault, whether labels are classes, the share of the rows that give products, the
    dense columns, and their scaling.
    """
    rows, dense = counts.usable_rows(data, argument[:3] > 0), tf.reshape(argument[5:], [5, -1])
    labels = tf.bitcast(rows.flat_labels() + 0, tf.int64)
    classes = tf.size(labels) * tf.cast(argument[3] > 0, tf.int32)
    by_label = histograms.histogram(
        labels[:classes], tf.gather(rows.weight, segments.owners(rows.label_count))[:classes]
    )

    size, known = tf.shape(dense)[1], tf.concat([tf.cast(dense[0], tf.int32), [tf.int32.max]], 0)
    chosen = row_sampling.held_out_rows(rows, argument[4], by_query=False)
    too_few = tf.math.count_nonzero(chosen) < _FEWEST_ROWS  # Then all rows count, each for that share.
    sample = rows.take(tf.reshape(tf.where((chosen | too_few) & (size > 0)), [-1]))
    sample = sample._replace(weight=sample.weight * tf.where(too_few, tf.cast(argument[4], tf.float32), 1))
    place, is_dense = counts.find(known, rows.columns)
    places = tf.where(is_dense, tf.cast(place, tf.int32), size)

    def add_block(block: site_rows.Block, so_far: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        done, products = so_far
        matrix = scaling.dense_matrix(
            block.row_count, block.rows, tf.gather(places, block.positions), block.values, size
        )
        matrix = tf.cast(scaling.scale_dense(matrix, tf.cast(dense[1:], tf.float32)), tf.float64)
        weights = tf.cast(sample.weight[done : done + block.row_count, None], tf.float64)
        return done + block.row_count, products + tf.matmul(matrix * weights, matrix, transpose_a=True)

    products = sample.fold_blocks(add_block, (0, tf.zeros([size, size], tf.float64)))[1]
    return {
        "sampled": histograms.Histogram(
            tf.zeros([1], tf.int64), tf.reduce_sum(tf.cast(sample.weight, tf.float64))[None]
        ),
        "labels": by_label,
        "products": histograms.Histogram(tf.range(tf.size(products, tf.int64)), tf.reshape(products, [-1])),
    }


async def collect_queries(source: source_lib.SvmlightDataSource, loader: clients.ClientLoader) -> float:
    """How many queries the clients that are fit for ranking hold, in the current context."""
    return float((await histograms.sum_histograms(source, loader, count_queries))["queries"].sums.sum())


@steps.named
def count_queries(_: tf.Tensor, data: packing.Clients, __: tf.Tensor) -> histograms.Histograms:
    """A site's part of `collect_queries`."""
    queries = tf.size(tf.unique(counts.usable_rows(data, clients.fault_kinds(tasks.Ranking)).query)[0])
    return {"queries": histograms.Histogram(tf.zeros([1], tf.int64), tf.cast([queries], tf.float64))}
