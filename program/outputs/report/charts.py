"""The report's charts: inline SVG from pygal, which the page's style sheet colours."""

from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pygal
from markupsafe import Markup

MAX_POINTS = 200
_MAX_DOTS = 30
_MARGIN_BINS = 4  # Empty ones, shown on each side of a histogram.


def curves(y_title: str, *named: tuple[str, Mapping[str, np.ndarray], str]) -> Markup | None:
    """A line by round for each (title, a metrics file's columns, the column to draw), or None if none has a value."""
    found = {title: _points(columns["round"], columns[name]) for title, columns, name in named if name in columns}
    lines = {title: points for title, points in found.items() if points}
    if not lines:
        return None
    last_round = max(points[-1][0] for points in lines.values())
    return _lines(lines, "round", y_title, xrange=(0, max(last_round, 4)))


def candidates(validation: Mapping[str, np.ndarray], names: Iterable[str]) -> Markup | None:
    """The named columns of validation.csv by round."""
    return curves("validation loss", *((name, validation, name) for name in names))


def by_threshold(table: np.ndarray) -> Markup | None:
    """Precision and recall against the threshold, from rows of (threshold, precision, recall)."""
    lines = {"precision": table[:, [0, 1]].tolist(), "recall": table[:, [0, 2]].tolist()}
    return _lines(lines, "threshold", "share", xrange=(0, _ceiling(table[:, 0])), range=(0, 1)) if len(table) else None


def calibration(table: np.ndarray) -> Markup | None:
    """The observed share against the mean score, from rows that begin with the latter, and the diagonal."""
    if not len(table):
        return None
    top = _ceiling(table[:, :2])
    lines = {"model": table[:, :2].tolist(), "ideal": [(0, 0), (top, top)]}
    return _lines(lines, "mean score", "share that is positive", xrange=(0, top), range=(0, top))


def _ceiling(shares: np.ndarray) -> float:
    """A round end for an axis, so that a rare class's small scores fill it."""
    return next((end for end in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5) if shares.max() <= end), 1.0)


def _lines(lines: Mapping[str, list], x_title: str, y_title: str, **ranges: tuple[float, float]) -> Markup:
    legend = {"show_legend": len(lines) > 1, "legend_at_bottom": True, "legend_at_bottom_columns": min(len(lines), 3)}
    chart = pygal.XY(_config(x_title, y_title), **ranges, **legend)
    for name, points in lines.items():
        chart.add(name, points, show_dots=len(points) <= _MAX_DOTS)
    return _inline(chart)


def histogram(counts: np.ndarray, edges: np.ndarray, x_title: str, y_title: str) -> Markup | None:
    """Bars of `counts` [n] between `edges` [n + 1], or None where nothing was counted."""
    if not np.any(counts) or not np.isfinite(edges).all():
        return None
    used = np.flatnonzero(counts)
    shown = slice(max(used[0] - _MARGIN_BINS, 0), used[-1] + 1 + _MARGIN_BINS)
    chart = pygal.Histogram(_config(x_title, y_title), range=(0, max(float(np.max(counts)), 4)))
    chart.add(y_title, np.column_stack([counts, edges[:-1], edges[1:]])[shown].tolist())
    return _inline(chart)


def bars(shares: np.ndarray, x_title: str, y_title: str) -> Markup:
    """A bar for each share, numbered from 1, on a scale of 0 to 1."""
    chart = pygal.Bar(_config(x_title, y_title), x_labels=[str(k + 1) for k in range(len(shares))], range=(0, 1))
    chart.add(y_title, np.nan_to_num(shares).tolist())
    return _inline(chart)


def _points(rounds: np.ndarray, values: np.ndarray) -> list[tuple[float, float]]:
    """The finite points. A long run's are means over neighbouring rounds, so the page stays small."""
    table = np.column_stack([rounds, values])[np.isfinite(values)]
    groups = np.array_split(table, min(len(table), MAX_POINTS)) if len(table) else []
    return [tuple(group.mean(axis=0).tolist()) for group in groups]


def _config(x_title: str, y_title: str) -> pygal.Config:
    return pygal.Config(
        x_title=x_title,
        y_title=y_title,
        width=480,
        height=290,
        margin=8,
        margin_right=20,
        margin_bottom=14,
        min_scale=3,
        max_scale=6,
        dots_size=3,
        show_legend=False,
        truncate_label=-1,
        truncate_legend=-1,
        value_formatter="{:,.6g}".format,
        x_value_formatter="{:,.6g}".format,
        style=pygal.style.Style(label_font_size=12, major_label_font_size=12, title_font_size=13, legend_font_size=13),
        css=[],
        js=[],
    )


def _inline(chart: Any) -> Markup:
    """The drawing alone: without pygal's script, date and random id, equal runs give equal pages."""
    svg = ElementTree.Element("svg", viewBox=f"0 0 {chart.config.width} {chart.config.height}", role="img")
    svg.set("aria-label", f"{chart.config.y_title} by {chart.config.x_title}")
    svg.extend(chart.render_tree().findall("g"))
    return Markup(ElementTree.tostring(svg, encoding="unicode"))
