"""Writes report.html: one self-contained page about a run, or about released models."""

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
from program_logic.models.model import Model
from program_logic.review.findings import Findings

# All that the page may draw on from the training metrics of a private run.
_PRIVATE_COLUMNS = ("round", "retries", "epsilon")


def write_report(
    path: str | os.PathLike[str],
    *,
    metrics_dir: str | os.PathLike[str],
    findings: Findings,
    privacy: Mapping[str, Any] | None,
    choice: Mapping[str, Any] | None = None,
    command: Sequence[str],
) -> None:
    """Writes the page. Equal runs give equal bytes: it holds no date and no timing.

    Args:
      path: The file to write.
      metrics_dir: The folder of train.csv, and of validation.csv and test.csv if there are any.
      findings: What is known of the final model.
      privacy: The `epsilon` and `delta` spent, or None if the run was not private.
      choice: What `Processes.explain_model` says.
      command: The words of the command that reproduces the run.
    """
    files = (pathlib.Path(metrics_dir, f"{name}.csv") for name in ("train", "validation", "test"))
    train, validation, test = map(_read_columns, files)
    if privacy:
        train = {name: train[name] for name in _PRIVATE_COLUMNS if name in train}
    _write(
        path,
        "run.html.jinja",
        command,
        model=findings.model,
        privacy=privacy,
        train=train,
        validation=validation,
        test=test,
        choice=choice,
        retried=[(int(train["round"][i]), int(train["retries"][i])) for i in np.flatnonzero(train.get("retries", 0))],
        findings=findings,
    )


def write_evaluation(path: str | os.PathLike[str], results: Mapping[str, Findings], command: Sequence[str]) -> None:
    """Writes a page about released models on the same clients. `results` is by each model's name."""
    _write(path, "evaluation.html.jinja", command, results=results)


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
    return list(map(model.features.label_name, model.spec.labels))


def _read_columns(path: pathlib.Path) -> dict[str, np.ndarray]:
    if not path.exists():
        return {}
    with path.open(encoding="utf-8", newline="") as file:
        columns = zip(*csv.reader(file), strict=False)
        return {name: np.array([float(cell or "nan") for cell in cells]) for name, *cells in columns}


def _as_typed(command: Sequence[str]) -> str:
    """Quoted for a shell, with a line for each flag."""
    return "".join((" \\\n  " if word.startswith("--") else " ") + shlex.quote(word) for word in command).lstrip()


def _number(value: float, form: str = "#.4g") -> str:
    if math.isnan(value):
        return "n/a"
    return format(value, ",.0f" if 1e3 <= abs(value) < 1e12 else form)
