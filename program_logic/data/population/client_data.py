"""svmlight clients as TFF's `ClientData`, for stock learning processes."""

import collections
import functools
import os
from collections.abc import Callable, Sequence

import tensorflow as tf
import tensorflow_federated as tff

from program_logic.data.population.listing import Client
from program_logic.data.svmlight import reading


class SvmlightClientData(tff.simulation.datasets.ClientData):
    """Each client as a dataset of `OrderedDict(x=float32[num_features + 1], y=float32[])`, a row at a time.

    Rows are dense because a TFF sequence cannot hold a `SparseTensor`. Labels are as written. With `num_labels`, a
    row has a list of labels from 0 to `num_labels - 1`, and `y` is float32[num_labels] of 0 and 1.
    """

    def __init__(self, clients: Sequence[Client], num_features: int, num_labels: int | None, repeated_indices: str):
        self._paths = {client.id: os.fsencode(client.path) for client in clients}
        self._width, self._num_labels = num_features + 1, num_labels
        self._read = functools.partial(
            reading.read_svmlight,
            num_features=num_features,
            multilabel=num_labels is not None,
            repeated_indices=repeated_indices,
        )

    @property
    def client_ids(self) -> list[str]:
        return list(self._paths)

    @property
    def element_type_structure(self) -> collections.OrderedDict:
        labels = [] if self._num_labels is None else [self._num_labels]
        return collections.OrderedDict(x=tf.TensorSpec([self._width], tf.float32), y=tf.TensorSpec(labels, tf.float32))

    @property
    def serializable_dataset_fn(self) -> Callable[[tf.Tensor], tf.data.Dataset]:
        return self._dataset_of_id

    def create_tf_dataset_for_client(self, client_id: str) -> tf.data.Dataset:
        if client_id not in self._paths:
            raise ValueError(f"{client_id!r} is not one of the client_ids.")
        return self._dataset_of_file(self._paths[client_id])

    def _dataset_of_id(self, client_id: tf.Tensor) -> tf.data.Dataset:
        # A lookup table would need initialising wherever the computation runs.
        place = tf.where(tf.equal([os.fsencode(known) for known in self._paths], client_id))
        return self._dataset_of_file(tf.strings.reduce_join(tf.gather(list(self._paths.values()), place)))

    def _dataset_of_file(self, path: tf.Tensor | bytes) -> tf.data.Dataset:
        @tf.autograph.experimental.do_not_convert
        def dense(row: dict) -> collections.OrderedDict:
            x, y = tf.ensure_shape(tf.sparse.to_dense(row["x"]), [self._width]), tf.cast(row["y"], tf.float32)
            if self._num_labels is not None:  # Unlike `one_hot`, this fails on a label that is out of range.
                y = tf.scatter_nd(tf.cast(y, tf.int32)[:, tf.newaxis], tf.ones_like(y), [self._num_labels])
            return collections.OrderedDict(x=x, y=y)

        return tf.data.Dataset.from_tensor_slices(self._read(path)).map(dense)
