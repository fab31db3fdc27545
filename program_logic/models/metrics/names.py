"""The scores' titles, and which of them heads a result. No TensorFlow, so a finished run prints its result at once."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

# Each score's name in `scores.finish`, and its title. Of those that a task has, the first is its usual headline.
TITLES = {
    "accuracy": "accuracy",
    "micro_f1": "micro-F1",
    "auc": "AUC",
    "average_precision": "average precision",
    "balanced_accuracy": "balanced accuracy",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "ndcg_at_10": "NDCG@10",
    "map": "MAP",
}
LOWER_IS_BETTER = {"loss", "rmse", "mae"}
RARE = 0.2  # Where no more rows than this lie outside the largest class, accuracy says little.


class Headline(NamedTuple):
    """The score that suits the data, with its 95% interval and its baseline. What is unknown is NaN."""

    metric: str
    value: float
    low: float
    high: float
    baseline: float

    @property
    def verdict(self) -> str:
        """Against the baseline: "better" if the whole interval is, else "not clearly better" or "no better"."""
        sign = -1 if self.metric in LOWER_IS_BETTER else 1
        if not sign * (self.value - self.baseline) > 1e-9 * abs(self.baseline):
            return "no better"
        return "better" if all(sign * (end - self.baseline) > 0 for end in self[2:4]) else "not clearly better"

    def __str__(self) -> str:
        text = f"{TITLES[self.metric]} {self.value:.4g}"
        if math.isnan(self.low + self.baseline):
            return text
        return f"{text} (95% interval {self.low:.4g} to {self.high:.4g}; baseline {self.baseline:.4g})"


def headline(evaluation: Mapping[str, Any]) -> Headline | None:
    """The headline of an evaluation, or None if it holds no score."""

    def number(name: str) -> float:
        return math.nan if evaluation.get(name) is None else float(evaluation[name])

    metric = next((name for name in TITLES if name in evaluation), None)
    if 1 - RARE <= number("accuracy_baseline") < 1 - 1e-9:
        rare_positives = number("average_precision_baseline") < 0.5
        metric = "balanced_accuracy" if "f1" not in evaluation else "average_precision" if rare_positives else "auc"
    return Headline(metric, *(number(metric + end) for end in ("", "_low", "_high", "_baseline"))) if metric else None
