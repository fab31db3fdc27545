"""What a model learns. A task turns labels into targets, scores them with a loss, and names its predictions.

Shapes: `labels` is float64[..., rows, most labels in a row], padded with NaN; `logits` is [..., rows, outputs].
"""

import abc
from collections.abc import Callable
from typing import ClassVar

import attrs
import numpy as np
import tensorflow as tf

# The cost of a margin: a logit, signed so that positive is right.
MARGIN_LOSSES: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "logistic": lambda margin: tf.nn.softplus(-margin),
    "hinge": lambda margin: tf.nn.relu(1 - margin),
    "squared_hinge": lambda margin: tf.square(tf.nn.relu(1 - margin)),
}


@attrs.frozen
class Task(abc.ABC):
    """A loss and a way to read logits.

    Class weights would make a rare class's scores too high, by a constant in the logits. The loss adds that constant
    itself, so the model learns logits without it, and its scores stay calibrated.

    Attributes:
      class_shares: Each label's share of the training rows, if the classes are to weigh the same in the loss.
      threshold: With two classes or several labels, the score above which a label is predicted.
    """

    labels: tuple[float, ...]
    loss: str
    target_mean: float
    target_scale: float
    class_shares: tuple[float, ...] = ()
    threshold: float | None = None

    single_label: ClassVar[bool] = True
    grouped: ClassVar[bool] = False

    @property
    def outputs(self) -> int:
        return 1

    @abc.abstractmethod
    def losses(self, logits: tf.Tensor, labels: tf.Tensor, groups: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's loss, and 1 where the row counts. `groups` numbers the queries; padding is in group -1."""

    @abc.abstractmethod
    def predict(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        """`prediction` and `scores`, as the released model returns them."""

    def indicators(self, labels: tf.Tensor) -> tf.Tensor:
        """float32[..., rows, known labels]: 1 where the row has that label."""
        known = tf.constant(self.labels, tf.float64)
        return tf.cast(tf.reduce_any(tf.equal(labels[..., None], known), axis=-2), tf.float32)

    def decision_shift(self) -> np.ndarray:
        """float32[outputs]: what is added to the logits before the prediction is read off them."""
        if self.threshold is None:
            return self._balancing_shift()
        return np.full(self.outputs, np.log1p(-self.threshold) - np.log(self.threshold), np.float32)

    def _balancing_shift(self) -> np.ndarray:
        """float32[outputs]: turns logits into those of data whose classes are equally common."""
        shares = np.array(self.class_shares[-self.outputs :] or [0.5] * self.outputs)
        return (np.log1p(-shares) - np.log(shares)).astype(np.float32)

    def _margin_losses(self, logits: tf.Tensor, indicators: tf.Tensor) -> tf.Tensor:
        return MARGIN_LOSSES[self.loss](logits * (2 * indicators - 1))

    def _one_against_rest(self, logits: tf.Tensor, indicators: tf.Tensor) -> tf.Tensor:
        if not self.class_shares:
            return tf.reduce_sum(self._margin_losses(logits, indicators), axis=-1)
        shares = np.array(self.class_shares[-self.outputs :], np.float32)
        weights = indicators * (0.5 / shares) + (1 - indicators) * (0.5 / (1 - shares))
        return tf.reduce_sum(weights * self._margin_losses(logits + self._balancing_shift(), indicators), axis=-1)


class Multiclass(Task):
    """Softmax regression, or one class against the rest under a hinge loss. Unknown labels carry no loss."""

    @property
    def outputs(self) -> int:
        return len(self.labels)

    def losses(self, logits: tf.Tensor, labels: tf.Tensor, groups: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        indicators = self.indicators(labels)
        known = tf.reduce_sum(indicators, axis=-1)
        logits = logits + self._balancing_shift() if self.class_shares else logits
        if self.loss == "logistic":
            shifted = logits - tf.stop_gradient(tf.reduce_max(logits, axis=-1, keepdims=True))
            normaliser = tf.math.log(tf.reduce_sum(tf.exp(shifted), axis=-1))
            losses = normaliser - tf.reduce_sum(shifted * indicators, axis=-1)
        else:
            losses = tf.reduce_sum(self._margin_losses(logits, indicators), axis=-1)
        if self.class_shares:
            losses *= tf.reduce_sum(indicators / np.array(self.class_shares, np.float32), axis=-1) / self.outputs
        return losses, known

    def _balancing_shift(self) -> np.ndarray:
        logarithms = np.log(self.class_shares or [1] * self.outputs)
        return (logarithms.mean() - logarithms).astype(np.float32)

    def class_logits(self, logits: tf.Tensor) -> tf.Tensor:
        """[rows, classes], whose softmax is the scores."""
        return logits

    def predict(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        chosen = tf.argmax(self.class_logits(logits + self.decision_shift()), axis=-1)
        prediction = tf.gather(tf.constant(self.labels, tf.float64), chosen)
        return {"prediction": prediction, "scores": tf.nn.softmax(self.class_logits(logits))}


class Binary(Multiclass):
    """Two classes and one logit, for the higher label."""

    @property
    def outputs(self) -> int:
        return 1

    def losses(self, logits: tf.Tensor, labels: tf.Tensor, groups: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        lower, higher = (tf.cast(tf.equal(labels, tf.constant(label, tf.float64)), tf.float32) for label in self.labels)
        return self._one_against_rest(logits, higher), (lower + higher)[..., 0]

    def class_logits(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.zeros_like(logits), logits], axis=-1)

    _balancing_shift = Task._balancing_shift


class Multilabel(Task):
    """A yes or no for each label; a row's loss is the sum over labels."""

    single_label = False

    @property
    def outputs(self) -> int:
        return len(self.labels)

    def losses(self, logits: tf.Tensor, labels: tf.Tensor, groups: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self._one_against_rest(logits, self.indicators(labels)), _present(groups)

    def predict(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"prediction": tf.cast(logits + self.decision_shift() > 0, tf.int32), "scores": tf.sigmoid(logits)}


class Regression(Task):
    """Half the squared error on the standardised target."""

    def losses(self, logits: tf.Tensor, labels: tf.Tensor, groups: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        target = tf.cast((labels[..., 0] - self.target_mean) / self.target_scale, tf.float32)
        return tf.square(logits[..., 0] - tf.where(groups >= 0, target, 0.0)) / 2, _present(groups)

    def predict(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        scores = tf.cast(logits, tf.float64) * self.target_scale + self.target_mean
        return {"prediction": scores[..., 0], "scores": scores}


class Ranking(Task):
    """Pairwise: a row's loss is the mean margin loss against the batch's less relevant rows of its query."""

    grouped = True

    def losses(self, logits: tf.Tensor, labels: tf.Tensor, groups: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        same_query = tf.equal(groups[..., :, None], groups[..., None, :])
        pairs = tf.cast(same_query & (labels > tf.linalg.matrix_transpose(labels)), tf.float32)
        costs = MARGIN_LOSSES[self.loss](logits - tf.linalg.matrix_transpose(logits))
        partners = tf.reduce_sum(pairs, axis=-1)
        return tf.reduce_sum(costs * pairs, axis=-1) / tf.maximum(partners, 1), tf.minimum(partners, 1)

    def predict(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"prediction": logits[..., 0], "scores": logits}


def _present(groups: tf.Tensor) -> tf.Tensor:
    return tf.cast(groups >= 0, tf.float32)


TASKS: dict[str, type[Task]] = {
    "binary": Binary,
    "multiclass": Multiclass,
    "multilabel": Multilabel,
    "regression": Regression,
    "ranking": Ranking,
}
