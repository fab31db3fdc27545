"""A site's part of a round: train each sampled client in turn, and sum their weighted updates."""

from typing import NamedTuple

import tensorflow as tf

from program_logic.computations import client_update, traversal
from program_logic.data import packing, segments
from program_logic.models import model as model_lib

# The elements of `SiteSums.tallies`. CLIP_VOTES is +1 for a client under the clip and -1 for one over it.
WEIGHT, LOSS, COUNTED, CLIP_VOTES, ROWS, CLIENTS, SKIPPED = range(7)


class SiteSums(NamedTuple):
    """All that leaves a site in a round. Sites' sums add up element by element."""

    update: tuple[tf.Tensor, ...]  # Shaped like the trainable weights: the sum of weight * (trained - start).
    tallies: tf.Tensor  # float64[7]


class _Sums(NamedTuple):
    table: tf.Tensor
    dense: tuple[tf.Tensor, ...]
    shrinkage: tf.Tensor  # The table's update also holds this multiple of the whole starting table.
    tallies: tf.Tensor


def train_site(
    model: model_lib.Model,
    settings: client_update.ClientSettings,
    walk: traversal.Traversal,
    weights: model_lib.Weights,
    clients: packing.Clients,
    usable: tf.Tensor,
    seed: tf.Tensor,
    clip: tf.Tensor | None,
) -> SiteSums:
    """Trains the `usable` clients, bool[n], from `weights`.

    Args:
        seed: an int32 vector. With a client's own data, it fixes that client's randomness at any site.
        clip: None weighs each update by the client's rows. A scalar gives each client the weight 1, and bounds
            the norm of its update; an update that is not finite is left out.
    """
    sizes = tf.unstack(clients.headers, axis=1)
    count, kept = tf.size(usable), tf.cast(usable, tf.int32)
    seeds = _hash(sizes[packing.DIGEST], *(tf.fill([count], part) for part in tf.unstack(seed)))
    order_starts = tf.cumsum(sizes[packing.ROWS], exclusive=True)
    plan = client_update.Client._make(
        [sizes[packing.ROWS] * kept, sizes[packing.COLUMNS] * kept, *clients.starts(), order_starts, seeds]
    )
    order = _training_order(model, settings, walk, clients, seeds)

    most_labels: tf.Tensor | int = 1
    if not model.task.single_label:
        label_counts = clients.without_gaps(clients.rows, packing.ROWS)[:, packing.LABEL_COUNT]
        most_labels = walk.room(tf.maximum(tf.reduce_max(label_counts), 1), 16)
        labelled = tf.size(clients.labels) > 0
        clients = clients._replace(labels=tf.cond(labelled, lambda: clients.labels, lambda: tf.zeros([1], tf.float64)))
    usual_columns = min(model.spec.width, 2**15 // model.spec.units)
    capacity = walk.room(tf.maximum(tf.reduce_max(plan.columns), 0), max(256, 1 << usual_columns.bit_length()))

    def train_all(
        weights: model_lib.Weights,
        arrays: tuple[tf.Tensor, ...],
        order: tf.Tensor | None,
        most_labels: tf.Tensor | int,
        capacity: tf.Tensor,
        plan: tf.Tensor,
        count: tf.Tensor,
        clip: tf.Tensor | None,
    ) -> SiteSums:
        data = packing.Clients(*[None] * packing.FIRST_LONG_FIELD, *arrays)
        update = client_update.ClientUpdate(model, settings, walk, weights, data, order, most_labels)
        return _train_all(update, capacity, plan, count, clip)

    padded = tf.pad(tf.stack(plan, axis=1), [[0, walk.room(count, 1024) - count], [0, 0]])
    arrays = tuple(clients[packing.FIRST_LONG_FIELD :])
    sums = walk.compile(train_all)(weights, arrays, order, most_labels, capacity, padded, count, clip)
    counts = tf.stack([tf.reduce_sum(plan.rows), tf.reduce_sum(kept), tf.reduce_sum(1 - kept)])
    update = tuple(tf.ensure_shape(u, w.shape) for u, w in zip(sums.update, weights.trainable, strict=True))
    return SiteSums(update, tf.concat([sums.tallies, tf.cast(counts, tf.float64)], axis=0))


def _train_all(
    update: client_update.ClientUpdate, capacity: tf.Tensor, plan: tf.Tensor, count: tf.Tensor, clip: tf.Tensor | None
) -> SiteSums:
    spec, walk, (table, *dense) = update.model.spec, update.walk, update.weights.trainable
    penalised = update.settings.l2 > 0
    table_square = tf.reduce_sum(tf.square(tf.cast(table, tf.float64))) if penalised and clip is not None else 0

    def one_client(number: tf.Tensor, carry: tuple[_Sums, tuple[tf.Tensor, ...]]) -> tuple[_Sums, tuple]:
        sums, scratch = carry
        client = client_update.Client(*tf.unstack(tf.gather(plan, number)))

        def locate(positions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            """The table's rows for these positions, and which of them exist."""
            columns = tf.gather(update.data.columns, client.first_column + tf.minimum(positions, client.columns - 1))
            exists = (positions < client.columns) & (columns < spec.width)
            return tf.minimum(columns, spec.width - 1), tf.expand_dims(exists, 1)

        def copy(positions: tf.Tensor, scratch: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
            columns, exists = locate(positions)
            rows = tf.where(exists, tf.gather(table, columns), 0.0)
            trained, start = (walk.write(array, positions, rows) for array in scratch[:2])
            if not spec.scaled:
                return trained, start, scratch[2]
            scale = tf.gather(update.weights.non_trainable[0], tf.expand_dims(columns, 1))
            return trained, start, walk.write(scratch[2], positions, scale)

        _, start, scale = scratch = walk.span(client.columns, copy, scratch)
        end = update.train(client, *scratch)
        gain, drift, shrink = (tf.cast(part, tf.float32) for part in (end.gain, end.drift, end.shrink))
        moves = [after - before for after, before in zip(end.dense, dense, strict=True)]

        def moved(positions: tf.Tensor, origin: tf.Tensor | float) -> tf.Tensor:
            """How far these rows are from `origin * start`."""
            move = gain * tf.gather(end.trained, positions) + (drift - origin) * tf.gather(start, positions)
            return tf.where(locate(positions)[1], move, 0.0)

        def add_squares(positions: tf.Tensor, totals: tf.Tensor) -> tf.Tensor:
            parts = moved(positions, 1.0), tf.gather(start, positions)
            return totals + tf.stack([tf.reduce_sum(tf.square(tf.cast(part, tf.float64))) for part in parts])

        weight = share = tf.cast(client.rows, tf.float64)
        vote = tf.zeros_like(weight)
        if clip is not None:
            used, used_start = tf.unstack(walk.span(client.columns, add_squares, tf.zeros([2], tf.float64)))
            unused = tf.square(end.shrink - 1) * tf.maximum(table_square - used_start, 0)
            norm = tf.sqrt(used + unused + sum(tf.reduce_sum(tf.square(tf.cast(m, tf.float64))) for m in moves))
            bound, sound = tf.cast(clip, tf.float64), tf.math.is_finite(norm) & (norm > 0)
            weight, share = tf.ones_like(weight), tf.where(sound, tf.minimum(bound / norm, 1), 0)
            vote = tf.where(sound, 2 * tf.cast(norm <= bound, tf.float64) - 1, 0)
        factor = tf.cast(share, tf.float32)

        def weighted(move: tf.Tensor) -> tf.Tensor:
            return move * factor if clip is None else tf.math.multiply_no_nan(move, factor)

        def add(positions: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
            return walk.add(total, locate(positions)[0], weighted(moved(positions, shrink)))

        sums = _Sums(
            table=walk.span(client.columns, add, sums.table),
            dense=tuple(total + weighted(move) for total, move in zip(sums.dense, moves, strict=True)),
            shrinkage=sums.shrinkage + share * (end.shrink - 1),
            tallies=sums.tallies + tf.stack([weight, end.loss, end.counted, vote]),
        )
        return sums, (end.trained, start, scale)

    zeros = tf.zeros_like(table), tuple(map(tf.zeros_like, dense)), tf.zeros([], tf.float64), tf.zeros([4], tf.float64)
    shapes = [capacity, spec.units], [capacity, spec.units], [capacity if spec.scaled else 0, 1]
    sums, _ = traversal.loop(0, count, one_client, (_Sums(*zeros), tuple(map(tf.zeros, shapes))))
    total = sums.table + tf.cast(sums.shrinkage, tf.float32) * table if penalised else sums.table
    return SiteSums((total, *sums.dense), sums.tallies)


def _training_order(
    model: model_lib.Model,
    settings: client_update.ClientSettings,
    walk: traversal.Traversal,
    clients: packing.Clients,
    seeds: tf.Tensor,
) -> tf.Tensor | None:
    """[epochs, rows or more]: each client's row numbers in turn, with a query's rows together for ranking."""
    if not settings.shuffle and not model.task.grouped:
        return None
    sizes = clients.headers[:, packing.ROWS]
    owner, count = segments.owners(sizes), tf.reduce_sum(sizes)
    row, seed = segments.ranges(tf.zeros_like(sizes), sizes), tf.gather(seeds, owner)
    query = clients.without_gaps(clients.rows, packing.ROWS)[:, packing.QUERY] if model.task.grouped else None

    def key(part: tf.Tensor, epoch: tf.Tensor) -> tf.Tensor:
        """A number below 2**22 to sort by."""
        return tf.cast(_hash(part, seed, tf.fill([count], epoch)) if settings.shuffle else part, tf.int64) % 2**22

    def one_epoch(epoch: tf.Tensor) -> tf.Tensor:
        keys = tf.cast(owner, tf.int64) * 2**44 + (0 if query is None else key(-1 - query, epoch) * 2**22)
        return tf.gather(row, tf.math.top_k(-keys - (key(row, epoch) if settings.shuffle else 0), count).indices)

    epochs = tf.range(settings.epochs)
    order = tf.expand_dims(one_epoch(0), 0) if settings.epochs == 1 else tf.map_fn(one_epoch, epochs)
    return tf.pad(order, [[0, 0], [0, walk.room(count, 2**16) - count]])


def _hash(*parts: tf.Tensor) -> tf.Tensor:
    """int32[n]: a fingerprint of the n tuples that the int32[n] `parts` make."""
    return tf.gather(tf.bitcast(tf.reshape(tf.fingerprint(tf.stack(parts, axis=1)), [-1, 2, 4]), tf.int32), 0, axis=1)
