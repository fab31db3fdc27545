"""FedAvg as stock TFF has it: per-line decoding, tff.learning, the local C++ runtime."""

import common

args = common.parser(__doc__).parse_args()
common.private_network()  # TFF's local worker listens on every interface.

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

dim = args.num_features


def decode(line):
    tokens = tf.strings.split(line)
    pairs = tf.reshape(tf.strings.split(tokens[1:], ":").flat_values, [-1, 2])
    index = tf.strings.to_number(pairs[:, :1], tf.int64) - 1
    x = tf.SparseTensor(index, tf.strings.to_number(pairs[:, 1]), [dim])
    return x, tf.cast(tf.strings.to_number(tokens[:1]) > 0, tf.float32)


@tff.tensorflow.computation(np.str_)
def load(path):
    # A TFF sequence cannot hold a SparseTensor, so it travels as its parts.
    batches = tf.data.TextLineDataset(path).map(decode).batch(common.BATCH)
    return batches.map(lambda x, y: ((x.indices, x.values, x.dense_shape), tf.reshape(y, [-1, 1])))


@tf.function
def predict(weights, x, training=True):
    (w, b), _ = weights
    return tf.sparse.sparse_dense_matmul(tf.SparseTensor(*x), w) + b


def loss(output, label, sample_weight=None):
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(label, output))


parts = (tf.TensorSpec([None, 2], tf.int64), tf.TensorSpec([None]), tf.TensorSpec([2], tf.int64))
model = tff.learning.models.FunctionalModel(
    initial_weights=((np.zeros([dim, 1], np.float32), np.zeros([1], np.float32)), ()),
    predict_on_batch_fn=predict,
    loss_fn=loss,
    input_spec=(parts, tf.TensorSpec([None, 1])),
)
process = tff.simulation.compose_dataset_computation_with_learning_process(
    load, tff.learning.algorithms.build_weighted_fed_avg(model, tff.learning.optimizers.build_sgdm(args.lr))
)

paths, state, ends = common.files(args), process.initialize(), []
for cohort in common.schedule(args):
    state = process.next(state, [paths[c] for c in cohort]).state
    ends.append(common.since_start())
w, b = state.global_model_weights.trainable
common.report(args, "stock_tff", tff.__version__, ends, np.append(w, b))
