"""Trains a Keras model with TFF's own FedAvg on svmlight clients. Run it again, and it resumes.

    python -m examples.stock_fed_avg DATA NUM_FEATURES OUTPUT_DIR

A label above 0 is the positive class.
"""

import asyncio
import pathlib
import sys

import tensorflow as tf
import tensorflow_federated as tff

from program.outputs.checkpoints import CheckpointManager
from program.runtimes.embedded import EmbeddedContext
from program_logic.data.source import SvmlightDataSource
from program_logic.training import train_model


def main(data: str, num_features: int, output: pathlib.Path) -> None:
    source = SvmlightDataSource(data, seed=0)
    clients = source.client_data(num_features).preprocess(
        lambda rows: rows.map(lambda row: (row["x"], [tf.cast(row["y"] > 0, tf.float32)])).batch(32)
    )

    def model_fn() -> tff.learning.models.VariableModel:
        dense = tf.keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros", input_shape=[num_features + 1])
        return tff.learning.models.from_keras_model(
            tf.keras.Sequential([dense]),
            loss=tf.keras.losses.BinaryCrossentropy(),
            input_spec=clients.element_type_structure,
            metrics=[tf.keras.metrics.BinaryAccuracy()],
        )

    fed_avg = tff.learning.algorithms.build_weighted_fed_avg(model_fn, tff.learning.optimizers.build_sgdm(0.5))
    # The process now takes clients' ids, and each client opens its own file.
    process = tff.simulation.compose_dataset_computation_with_learning_process(clients.dataset_computation, fed_avg)
    training = train_model(
        train_process=process,
        train_data_source=source.client_ids(),
        train_per_round_clients=4,
        train_total_rounds=10,
        program_state_manager=CheckpointManager(output / "checkpoints"),
        model_output_manager=tff.program.SavedModelFileReleaseManager(output / "models"),
        train_metrics_manager=tff.program.CSVFileReleaseManager(output / "train.csv"),
    )
    with tff.framework.get_context_stack().install(EmbeddedContext()):
        asyncio.run(training)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3]))
