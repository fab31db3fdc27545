"""Federated evaluation: sites score their test clients, and only sums leave them."""

import collections
import functools
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from program_logic.computations import clients, fed_avg
from program_logic.data import packing, segments, site_rows
from program_logic.data import source as source_lib
from program_logic.models import metrics
from program_logic.models import model as model_lib
from program_logic.training_rounds import materialize


class EvaluationState(NamedTuple):
    weights: model_lib.Weights
    sums: Any  # Over the rounds since the weights were set.


def score_site(model: model_lib.Model, weights: model_lib.Weights, data: packing.Clients, usable: tf.Tensor) -> Any:
    """The metrics' sums over the `usable` clients."""
    rows = site_rows.site_rows(data, usable)

    def add_block(block: site_rows.Block, blocks: tf.Tensor) -> tf.Tensor:
        columns = tf.gather(rows.columns, block.positions)
        return segments.append(blocks, model.logits(weights, block.row_count, block.rows, columns, block.values))

    blocks = rows.fold_blocks(add_block, segments.empty_list(tf.float32))
    logits = segments.concatenate(blocks, tf.float32, (model.task.outputs,))
    most = 1 if model.task.single_label else tf.maximum(tf.reduce_max(rows.label_count), 1)
    flat = tf.pad(rows.flat_labels(), [[0, 1]])
    labels = site_rows.padded_labels(flat, tf.cumsum(rows.label_count, exclusive=True), rows.label_count, most)
    sums = metrics.sums(model.task, metrics.Scored(logits, labels, rows.query, rows.client))
    return collections.OrderedDict(sums, skipped_clients=tf.reduce_sum(tf.cast(~usable, tf.int64)))


class _Steps:
    """The computations that both ways to evaluate are made of."""

    def __init__(self, model: model_lib.Model, loader: clients.ClientLoader | None, skip_bad_clients: bool) -> None:
        loader = loader or clients.ClientLoader(model.features)
        self.weights_type = fed_avg.type_of(model.initial_weights(spread=0))

        @tff.tensorflow.computation(self.weights_type, clients.PATHS, loader.type)
        def score(weights: Any, paths: tf.Tensor, data: Any) -> Any:
            return score_site(model, weights, data, clients.usable_or_stop(paths, data, model.task, skip_bad_clients))

        @tff.federated_computation(tff.FederatedType(self.weights_type, tff.SERVER), clients.PATHS_AT_CLIENTS)
        def sum_up(weights: tff.Value, paths: tff.Value) -> tff.Value:
            sums = tff.federated_map(score, (tff.federated_broadcast(weights), paths, loader.load(paths)))
            return tff.federated_sum(sums)

        @tff.tensorflow.computation(score.type_signature.result)
        def finish(sums: Any) -> Any:
            return collections.OrderedDict(metrics.finish(model.task, sums), skipped_clients=sums["skipped_clients"])

        self.sum_up, self.finish, self.sums_type = sum_up, finish, score.type_signature.result


class Evaluator:
    """Scores weights on a population. `await evaluator(weights)` gives `metrics.finish`'s result, by name.

    Args:
      model: The model that the weights belong to.
      source: The clients. All of them are scored, in the current TFF context.
      loader: Reads the clients' files; by default as svmlight, with the model's features.
      skip_bad_clients: Whether to leave out a client whose file cannot be used, instead of raising `DataError`.
    """

    def __init__(
        self,
        model: model_lib.Model,
        source: source_lib.SvmlightDataSource,
        *,
        loader: clients.ClientLoader | None = None,
        skip_bad_clients: bool = False,
    ) -> None:
        self._source = source
        # Traced at the first evaluation, so that it does not hold up the first round.
        self._steps = functools.cache(lambda: _Steps(model, loader, skip_bad_clients))

    async def __call__(self, weights: model_lib.Weights) -> dict[str, Any]:
        total = None
        for group in self._source.everyone():
            sums = await materialize(self._steps().sum_up(weights, group))
            total = sums if total is None else _add(total, sums)
        return dict(await materialize(self._steps().finish(total)))


def build_evaluation(
    model: model_lib.Model, *, loader: clients.ClientLoader | None = None, skip_bad_clients: bool = False
) -> tff.learning.templates.LearningProcess:
    """Evaluation as a process, with the metrics that `tff.learning.programs.EvaluationManager` expects.

    The arguments are `Evaluator`'s.
    next: (<EvaluationState@SERVER, {string[?]}@CLIENTS> -> <state=EvaluationState@SERVER, metrics@SERVER>)
    """
    steps = _Steps(model, loader, skip_bad_clients)

    def zeros(type_spec: tff.Type) -> Any:
        return tff.types.structure_from_tensor_type_tree(lambda leaf: tf.zeros(leaf.shape, leaf.dtype), type_spec)

    blank = tff.tensorflow.computation(lambda: EvaluationState(zeros(steps.weights_type), zeros(steps.sums_type)))
    initialize = tff.federated_computation(lambda: tff.federated_eval(blank, tff.SERVER))
    add = tff.tensorflow.computation(_add, steps.sums_type, steps.sums_type)

    @tff.federated_computation(initialize.type_signature.result, clients.PATHS_AT_CLIENTS)
    def run_round(state: tff.Value, paths: tff.Value) -> tff.learning.templates.LearningProcessOutput:
        sums = steps.sum_up(state.weights, paths)
        total = tff.federated_map(add, (state.sums, sums))
        found = collections.OrderedDict(
            current_round_metrics=tff.federated_map(steps.finish, sums),
            total_rounds_metrics=tff.federated_map(steps.finish, total),
        )
        return tff.learning.templates.LearningProcessOutput(
            tff.federated_zip(EvaluationState(state.weights, total)),
            tff.federated_zip(collections.OrderedDict(client_work=collections.OrderedDict(eval=found))),
        )

    state_type = blank.type_signature.result
    return tff.learning.templates.LearningProcess(
        initialize,
        run_round,
        get_model_weights=tff.federated_computation(lambda state: state.weights, state_type),
        set_model_weights=tff.tensorflow.computation(
            lambda _, weights: EvaluationState(weights, zeros(steps.sums_type)), state_type, steps.weights_type
        ),
    )


def _add(one: Any, other: Any) -> Any:
    return collections.OrderedDict((name, one[name] + other[name]) for name in one)
