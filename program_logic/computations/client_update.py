"""Minibatch SGD on one client, for every model and task, at a cost that follows the client's non-zeros.

The client copies the table's rows that it uses, `start`, and trains those. L2 and FedProx move every weight at
every step, by `w = decay * w + pull * start`, so the table is kept as `gain * trained + drift * start` and only
those scalars move. The rows that the client does not use end as `shrink * start`.
"""

from typing import NamedTuple

import attrs
import tensorflow as tf

from program_logic import errors
from program_logic.computations.at_site import traversal
from program_logic.computations.at_site.row_sampling import RowSampling
from program_logic.data import packing, site_rows
from program_logic.models import heads, scaling
from program_logic.models import model as model_lib

_SMALLEST_GAIN = 1e-12  # Below this the gain is folded into the table, before dividing by it could overflow.


@attrs.frozen
class ClientSettings:
    """How a client trains: on its mean loss + l2 / 2 * |w|^2 + proximal_strength / 2 * |w - start|^2.

    Attributes:
      learning_rate, epochs, batch_size: Of the client's SGD in one round.
      shuffle: Whether each epoch takes the rows in a new order.
      full_rate_batches: A client of more batches than this slows down in proportion, so that an epoch takes every
        client equally far. Otherwise a large client counts twice, by its weight and by its steps.
      sampling: If set, a client takes a single step, on a sample of its rows, in place of epochs.
      validation_fraction: The share of each client's rows, or of its queries, that is never trained on.

    Raises:
      UserError: If the rate times the two penalties is 1 or more.
    """

    learning_rate: float = attrs.field(validator=attrs.validators.gt(0))
    epochs: int = attrs.field(default=1, validator=attrs.validators.in_(range(1, 10_001)))
    batch_size: int = attrs.field(default=32, validator=attrs.validators.in_(range(1, 2**20 + 1)))
    l2: float = attrs.field(default=0.0, validator=attrs.validators.ge(0))
    proximal_strength: float = attrs.field(default=0.0, validator=attrs.validators.ge(0))
    shuffle: bool = True
    full_rate_batches: float | None = None
    sampling: RowSampling | None = None
    validation_fraction: float = 0.0

    def __attrs_post_init__(self) -> None:
        if self.learning_rate * self.penalty > 1 - 1e-6:
            raise errors.UserError(
                "`client_learning_rate` times (`l2` + `proximal_strength`) must be below 1, or each step overshoots."
            )

    @property
    def penalty(self) -> float:
        return self.l2 + self.proximal_strength


class Client(NamedTuple):
    """Where one client lies in its site's arrays. All are int32 scalars."""

    rows: tf.Tensor
    columns: tf.Tensor
    first_row: tf.Tensor
    first_chunk: tf.Tensor
    first_column: tf.Tensor
    first_label: tf.Tensor
    first_in_order: tf.Tensor
    seed: tf.Tensor


class Progress(NamedTuple):
    """A client part of the way through. The scalars are float64."""

    trained: tf.Tensor
    dense: tuple[tf.Tensor, ...]  # The bias and the head.
    gain: tf.Tensor
    drift: tf.Tensor
    shrink: tf.Tensor
    loss: tf.Tensor
    counted: tf.Tensor  # The weight of the rows that had a loss.
    weight: tf.Tensor  # Of all rows so far.


class LocalTable(NamedTuple):
    """A client's copy of what the model holds for the columns that it uses. The next client uses the arrays again."""

    trained: tf.Tensor  # [columns, units]
    start: tf.Tensor  # The same, as they were sent.
    scale: tf.Tensor  # [columns, 1]
    dense_place: tf.Tensor  # int32[columns, 1], from `Model.dense_places`


class _Batch(NamedTuple):
    fold: traversal.Fold  # Over its chunks.
    labels: tf.Tensor
    groups: tf.Tensor
    weights: tf.Tensor  # 0 for padding.


