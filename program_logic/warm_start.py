"""Begins a new run from a released model, on the same clients or on others."""

import json

import attrs
import numpy as np

from program_logic import errors
from program_logic.computations.first_pass import summaries
from program_logic.data.features import features as features_lib
from program_logic.models import model as model_lib
from program_logic.models.released import model_files


class WarmStart:
    """A released model. Its task, labels and architecture carry over; its table grows if the clients are wider."""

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
        if declared.architecture != spec.architecture:
            raise self._mismatch(f"`model={'FILE.py:FN' if spec.architecture == 'custom' else spec.architecture}`")
        loss = spec.loss if declared.loss == "auto" else declared.loss
        return attrs.evolve(
            declared,
            task=spec.task,
            labels=spec.labels or None,
            loss=loss,
            hidden_units=spec.hidden_units,
            outline=spec.outline,
        )

    def widen(self, summary: summaries.PopulationSummary) -> summaries.PopulationSummary:
        """`summary`, with room for the model's columns and with its scale of the target."""
        old, width = self.spec, max(summary.spec.width, self.spec.width)
        spec = attrs.evolve(summary.spec, width=width, target_mean=old.target_mean, target_scale=old.target_scale)
        extra = (0, width - summary.spec.width)
        scale = None if summary.scale is None else np.pad(summary.scale, extra, constant_values=1)
        return attrs.evolve(
            summary,
            warm=True,
            spec=spec,
            scale=scale,
            used=None if summary.used is None else np.pad(summary.used, extra),
        )

    def carry_over(self, fresh: model_lib.Weights) -> model_lib.Weights:
        """Weights with the shapes and the scale of `fresh` that score every row as the released model does."""
        (table, *dense), (old_scale, *frozen) = self._weights
        scale = fresh.non_trainable[0]
        if [w.shape for w in (*dense, *frozen)] != [w.shape for w in (*fresh.trainable[1:], *fresh.non_trainable[1:])]:
            raise self._mismatch("a head whose weights have other shapes")
        ratio = (old_scale if len(old_scale) else 1) / (scale[: len(table)] if len(scale) else 1)
        grown = np.zeros_like(fresh.trainable[0])
        grown[: len(table)] = table * np.reshape(ratio, (-1, 1))
        return model_lib.Weights((grown, *dense), (scale, *frozen))

    def _mismatch(self, what: str) -> errors.UserError:
        return errors.UserError(f"`warm_start` cannot use {self._directory}: it was trained with {what}.")
