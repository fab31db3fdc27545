"""Writes report.html: one self-contained page about a run."""

import csv
import math
import os
import pathlib
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from program.outputs.report import charts, tables
from program_logic.models.metrics import names
from program_logic.models.model import Model, Weights

# All that the page may draw on from the training metrics of a private run.
_PRIVATE_COLUMNS = ("round", "retries", "epsilon")


def write_report(
    path: str | os.PathLike[str],
    *,
    metrics_dir: str | os.PathLike[str],
    evaluation: Mapping[str, Any] | None,
    model: Model,
    weights: Weights,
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
    _write(
        path,
        "run.html.jinja",
        command,
        model=model,
        privacy=privacy,
        train=train,
        test=test,
        retried=[(int(train["round"][i]), int(train["retries"][i])) for i in np.flatnonzero(train.get("retries", 0))],
        evaluation=evaluation or {},
        strongest=_strongest_features(model, weights, _labels(model)),
    )


def _write(path: str | os.PathLike[str], template: str, command: Sequence[str], **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(pathlib.Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, tables=tables, names=names, labels_of=_labels)
    environment.filters.update(number=_number, count="{:,.0f}".format)
    page = environment.get_template(template).render(command=_as_typed(command), **values)
    # A file name that is not UTF-8 reaches the command as surrogates.
    pathlib.Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")


def _labels(model: Model) -> list[str]:
    return [f"{label:.15g}" for label in model.spec.labels]


def _read_columns(path: pathlib.Path) -> dict[str, np.ndarray]:
    if not path.exists():
        return {}
    with path.open(encoding="utf-8", newline="") as file:
        columns = zip(*csv.reader(file), strict=False)
        return {name: np.array([float(cell or "nan") for cell in cells]) for name, *cells in columns}


def _strongest_features(model: Model, weights: Weights, labels: list[str]) -> dict[str, list[tuple]]:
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


def _number(value: float, form: str = "#.4g") -> str:
    if math.isnan(value):
        return "n/a"
    return format(value, ",.0f" if 1e3 <= abs(value) < 1e12 else form)
