"""From the first pass's summary to a model: its scaling, its candidates, and the weights that it starts from."""

import attrs
import numpy as np

from program_logic import defaults
from program_logic.computations.first_pass import moments as moments_lib
from program_logic.computations.first_pass import summaries
from program_logic.models import candidates, scaling, tasks
from program_logic.models import model as model_lib

_MOST_LINEAR_WEIGHTS = 2**20  # Of all candidates together. A wider model has fewer candidates.


@attrs.frozen(eq=False)
class Design:
    """A model before it has weights.

    Attributes:
      summary: With the model's final `spec`, the sparse columns' `scale`, and the `row_square` of scaled rows.
      sparse_square: The sparse columns' part of that.
      dense_scaling: From `scaling.fit_dense`, if there are dense columns.
      ramps: From `candidates.fit_ramps`, if there are networks.
    """

    summary: summaries.PopulationSummary
    sparse_square: float
    dense_scaling: np.ndarray | None = None
    ramps: np.ndarray | None = None

    def initial_weights(self, model: model_lib.Model, seed: int) -> model_lib.Weights:
        weights = defaults.initial_weights(model, self.summary, seed)
        frozen = list(weights.non_trainable)
        if self.dense_scaling is not None:
            frozen[1] = self.dense_scaling
        if self.ramps is not None:
            frozen[-3:-1] = self.ramps, np.unique(self.ramps[0])
        return weights._replace(non_trainable=tuple(frozen))


def design_model(summary: summaries.PopulationSummary, feature_scaling: str) -> Design:
    """Fits the scaling to `summary.columns`, and chooses the candidates if the architecture is "auto"."""
    spec, columns, design = summary.spec, summary.columns, Design(summary, summary.row_square)
    robust = feature_scaling == "robust"
    if columns is not None and (robust or spec.architecture == "auto"):
        dense, frequency = columns.common, columns.frequency.copy()
        values = scaling.Distribution.of(columns.quantiles, frequency[dense] / summary.rows)
        scale = np.ones(spec.width) if summary.scale is None else summary.scale.copy()
        dense_scaling = scaling.fit_dense(values, columns.varies) if robust else scaling.factors_only(scale[dense])
        values = values.scaled(dense_scaling)
        dense_square = float(np.sum(values.mean(np.square(values.values))))
        frequency[dense] = 0
        if not frequency.any():
            kind, sparse_square = "unused", 0.0
        elif not robust:
            kind, sparse_square, scale[dense] = "factor", max(summary.row_square - dense_square, 0), 0
        elif scaling.are_word_counts(columns.frequency, columns.size, summary.rows):
            kind, sparse_square, scale = "tf_idf", 1.0, scaling.idf(frequency, summary.rows)
        else:
            kind, scale = "clipped", scaling.fit_sparse(frequency, columns.size)
            sparse_square = float(np.sum(frequency * np.square(columns.size * scale)) / summary.rows)
        spec = attrs.evolve(spec, dense_columns=dense, sparse_scaling=kind, scaled=kind != "unused")
        summary = attrs.evolve(summary, scale=scale if spec.scaled else None, row_square=dense_square + sparse_square)
        ramps = candidates.fit_ramps(values) if spec.architecture == "auto" else None
        design = Design(summary, sparse_square, dense_scaling if len(dense) else None, ramps)
    if spec.architecture == "auto":
        spec = _with_candidates(spec, design.ramps)
    return attrs.evolve(design, summary=attrs.evolve(summary, spec=spec))


def _with_candidates(spec: model_lib.ModelSpec, ramps: np.ndarray | None) -> model_lib.ModelSpec:
    sources = () if ramps is None else ramps[0]
    encodings = {None, *["plain"] * bool(spec.dense_columns), *["ramps", "sines"] * bool(len(sources))}
    names = [name for name, candidate in candidates.CANDIDATES.items() if candidate.encoding in encodings]
    if not spec.table_rows:  # On standardised columns the usual penalty is weak already.
        names.remove("linear_weak_l2")
    most = _MOST_LINEAR_WEIGHTS // ((spec.table_rows + len(spec.dense_columns)) * spec.build_task().outputs)
    return attrs.evolve(spec, candidates=names[: max(most, 1)], numeric_columns=len(set(sources)), ramps=len(sources))


def with_prior(model: model_lib.Model, weights: model_lib.Weights, shares: np.ndarray) -> model_lib.Weights:
    """`weights` with a bias that predicts the labels' `shares`, so that the features need not stand in for it."""
    if (
        not model.spec.labels
        or model.spec.loss not in ("auto", "logistic")
        or model.spec.architecture in ("mlp", "custom")
    ):
        return weights
    shares = np.clip(shares, 1e-6, 1 - 1e-6)
    odds = np.log(shares) - (np.log(shares).mean() if type(model.task) is tasks.Multiclass else np.log1p(-shares))
    bias = np.tile(odds[-model.task.outputs :], model.candidate_count) / getattr(model.head, "gains", 1)
    table, _, *rest = weights.trainable
    return weights._replace(trainable=(table, bias.astype(np.float32), *rest))


def whitening(moments: moments_lib.Moments, l2: float) -> np.ndarray:
    """float32[dense, dense]: about the inverse square root of the Hessian of a linear model's loss."""
    values, vectors = np.linalg.eigh(moments.products)
    return (vectors / np.sqrt(np.maximum(values, 0) + max(8 * l2, 1e-6)) @ vectors.T).astype(np.float32)
