"""A site's part of a round: train each sampled client in turn, and sum their weighted updates."""

from typing import NamedTuple

import tensorflow as tf

from program_logic.computations.at_site import batch_gradient, row_sampling, traversal
from program_logic.computations.client_update import Client, ClientSettings, ClientUpdate, LocalTable, Progress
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


class _Share(NamedTuple):
    """How a client counts, in float64 scalars."""

    weight: tf.Tensor  # In the mean's denominator.
    factor: tf.Tensor  # What multiplies its update.
    vote: tf.Tensor


def train_site(
    model: model_lib.Model,
    settings: ClientSettings,
    loops: traversal.Traversal,
    weights: model_lib.Weights,
    clients: packing.Clients,
    usable: tf.Tensor,
    seed: tf.Tensor,
    clip: tf.Tensor | None = None,
) -> SiteSums:
    """Trains the `usable` clients, bool[n], from `weights`.

    Args:
        seed: an int32 vector. With a client's own data, it fixes that client's randomness at any site.
        clip: None weighs each update by its client's rows. A scalar gives each client the weight 1, and bounds
            the norm of its update; an update that is not finite is left out.
    """
    sizes = tf.unstack(clients.headers, axis=1)
    count, kept = tf.size(usable), tf.cast(usable, tf.int32)
    seeds = row_sampling.hashes(sizes[packing.DIGEST], *(tf.fill([count], part) for part in tf.unstack(seed)))
    head_counts = tf.cast(tf.stack([tf.reduce_sum(kept), tf.reduce_sum(1 - kept)]), tf.float64)
    if settings.sampling:
        if clip is not None:
            raise ValueError("Clipping needs each client's own update, which `sampling` does not make.")
        sample = row_sampling.training_rows(
            model.task, settings.sampling, settings.validation_fraction, clients, usable, seeds
        )
        step, loss, counted = batch_gradient.descent(model, weights, sample, seed, settings.sampling.total_weight)
        # The step is already the site's share of the mean, so it brings no weight to divide by.
        rows = tf.cast(tf.size(sample.keys), tf.float64)
        return SiteSums(step, tf.concat([tf.stack([0, loss, counted, 0, rows]), head_counts], axis=0))

    order, training_rows = _training_order(model, settings, loops, clients, seeds)
    order_starts = tf.cumsum(sizes[packing.ROWS], exclusive=True)
    plan = Client._make([training_rows * kept, sizes[packing.COLUMNS] * kept, *clients.starts(), order_starts, seeds])

    most_labels: tf.Tensor | int = 1
    if not model.task.single_label:
        label_counts = clients.without_gaps(clients.rows, packing.ROWS)[:, packing.LABEL_COUNT]
        most_labels = loops.padded_length(tf.maximum(tf.reduce_max(label_counts), 1), 16)
        labelled = tf.size(clients.labels) > 0
        clients = clients._replace(labels=tf.cond(labelled, lambda: clients.labels, lambda: tf.zeros([1], tf.float64)))
    usual_columns = min(model.spec.width, 2**15 // model.spec.units)
    capacity = loops.padded_length(
        tf.maximum(tf.reduce_max(plan.columns), 0), max(256, 1 << usual_columns.bit_length())
    )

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
        update = ClientUpdate(model, settings, loops, weights, data, order, most_labels)
        return _train_all(update, capacity, plan, count, clip)

    padded = tf.pad(tf.stack(plan, axis=1), [[0, loops.padded_length(count, 1024) - count], [0, 0]])
    arrays = tuple(clients[packing.FIRST_LONG_FIELD :])
    sums = loops.compile(train_all)(weights, arrays, order, most_labels, capacity, padded, count, clip)
    update = tuple(tf.ensure_shape(u, w.shape) for u, w in zip(sums.update, weights.trainable, strict=True))
    return SiteSums(
        update, tf.concat([sums.tallies, [tf.cast(tf.reduce_sum(plan.rows), tf.float64)], head_counts], axis=0)
    )


def _train_all(
    update: ClientUpdate, capacity: tf.Tensor, plan: tf.Tensor, count: tf.Tensor, clip: tf.Tensor | None
) -> SiteSums:
    spec, (table, *dense) = update.model.spec, update.weights.trainable
    penalised = update.settings.l2 > 0
    table_square = _square_sum(table) if penalised and clip is not None else 0

    def one_client(number: tf.Tensor, carry: tuple[_Sums, LocalTable]) -> tuple[_Sums, LocalTable]:
        client = Client(*tf.unstack(tf.gather(plan, number)))
        local = _copy_rows(update, client, carry[1])
        end = update.train(client, local)
        weight = end.weight / update.settings.epochs
        share = _Share(weight, weight, tf.zeros_like(weight))
        if clip is not None:
            share = _clipped_share(_update_norm(update, client, local, end, table_square), clip)
        return _add_update(update, client, local, end, share, carry[0]), local._replace(trained=end.trained)

    zeros = tf.zeros_like(table), tuple(map(tf.zeros_like, dense)), tf.zeros([], tf.float64), tf.zeros([4], tf.float64)
    shapes = [capacity, spec.units], [capacity, spec.units], [capacity if spec.scaled else 0, 1]
    places = tf.zeros([capacity if spec.dense_columns else 0, 1], tf.int32)
    sums, _ = traversal.loop(0, count, one_client, (_Sums(*zeros), LocalTable._make([*map(tf.zeros, shapes), places])))
    total = sums.table + tf.cast(sums.shrinkage, tf.float32) * table if penalised else sums.table
    return SiteSums((total, *sums.dense), sums.tallies)


def _table_rows(update: ClientUpdate, client: Client, positions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The table's rows for these positions in the client's columns, and bool[n, 1]: which of them exist."""
    width = update.model.spec.width
    columns = tf.gather(update.data.columns, client.first_column + tf.minimum(positions, client.columns - 1))
    return tf.minimum(columns, width - 1), tf.expand_dims((positions < client.columns) & (columns < width), 1)


def _copy_rows(update: ClientUpdate, client: Client, local: LocalTable) -> LocalTable:
    def copy(positions: tf.Tensor, local: LocalTable) -> LocalTable:
        spec, write, (columns, exists) = update.model.spec, update.loops.write, _table_rows(update, client, positions)
        rows = tf.zeros([tf.size(positions), spec.units])
        if spec.table_rows:
            rows = tf.where(exists, tf.gather(update.weights.trainable[0], columns), 0.0)
        local = local._replace(trained=write(local.trained, positions, rows), start=write(local.start, positions, rows))
        if spec.scaled:
            scale = tf.gather(update.weights.non_trainable[0], columns[:, None])
            local = local._replace(scale=write(local.scale, positions, tf.where(exists, scale, 0.0)))
        if spec.dense_columns:
            places = tf.where(exists, update.model.dense_places(columns[:, None]), len(spec.dense_columns))
            local = local._replace(dense_place=write(local.dense_place, positions, places))
        return local

    return update.loops.span(client.columns, copy, local)


def _table_move(local: LocalTable, end: Progress, positions: tf.Tensor, origin: tf.Tensor | float) -> tf.Tensor:
    """How far these rows of the client's table have ended from `origin * start`."""
    gain, drift = tf.cast(end.gain, tf.float32), tf.cast(end.drift, tf.float32)
    return gain * tf.gather(end.trained, positions) + (drift - origin) * tf.gather(local.start, positions)


def _dense_moves(update: ClientUpdate, end: Progress) -> list[tf.Tensor]:
    return [after - before for after, before in zip(end.dense, update.weights.trainable[1:], strict=True)]


def _update_norm(
    update: ClientUpdate, client: Client, local: LocalTable, end: Progress, table_square: tf.Tensor
) -> tf.Tensor:
    """The L2 norm of the client's whole update. The rows that it does not use have only shrunk."""

    def add_squares(positions: tf.Tensor, totals: tf.Tensor) -> tf.Tensor:
        move = tf.where(_table_rows(update, client, positions)[1], _table_move(local, end, positions, 1.0), 0.0)
        return totals + tf.stack([_square_sum(move), _square_sum(tf.gather(local.start, positions))])

    used, used_start = tf.unstack(update.loops.span(client.columns, add_squares, tf.zeros([2], tf.float64)))
    unused = tf.square(end.shrink - 1) * tf.maximum(table_square - used_start, 0)
    return tf.sqrt(used + unused + sum(map(_square_sum, _dense_moves(update, end))))


def _clipped_share(norm: tf.Tensor, clip: tf.Tensor) -> _Share:
    bound, sound = tf.cast(clip, tf.float64), tf.math.is_finite(norm) & (norm > 0)
    vote = tf.where(sound, 2 * tf.cast(norm <= bound, tf.float64) - 1, 0)
    return _Share(tf.ones_like(norm), tf.where(sound, tf.minimum(bound / norm, 1), 0), vote)


def _add_update(
    update: ClientUpdate, client: Client, local: LocalTable, end: Progress, share: _Share, sums: _Sums
) -> _Sums:
    factor, shrink = tf.cast(share.factor, tf.float32), tf.cast(end.shrink, tf.float32)

    def add_rows(positions: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        rows, exists = _table_rows(update, client, positions)
        move = tf.where(exists & (factor > 0), _table_move(local, end, positions, shrink), 0.0)
        return update.loops.add(table, rows, move * factor)

    moves = (tf.math.multiply_no_nan(move, factor) for move in _dense_moves(update, end))
    return _Sums(
        table=update.loops.span(client.columns, add_rows, sums.table) if update.model.spec.table_rows else sums.table,
        dense=tuple(total + move for total, move in zip(sums.dense, moves, strict=True)),
        shrinkage=sums.shrinkage + share.factor * (end.shrink - 1),
        tallies=sums.tallies + tf.stack([share.weight, end.loss, end.counted, share.vote]),
    )


def _square_sum(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(tf.cast(values, tf.float64)))


def _training_order(
    model: model_lib.Model,
    settings: ClientSettings,
    loops: traversal.Traversal,
    clients: packing.Clients,
    seeds: tf.Tensor,
) -> tuple[tf.Tensor | None, tf.Tensor]:
    """[epochs, rows or more]: each client's row numbers in turn; and int32[clients]: how many of them are trained on.

    For ranking a query's rows stand together. A client's validation rows come last.
    """
    sizes, fraction = clients.headers[:, packing.ROWS], settings.validation_fraction
    if not (settings.shuffle or model.task.grouped or fraction):
        return None, sizes
    owner, count = segments.owners(sizes), tf.reduce_sum(sizes)
    row, seed = segments.ranges(tf.zeros_like(sizes), sizes), tf.gather(seeds, owner)
    query = clients.without_gaps(clients.rows, packing.ROWS)[:, packing.QUERY] if model.task.grouped else None
    places = (tf.cast(owner, tf.int64) - 2**18 + 1) * 2**45
    if fraction:
        digests = tf.gather(clients.headers[:, packing.DIGEST], owner)
        held_out = tf.cast(row_sampling.is_held_out(digests, row if query is None else query, fraction), tf.int32)
        places += tf.cast(held_out, tf.int64) * 2**44
        sizes -= tf.math.unsorted_segment_sum(held_out, owner, tf.size(sizes))

    def key(part: tf.Tensor, epoch: tf.Tensor) -> tf.Tensor:
        """A number below 2**22 to sort by."""
        return (
            tf.cast(row_sampling.hashes(part, seed, tf.fill([count], epoch)) if settings.shuffle else part, tf.int64)
            % 2**22
        )

    def one_epoch(epoch: tf.Tensor) -> tf.Tensor:
        keys = places + (0 if query is None else key(-1 - query if settings.shuffle else query, epoch) * 2**22)
        return tf.gather(row, tf.math.top_k(-keys - (key(row, epoch) if settings.shuffle else 0), count).indices)

    epochs = tf.range(settings.epochs)
    order = tf.expand_dims(one_epoch(0), 0) if settings.epochs == 1 else tf.map_fn(one_epoch, epochs)
    return tf.pad(order, [[0, 0], [0, loops.padded_length(count, 2**16) - count]]), sizes
