"""Writes report.html: one self-contained page about a run."""

import csv
import math
import os
import pathlib
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from program.outputs import report_charts as charts
from program.outputs import report_tables as tables

if TYPE_CHECKING:
    from program_logic.models.model import Model, Weights

_METRIC_NAMES = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "micro_f1": "micro-F1",
    "rmse": "RMSE",
    "ndcg_at_10": "NDCG@10",
    "map": "MAP",
}
# All that the page may draw on from the training metrics of a private run.
_PRIVATE_COLUMNS = ("round", "retries", "epsilon")

_Columns = dict[str, np.ndarray]


def write_report(
    path: str | os.PathLike[str],
    *,
    metrics_dir: str | os.PathLike[str],
    evaluation: Mapping[str, Any] | None,
    model: "Model",
    weights: "Weights",
    privacy: Mapping[str, Any] | None,
    command: Sequence[str],
) -> None:
    """Writes the page. Equal runs give equal bytes: it holds no date and no timing.

    Args:
      path: The file to write.
      metrics_dir: The folder of train.csv and, with test data, test.csv.
      evaluation: The final evaluation, numbers and arrays, or None without test data.
      model: The model that was trained.
      weights: Its final weights.
      privacy: The `epsilon` and `delta` spent, or None if the run was not private.
      command: The words of the command that reproduces the run.
    """
    train, test = (_read_columns(pathlib.Path(metrics_dir, name)) for name in ("train.csv", "test.csv"))
    if privacy:
        train = {name: train[name] for name in _PRIVATE_COLUMNS if name in train}
    labels = [f"{label:.15g}" for label in model.spec.labels]
    page = _template().render(
        spec=model.spec,
        labels=labels,
        max_labels=tables.MAX_LABELS,
        privacy=privacy,
        command=_as_typed(command),
        evaluation=evaluation,
        strongest=_strongest_features(model, weights, labels),
        **_training(train, test),
        **(_testing(evaluation, test, labels) if evaluation else {}),
    )
    # A file name that is not UTF-8 reaches the command as surrogates.
    pathlib.Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")


def _read_columns(path: pathlib.Path) -> _Columns:
    if not path.exists():
        return {}
    with path.open(encoding="utf-8", newline="") as file:
        columns = zip(*csv.reader(file), strict=False)
        return {name: np.array([float(cell or "nan") for cell in cells]) for name, *cells in columns}


def _curve(columns: _Columns, name: str) -> charts.Curve:
    return (columns["round"], columns[name]) if name in columns else (np.empty(0), np.empty(0))


def _training(train: _Columns, test: _Columns) -> dict[str, Any]:
    rounds, retries = _curve(train, "retries")
    return {
        "rounds": int(np.max(train.get("round", 0), initial=0)),
        "retried": [(int(rounds[i]), int(retries[i])) for i in np.flatnonzero(retries > 0)],
        "loss_chart": charts.curves({"training": _curve(train, "loss"), "test": _curve(test, "loss")}, "loss"),
        "epsilon_chart": charts.curves({"epsilon": _curve(train, "epsilon")}, "epsilon spent"),
    }


def _testing(evaluation: Mapping[str, Any], test: _Columns, labels: list[str]) -> dict[str, Any]:
    names = {key: name for key, name in _METRIC_NAMES.items() if key in evaluation}
    main, axis = next(iter(names.values())), " and ".join(names.values())
    return {
        "scores": [(name, evaluation[key]) for key, name in names.items()],
        "metric_chart": charts.curves({name: _curve(test, key) for key, name in names.items()}, axis),
        "spread_chart": charts.histogram(evaluation["client_histogram"], evaluation["client_bins"], main, "clients"),
        **_errors(evaluation, labels),
    }


def _errors(evaluation: Mapping[str, Any], labels: list[str]) -> dict[str, Any]:
    """The confusion matrix, or the task's equivalent."""
    if "label_outcomes" in evaluation:
        return {"outcomes": tables.outcomes(labels, evaluation["label_outcomes"])}
    if "residual_histogram" in evaluation:
        counts, edges = evaluation["residual_histogram"], evaluation["residual_bins"]
        return {"residual_chart": charts.histogram(counts, edges, "prediction minus label", "rows")}
    if "ndcg_by_cutoff" in evaluation:
        ndcg = evaluation["ndcg_by_cutoff"]
        return {"cutoff_chart": charts.bars([str(k + 1) for k in range(len(ndcg))], ndcg, "cut-off k", "NDCG@k")}
    if "confusion" not in evaluation:  # Evaluation leaves it out for very many classes.
        return {}
    confusion = np.asarray(evaluation["confusion"], np.int64)
    if len(labels) <= tables.MAX_LABELS:
        return {"confusion": confusion.tolist()}
    return {
        "outcomes": tables.outcomes(labels, tables.confusion_outcomes(confusion)),
        "mistakes": tables.commonest_mistakes(labels, confusion),
    }


def _strongest_features(model: "Model", weights: "Weights", labels: list[str]) -> dict[str, list[tables.Feature]]:
    """A list of features under each heading. Only a linear model's weights can be read this way."""
    if model.spec.architecture != "linear":
        return {}
    table, name_of = np.asarray(weights.trainable[0]), model.features.column_name
    if model.spec.task in ("multiclass", "multilabel"):
        shown = enumerate(labels[: tables.MAX_LABELS])
        return {f"Toward {label}": tables.strongest(table[:, unit], 1, 5, name_of) for unit, label in shown}
    down, up = labels if model.spec.task == "binary" else ("lower", "higher")
    return {f"Toward {end}": tables.strongest(table[:, 0], sign, 10, name_of) for end, sign in ((up, 1), (down, -1))}


def _as_typed(command: Sequence[str]) -> str:
    """Quoted for a shell, with a line for each flag."""
    return "".join((" \\\n  " if word.startswith("--") else " ") + shlex.quote(word) for word in command).lstrip()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(pathlib.Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, count="{:,.0f}".format)
    return environment.get_template("report.html.jinja")


def _number(value: float, form: str = "#.4g") -> str:
    if math.isnan(value):
        return "n/a"
    return format(value, ",.0f" if 1e3 <= abs(value) < 1e12 else form)
