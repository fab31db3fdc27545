"""A model: a table with a row per column of the data, a bias, and a head."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import attrs
import numpy as np
import tensorflow as tf

from program_logic import errors
from program_logic.data import limits
from program_logic.data.features import features as features_lib
from program_logic.models import alignment, heads, keras_head, tasks


class Weights(NamedTuple):
    """All that a released model holds.

    Attributes:
        trainable: the table, float32[width, units]; the bias, [units]; then the head's trainable weights.
        non_trainable: what multiplies each column's values, [width] or [0] when unscaled; then the frozen weights.
    """

    trainable: tuple[Any, ...]
    non_trainable: tuple[Any, ...]


def _floats(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(sorted(set(map(float, values))))


@attrs.frozen
class ModelSpec:
    """The shape of a model, as plain JSON values. `width` counts columns, derived ones included."""

    task: str = attrs.field(validator=attrs.validators.in_(tasks.TASKS))
    width: int
    labels: tuple[float, ...] = attrs.field(default=(), converter=_floats)
    loss: str = attrs.field(default="auto", validator=attrs.validators.in_(["auto", *tasks.MARGIN_LOSSES]))
    architecture: str = attrs.field(default="linear", validator=attrs.validators.in_(["linear", "mlp", "custom"]))
    hidden_units: int = 64
    scaled: bool = False
    target_mean: float = 0.0
    target_scale: float = 1.0
    outline: alignment.Outline | None = attrs.field(default=None, converter=alignment.as_outline, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        count = len(self.labels)
        if self.task == "regression" and self.loss != "auto":
            raise errors.UserError(f"`loss={self.loss}` does not apply to regression, which uses the squared error.")
        if self.task == "binary" and count != 2:
            raise errors.UserError(f"A binary task needs 2 labels, not {count}. Check `task` and `labels`.")
        if count < (least := {"multiclass": 2, "multilabel": 1}.get(self.task, 0)):
            raise errors.UserError(f"A {self.task} task needs {least} or more labels, not {count}. Check `labels`.")
        if count > limits.MAX_CLASSES:
            raise errors.UserError(f"There are more labels than the limit of {limits.MAX_CLASSES:,}.")

    def build_task(self) -> tasks.Task:
        loss = "logistic" if self.loss == "auto" else self.loss
        return tasks.TASKS[self.task](self.labels, loss, self.target_mean, self.target_scale)

    @property
    def units(self) -> int:
        """How many weights the table has for each column."""
        return self.build_task().outputs if self.architecture == "linear" else self.hidden_units

    def check_size(self, culprit: str = "") -> None:
        if self.width * self.units > limits.MAX_MODEL_WEIGHTS:
            raise errors.UserError(
                f"{culprit}A table of {self.width:,} columns by {self.units:,} is past the limit of "
                f"{limits.MAX_MODEL_WEIGHTS:,} weights. Fold the indices with `hash_buckets`."
            )


class Model:
    """The forward function that training, evaluation and serving share. It holds no weights."""

    def __init__(
        self,
        spec: ModelSpec,
        features: features_lib.Features | None = None,
        head_fn: keras_head.HeadFn | None = None,
    ) -> None:
        spec.check_size()
        if (head_fn is not None) != (spec.architecture == "custom"):
            raise ValueError("`head_fn` is needed for the 'custom' architecture, and for no other.")
        self.spec = spec
        self.features = features or features_lib.Features()
        self.task = spec.build_task()
        self.head: heads.Head
        if head_fn is not None:
            self.head = keras_head.KerasHead(head_fn, spec.units, self.task.outputs)
        elif spec.architecture == "mlp":
            self.head = heads.MlpHead(spec.units, self.task.outputs)
        else:
            self.head = heads.LinearHead(spec.units)

    def initial_weights(
        self, seed: int = 0, scale: np.ndarray | None = None, spread: np.ndarray | float = 0.1
    ) -> Weights:
        """Zeros for a linear model, and otherwise random weights.

        Args:
            seed: fixes the random weights.
            scale: [width], what multiplies each column's values if the model is scaled.
            spread: the table's standard deviation, for all columns or [width] for each. A column that no
                client holds should get 0, so that it is ignored at serving.
        """
        spec, rng = self.spec, np.random.default_rng(seed)
        table, bias = np.zeros((spec.width, spec.units), np.float32), np.zeros(spec.units, np.float32)
        if spec.architecture != "linear":
            spread = np.broadcast_to(spread, spec.width)
            used = np.flatnonzero(spread)
            table[used] = rng.standard_normal((len(used), spec.units), np.float32) * spread[used, None]
            bias += rng.normal(0, 0.1, spec.units).astype(np.float32)
        if not spec.scaled or scale is None:
            scale = np.ones(spec.width if spec.scaled else 0)
        trainable, frozen = self.head.initial_weights(rng)
        return Weights((table, bias, *trainable), (scale.astype(np.float32), *frozen))

    def logits(
        self, weights: Weights, row_count: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor, values: tf.Tensor
    ) -> tf.Tensor:
        """[row_count, outputs] for sparse entries in any order. Columns past the table are ignored.

        `columns` and `values` have one shape, to which `rows` broadcasts.
        """
        (table, bias, *trainable), (scale, *frozen) = weights
        values *= tf.cast(columns < self.spec.width, tf.float32)
        columns = tf.cast(tf.minimum(columns, self.spec.width - 1), tf.int64)
        if self.spec.scaled:
            values *= tf.gather(scale, columns)
        # Little-endian halves make the pairs (row, column) several times as fast as `tf.stack` does.
        cells = tf.bitcast(tf.reshape(columns * 2**32 + tf.cast(rows, tf.int64), [-1]), tf.int32)
        shape = [tf.cast(row_count, tf.int64), self.spec.width]
        hidden = bias + tf.raw_ops.SparseTensorDenseMatMul(
            a_indices=cells, a_values=tf.reshape(values, [-1]), a_shape=shape, b=table
        )
        return self.head(tf.ensure_shape(hidden, [None, self.spec.units]), trainable, frozen, None)
