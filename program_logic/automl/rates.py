"""The default way to train: each round is one step of the server's optimizer, on rows drawn evenly from all clients.

That is minibatch training on the pooled rows, so neither skewed nor unequal clients move the result.
"""

import math

import attrs
import numpy as np

from program_logic import defaults
from program_logic.automl import design as design_lib
from program_logic.computations import client_update, validation
from program_logic.computations.at_site.row_sampling import RowSampling
from program_logic.computations.server_update import Adjustment
from program_logic.data.population import sampling as client_sampling
from program_logic.job import Tuning
from program_logic.models import candidates
from program_logic.models import model as model_lib

_VALIDATED_ROUNDS = 500
_MOST_CLIENTS = 1024  # In a default cohort, and in validation.
_VALIDATION_ROWS = 1_000, 20_000  # Within these, as many are scored as give so many logits:
_VALIDATION_LOGITS = 2**24
_NETWORK_RATE, _TABLE_RATE = 0.2, 4.0  # Over the server's rate.
_SPARSE_ROWS = 3


def choose_rates(
    design: design_lib.Design, model: model_lib.Model, tuning: Tuning, held_out: float, population: int
) -> defaults.Hyperparameters:
    """Fills in what `tuning` leaves open. docs/models.md gives the rules.

    Args:
      design: The model's design.
      model: Built from that.
      tuning: What the user asked for. Where it asks for local epochs, `defaults.choose_recipe` sets most of the rest.
      held_out: The share of the rows that is not trained on.
      population: How many clients there are, usable or not.
    """
    summary, spec = design.summary, model.spec
    if tuning.local_epochs:
        chosen = defaults.choose_recipe(summary, tuning)
        chosen = attrs.evolve(chosen, client=attrs.evolve(chosen.client, validation_fraction=held_out))
        if spec.architecture != "auto" or tuning.server_optimizer in defaults.PLAIN_OPTIMIZERS:
            return chosen
        adjustments = _adjustments(design, model, chosen.server_learning_rate, chosen.server_epsilon, l2=0)
        return attrs.evolve(chosen, adjustments=tuple(attrs.evolve(each, whiten=False) for each in adjustments))

    rows = summary.rows * (1 - held_out)
    has_layers = len(model.initial_weights(spread=0).trainable) > model.head_start
    batch = (
        np.clip(rows / 16, 1024, 4096)
        if has_layers and spec.architecture == "auto"
        else np.clip(rows / 20, 2048, 16384)
    )
    cohort = tuning.clients_per_round or int(np.clip(batch * summary.clients / rows, 128, _MOST_CLIENTS))
    sampling = attrs.evolve(
        _client_chances(summary.client_sizes, cohort, population),
        row_rate=float(min(batch / rows, 1)),
        least_rows=16 if min(cohort, population) <= 50 else 1,  # A site may refuse a sum over very few rows.
        total_weight=(summary.weight or summary.rows) * (1 - held_out),
    )
    rate = 0.1 if spec.architecture in ("linear", "auto") else 0.02
    rate *= {"adagrad": 5, "rmsprop": 0.25, "adafactor": 0.5}.get(tuning.server_optimizer, 1) / (
        4 if summary.warm else 1
    )
    rate = tuning.server_learning_rate or rate
    # As scikit-learn's defaults have it: half a squared norm against the sum of all rows' losses.
    l2 = 1 / rows if tuning.l2 is None else tuning.l2
    # About the gradient of a sparse column that a few rows hold: rarer ones should not move as fast as common ones.
    epsilon = min(_SPARSE_ROWS / rows, 1e-3)
    return defaults.Hyperparameters(
        spec=spec,
        client=client_update.ClientSettings(1.0, sampling=sampling, validation_fraction=held_out),
        clients_per_round=cohort,
        server_optimizer=tuning.server_optimizer,
        server_schedule=tuning.server_schedule,
        server_learning_rate=rate,
        server_epsilon=epsilon,
        warmup_rounds=(10 if spec.architecture == "auto" else 20) if has_layers else 5,
        adjustments=_adjustments(design, model, rate, epsilon, l2),
    )


def with_validation(
    chosen: defaults.Hyperparameters,
    design: design_lib.Design,
    model: model_lib.Model,
    fraction: float,
    population: int,
) -> defaults.Hyperparameters:
    """`chosen`, validated on the share `fraction` of the rows, or on as many of those as are quick to score."""
    summary = design.summary
    chances = _client_chances(summary.client_sizes, _MOST_CLIENTS, population)
    rows = summary.rows
    if summary.client_sizes is not None:
        sizes = summary.client_sizes
        rows *= np.sum(sizes * np.minimum(chances.client_rate * (sizes if chances.by_size else 1), 1)) / np.sum(sizes)
    most = np.clip(_VALIDATION_LOGITS / validation.blend_count(model) / model.task.outputs, *_VALIDATION_ROWS)
    settings = validation.ValidationSettings(float(min(fraction, most / rows)), _MOST_CLIENTS, chances)
    return attrs.evolve(chosen, validation=settings, default_rounds=_VALIDATED_ROUNDS)


def _client_chances(sizes: np.ndarray | None, cohort: int, population: int) -> RowSampling:
    if sizes is None or cohort >= population:
        return RowSampling(1.0, min(cohort / population, 1))
    return RowSampling(1.0, client_sampling.BySize(sizes).rate(cohort), by_size=True)


def _adjustments(
    design: design_lib.Design, model: model_lib.Model, rate: float, epsilon: float, l2: float
) -> tuple[Adjustment, ...]:
    """For each trainable weight. The optimizer's `epsilon` is meant for the table, and the others all but escape it."""
    spec, free = model.spec, Adjustment(gradient_scale=epsilon / 1e-8)
    if spec.architecture in ("mlp", "custom"):
        shapes = [weight.shape for weight in model.initial_weights(spread=0).trainable[1:]]
        return Adjustment(l2=l2), *(attrs.evolve(free, l2=l2 * (len(shape) > 1)) for shape in shapes)
    # All of a row's weights move at once, so the longer the rows, the shorter the steps.
    found = [Adjustment(l2=l2, step_scale=_TABLE_RATE / math.sqrt(max(design.sparse_square, 1))), free]
    if spec.dense_columns:
        found.append(attrs.evolve(free, l2=l2, whiten=True, step_scale=min(4 / math.sqrt(len(spec.dense_columns)), 2)))
    step, decay = attrs.evolve(free, step_scale=_NETWORK_RATE), 0.1 * _NETWORK_RATE * rate
    by_role = {
        "hidden": attrs.evolve(free, orthogonal_step=0.2 * _NETWORK_RATE * rate, decay=decay),
        "output": attrs.evolve(step, decay=decay),
        "ramps": attrs.evolve(step, l2=4 * l2),
        "gate": attrs.evolve(free, step_scale=3 * _NETWORK_RATE),
    }
    layout = model.head.layout() if isinstance(model.head, candidates.CandidatesHead) else []
    return *found, *(by_role.get(role, step) for _, role, _ in layout)