@attrs.frozen
class ClientUpdate:
    """Trains any client of one site."""

    model: model_lib.Model
    settings: ClientSettings
    loops: traversal.Traversal
    weights: model_lib.Weights
    data: packing.Clients
    order: tf.Tensor | None  # [epochs, rows]: the clients' row numbers in training order, or None for file order.
    most_labels: tf.Tensor | int

    def train(self, client: Client, local: LocalTable) -> Progress:
        """Runs all epochs, from `local.trained`, which equals `local.start`."""
        size = self.settings.batch_size
        batches = (client.rows + (size - 1)) // size
        zero, one = tf.constant(0, tf.float64), tf.constant(1, tf.float64)
        return traversal.loop(
            0,
            batches * self.settings.epochs,
            lambda step, progress: self._step(client, step, batches, local, progress),
            Progress(local.trained, tuple(self.weights.trainable[1:]), one, zero, one, zero, zero, zero),
        )

    def _batch(self, client: Client, step: tf.Tensor, batches: tf.Tensor) -> _Batch:
        size, epoch = self.settings.batch_size, step // batches
        done = (step - epoch * batches) * size
        places = done + tf.range(size)
        live, at = places < client.rows, tf.minimum(places, client.rows - 1)
        if self.order is not None:
            at = tf.gather(tf.reshape(self.order, [-1]), epoch * tf.shape(self.order)[1] + client.first_in_order + at)
        row = tf.unstack(tf.gather(self.data.rows, client.first_row + at), axis=1)
        chunks, label_count = (tf.where(live, row[part], 0) for part in (packing.CHUNK_COUNT, packing.LABEL_COUNT))
        fold = self.loops.chunks(
            row[packing.FIRST_CHUNK] + client.first_chunk, chunks, tf.minimum(client.rows - done, size)
        )
        first_label = row[packing.FIRST_LABEL] + client.first_label
        labels = site_rows.padded_labels(self.data.labels, first_label, label_count, self.most_labels)
        weights = tf.where(live, tf.gather(self.data.weights, client.first_row + at), 0.0)
        return _Batch(fold, labels, tf.where(live, row[packing.QUERY], -1), weights)

    def _entries(self, local: LocalTable, chunks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The chunks' places in `local`, [n, CHUNK], and their scaled values, [n, CHUNK, 1]."""
        slots, values = tf.gather(self.data.slots, chunks), tf.expand_dims(tf.gather(self.data.values, chunks), 2)
        if self.model.spec.scaled:
            values = scaling.scale_sparse(self.model.spec.sparse_scaling, values, tf.gather(local.scale, slots))
        return slots, values

    def _row_factors(self, batch: _Batch, local: LocalTable) -> tf.Tensor | float:
        """[batch, 1]: what gives each row unit length, under tf-idf."""

        def add_squares(rows: tf.Tensor, chunks: tf.Tensor, squares: tf.Tensor) -> tf.Tensor:
            slots, values = self._entries(local, chunks)
            terms = scaling.length_terms(values, tf.gather(local.scale, slots))
            return self.loops.add(squares, rows, tf.reduce_sum(terms, axis=1))

        if self.model.spec.sparse_scaling != "tf_idf":
            return 1.0
        return 1 / scaling.row_length(batch.fold(add_squares, tf.zeros([self.settings.batch_size, 1])))

    def _dense_columns(self, batch: _Batch, local: LocalTable) -> tf.Tensor | None:
        """[batch, dense columns], unscaled."""
        size, count = len(self.model.spec.dense_columns), self.settings.batch_size

        def fill(rows: tf.Tensor, chunks: tf.Tensor, cells: tf.Tensor) -> tf.Tensor:
            places = tf.gather(local.dense_place, tf.gather(self.data.slots, chunks))
            at = tf.reshape(tf.reshape(rows, [-1, 1, 1]) * (size + 1) + places, [-1])
            return self.loops.add(cells, at, tf.reshape(tf.gather(self.data.values, chunks), [-1, 1]))

        return tf.reshape(batch.fold(fill, tf.zeros([count * (size + 1), 1])), [count, -1])[:, :size] if size else None

    def _step(self, client: Client, step: tf.Tensor, batches: tf.Tensor, local: LocalTable, now: Progress) -> Progress:
        model, settings, units = self.model, self.settings, self.model.spec.units
        batch = self._batch(client, step, batches)

        def multiply(rows: tf.Tensor, chunks: tf.Tensor, hidden: tf.Tensor) -> tf.Tensor:
            slots, values = self._entries(local, chunks)
            table = tf.gather(now.trained, slots)
            if settings.proximal_strength:
                table += tf.gather(local.start, slots) * tf.cast(now.drift / now.gain, tf.float32)
            return self.loops.add(hidden, rows, tf.reduce_sum(table * values, axis=1))

        hidden, row_factors = tf.zeros([settings.batch_size, units]), self._row_factors(batch, local)
        if model.spec.table_rows:
            hidden = batch.fold(multiply, hidden) * (tf.cast(now.gain, tf.float32) * row_factors)
        dense = self._dense_columns(batch, local)
        with tf.GradientTape() as tape:
            tape.watch((hidden, now.dense))
            dropout = heads.Dropout(tf.cast(tf.stack([client.seed, step * 1024]), tf.int64))
            logits = model.from_sparse_layer(hidden, dense, now.dense, self.weights.non_trainable[1:], dropout)
            losses, counts = model.task.losses(logits, batch.labels, batch.groups)
            loss, counted = tf.reduce_sum(losses * (counts * batch.weights)), tf.reduce_sum(counts * batch.weights)
        slope, slopes = tape.gradient(loss, (hidden, now.dense), 1 / tf.where(counted > 0, counted, 1))

        rate = tf.constant(settings.learning_rate, tf.float64)
        if settings.full_rate_batches:
            rate *= tf.minimum(settings.full_rate_batches / tf.cast(batches, tf.float64), 1)
        decay, pull = 1 - rate * settings.penalty, rate * settings.proximal_strength
        gain = now.gain * decay
        slope *= tf.cast(-rate / gain, tf.float32) * row_factors

        def descend(rows: tf.Tensor, chunks: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
            slots, values = self._entries(local, chunks)
            moves = values * tf.expand_dims(tf.gather(slope, rows), 1)
            return self.loops.add(table, tf.reshape(slots, [-1]), tf.reshape(moves, [-1, units]))

        trained = batch.fold(descend, now.trained) if model.spec.table_rows else now.trained
        if settings.penalty:
            # A loop of no turn or one: unlike a conditional, it leaves the table in place.
            faint = gain < _SMALLEST_GAIN
            trained = traversal.loop(0, tf.cast(faint, tf.int32), lambda _, t: t * tf.cast(gain, tf.float32), trained)
            gain = tf.where(faint, tf.ones_like(gain), gain)
        return Progress(
            trained=trained,
            dense=tuple(
                weight - tf.cast(rate, tf.float32) * self._with_penalties(slope, weight, first)
                for slope, weight, first in zip(slopes, now.dense, self.weights.trainable[1:], strict=True)
            ),
            gain=gain,
            drift=now.drift * decay + pull,
            shrink=now.shrink * decay + pull,
            loss=now.loss + tf.cast(loss / model.candidate_count, tf.float64),
            counted=now.counted + tf.cast(counted, tf.float64),
            weight=now.weight + tf.cast(tf.reduce_sum(batch.weights), tf.float64),
        )

    def _with_penalties(self, slope: tf.Tensor, weight: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
        slope = tf.convert_to_tensor(slope)
        if self.settings.l2 and weight.shape.rank > 1:  # Biases carry no penalty.
            slope += self.settings.l2 * weight
        if self.settings.proximal_strength:
            slope += self.settings.proximal_strength * (weight - start)
        return slope
