"""A site's part of a step of DP-SGD (Abadi et al., 2016): sampled rows' gradients, clipped one by one and summed.

The unit is a row or, for ranking, a query. A layer's gradient is a sum of outer products of its inputs and its
outputs' gradients, so each unit's norm is known without a gradient of the model's full size (Goodfellow, 2015).
"""

import tensorflow as tf

from program_logic.computations.at_site import batch_gradient, row_sampling
from program_logic.data import packing, segments, site_rows
from program_logic.models import model as model_lib
from program_logic.models import scaling

ARCHITECTURES = ("linear", "mlp")
_MARGIN = 1 - 1e-5  # For float32's rounding of a norm.


def poisson_sample(
    paths: tf.Tensor, clients: packing.Clients, usable: tf.Tensor, rate: float, by_query: bool, key: tf.Tensor
) -> site_rows.SiteRows:
    """Each row, or query, of the `usable` clients with chance `rate`, by a hash of the secret `key`, int32[4].

    A file's path is hashed too, and its content is not, so that copies of a file are sampled independently.
    """
    sizes = clients.sizes()[packing.ROWS] * tf.cast(usable, tf.int32)
    client, row = segments.owners(sizes), segments.ranges(tf.zeros_like(sizes), sizes)
    number = row
    if by_query:
        number = tf.gather(clients.rows, tf.gather(clients.starts()[packing.ROWS], client) + row)[:, packing.QUERY]
    names = tf.gather(tf.bitcast(tf.reshape(tf.fingerprint(paths), [-1, 2, 4]), tf.int32), client)
    draws = row_sampling.hashes(
        number, *tf.unstack(names, axis=1), *(tf.fill(tf.shape(row), k) for k in tf.unstack(key))
    )
    kept = tf.cast(draws, tf.int64) + 2**31 < int(rate * 2**32)
    return site_rows.rows_at(clients, client[kept], row[kept])


def clipped_descent(
    model: model_lib.Model, weights: model_lib.Weights, rows: site_rows.SiteRows, clip: float
) -> tuple[tf.Tensor, ...]:
    """Minus the sum of the units' gradients, each scaled to an L2 norm of at most `clip`, or to 0 if it is absurd.

    The result is shaped like `weights.trainable`.
    """
    spec, count = model.spec, tf.size(rows.client)
    units = tf.unique(rows.query).idx if model.task.grouped else tf.range(count)
    block = rows.block(0, count)
    columns = tf.gather(rows.columns, block.positions)
    table, bias, *rest = weights.trainable

    inputs, hidden = [tf.ones([count, 1])], tf.zeros([count, spec.units]) + bias
    if size := len(spec.dense_columns):
        dense = scaling.dense_matrix(count, block.rows, model.dense_places(columns), block.values, size)
        inputs.append(scaling.scale_dense(dense, weights.non_trainable[1]))
        hidden += tf.matmul(inputs[1], rest.pop(0))
    if spec.table_rows:
        owners, columns, values = _sparse_entries(spec, weights, block, columns)
        hidden += tf.math.unsorted_segment_sum(tf.gather(table, columns) * values, owners, count)
    with tf.GradientTape() as tape:
        tape.watch(hidden)
        logits = model.head(hidden, None, rest, (), None)
        loss, _ = batch_gradient.loss_function(model.task, rows)(logits)
    slopes, last_slopes = map(tf.convert_to_tensor, tape.gradient(loss, [hidden, logits]))

    layers = [(each, slopes) for each in inputs]
    if spec.architecture == "mlp":
        layers += [(tf.nn.relu(hidden), last_slopes), (inputs[0], last_slopes)]
    squares = tf.add_n([_squared_norms(*layer, units if model.task.grouped else None) for layer in layers])
    if spec.table_rows:
        pairs, at = tf.unique(tf.cast(tf.gather(units, owners), tf.int64) * 2**32 + tf.cast(columns, tf.int64))
        by_pair = tf.math.unsorted_segment_sum(tf.gather(slopes, owners) * values, at, tf.size(pairs))
        squares += tf.math.unsorted_segment_sum(_squares(by_pair, 1), pairs // 2**32, count)
    # Past this norm the factor would lose digits in float32. NaN fails the test too.
    factors = tf.where(squares < (1e20 * clip) ** 2, -_MARGIN * clip / tf.maximum(tf.sqrt(squares), clip), 0)
    factors = tf.cast(factors, tf.float32)[:, None]

    by_row = tf.gather(factors, units)
    steps = [tf.matmul(tf.where(by_row < 0, a, 0), tf.math.multiply_no_nan(b, by_row), True) for a, b in layers]
    if spec.table_rows:
        by_pair = tf.math.multiply_no_nan(by_pair, tf.gather(factors, pairs // 2**32))
    sparse = (
        tf.math.unsorted_segment_sum(by_pair, pairs % 2**32, spec.width) if spec.table_rows else tf.zeros_like(table)
    )
    return tuple(tf.reshape(step, w.shape) for step, w in zip([sparse, *steps], weights.trainable, strict=True))


def _sparse_entries(
    spec: model_lib.ModelSpec, weights: model_lib.Weights, block: site_rows.Block, columns: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The rows [n], columns [n] and scaled values [n, 1] of the non-zeros that the table reads."""
    kept = tf.not_equal(block.values, 0) & (columns < spec.width)
    owners, columns, values = (
        part[kept] for part in (tf.broadcast_to(block.rows, tf.shape(kept)), columns, block.values)
    )
    if spec.scaled:
        factors = tf.gather(weights.non_trainable[0], columns)
        values = scaling.scale_sparse(spec.sparse_scaling, values, factors)
    if spec.sparse_scaling == "tf_idf":
        squares = tf.math.unsorted_segment_sum(scaling.length_terms(values, factors), owners, block.row_count)
        values /= tf.gather(scaling.row_length(squares), owners)
    return owners, columns, values[:, None]


def _squared_norms(inputs: tf.Tensor, slopes: tf.Tensor, queries: tf.Tensor | None) -> tf.Tensor:
    """[rows]: of each unit's gradient of one layer. Queries come first, and 0 follows them."""
    if queries is None:
        return _squares(inputs, 1) * _squares(slopes, 1)
    inputs, slopes = tf.cast(inputs, tf.float64), tf.cast(slopes, tf.float64)
    products = tf.math.unsorted_segment_sum(inputs[:, :, None] * slopes[:, None, :], queries, tf.size(queries))
    return _squares(products, [1, 2])


def _squares(values: tf.Tensor, axis: int | list[int]) -> tf.Tensor:
    """In float64, where the square of a tiny slope beside a huge input does not vanish."""
    return tf.reduce_sum(tf.square(tf.cast(values, tf.float64)), axis)
