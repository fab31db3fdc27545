"""Begins a new run from a released model, on the same clients or on others."""

import json

import attrs
import numpy as np

from program_logic import errors
from program_logic.automl import design as design_lib
from program_logic.computations.first_pass import summaries
from program_logic.data.features import features as features_lib
from program_logic.models import candidates, scaling
from program_logic.models import model as model_lib
from program_logic.models.released import model_files


class WarmStart:
    """A released model. Its task, labels, architecture and robust scaling carry over, and its table can grow."""

    def __init__(self, directory: str, features: features_lib.Features) -> None:
        self._directory = directory
        self.spec, self._weights = model_files.read_model(directory)
        stored, wanted = model_files.read_record(directory).features, json.loads(json.dumps(features.settings()))
        for name, setting in ("hash_buckets", "hash_buckets"), ("config", "feature_config"):
            if stored[name] != wanted[name]:
                raise self._mismatch(f"another `{setting}`, so its columns mean other things")

    def declare(self, declared: summaries.Declared) -> summaries.Declared:
        """`declared`, with the model's own shape."""
        spec = self.spec
        if declared.task not in ("auto", spec.task):
            raise self._mismatch(f"`task={spec.task}`")
        if declared.labels is not None and set(declared.labels) != set(spec.labels):
            raise self._mismatch(f"the labels {summaries.show_labels(spec.labels)}")
        # "auto" leaves the architecture open, but a Keras head has to be named to be built.
        if declared.architecture not in (spec.architecture, "auto" if spec.architecture != "custom" else None):
            raise self._mismatch(f"`model={'FILE.py:FN' if spec.architecture == 'custom' else spec.architecture}`")
        loss = spec.loss if declared.loss == "auto" else declared.loss
        return attrs.evolve(
            declared,
            task=spec.task,
            labels=spec.labels or None,
            loss=loss,
            architecture=spec.architecture,
            feature_scaling="robust" if self._keeps_scaling else declared.feature_scaling.replace("robust", "max_abs"),
            hidden_units=spec.hidden_units,
            outline=spec.outline,
        )

    @property
    def _keeps_scaling(self) -> bool:
        """Whether the model's weights fit only its own scaling. Plain factors can be exchanged for others."""
        return bool(self.spec.dense_columns) or self.spec.sparse_scaling != "factor" or bool(self.spec.candidates)

    def adopt(self, design: design_lib.Design) -> design_lib.Design:
        """The new clients' `design`, with the model's shape, its scale of the target, and room for its columns."""
        summary, old = design.summary, self.spec
        width = max(summary.spec.width, old.width)
        extra = (0, width - summary.spec.width)
        used = None if summary.used is None else np.pad(summary.used, extra)
        scale = None if summary.scale is None else np.pad(summary.scale, extra, constant_values=1)
        spec = attrs.evolve(summary.spec, width=width, target_mean=old.target_mean, target_scale=old.target_scale)
        if self._keeps_scaling:
            spec = attrs.evolve(spec, candidates=old.candidates, numeric_columns=old.numeric_columns, ramps=old.ramps)
            scale = self._grown_scale(summary, width)
            kind = "clipped" if old.sparse_scaling == "unused" and scale.any() else old.sparse_scaling
            spec = attrs.evolve(spec, dense_columns=old.dense_columns, sparse_scaling=kind, scaled=kind != "unused")
        return design_lib.Design(
            attrs.evolve(summary, warm=True, spec=spec, scale=scale, used=used), design.sparse_square
        )

    def _grown_scale(self, summary: summaries.PopulationSummary, width: int) -> np.ndarray:
        """The model's own factors, and new ones for the columns that it has not seen."""
        own, scale = self._weights.non_trainable[0], np.zeros(width)
        if columns := summary.columns:
            is_text = self.spec.sparse_scaling == "tf_idf"
            new = (
                -scaling.idf(columns.frequency, summary.rows)
                if is_text
                else scaling.fit_sparse(columns.frequency, columns.size)
            )
            scale[: len(new)] = new
        scale[: len(own)] = np.where(own != 0, own, scale[: len(own)])
        scale[list(self.spec.dense_columns)] = 0
        return scale

    def carry_over(self, fresh: model_lib.Weights) -> model_lib.Weights:
        """Weights with the shapes and the factors of `fresh` that score every row as the released model does."""
        (table, *dense), (old_scale, *frozen) = self._weights
        scale = fresh.non_trainable[0]
        if [w.shape for w in (*dense, *frozen)] != [w.shape for w in (*fresh.trainable[1:], *fresh.non_trainable[1:])]:
            raise self._mismatch("a head whose weights have other shapes")
        grown = np.zeros_like(fresh.trainable[0])
        grown[: len(table)] = table
        if not self._keeps_scaling:
            ratio = (old_scale if len(old_scale) else 1) / (scale[: len(table)] if len(scale) else 1)
            grown[: len(table)] *= np.reshape(ratio, (-1, 1))
        if self.spec.candidates and len(grown) and not len(table):  # The first sparse columns change the gains.
            shape = self.spec.candidates, self.spec.build_task().outputs
            ratio = candidates.gains(*shape, has_sparse=False) / candidates.gains(*shape, has_sparse=True)
            dense[:2] = [linear_part * ratio for linear_part in dense[:2]]
        return model_lib.Weights((grown, *dense), (scale, *frozen))

    def _mismatch(self, what: str) -> errors.UserError:
        return errors.UserError(f"`warm_start` cannot use {self._directory}: it was trained with {what}.")
