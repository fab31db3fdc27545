"""The rows of the report's tables about errors by label."""

from collections.abc import Sequence

import numpy as np

MAX_LABELS = 20  # More do not fit a page, and are summarised.
_MAX_ROWS = 10


def outcomes(labels: Sequence[str], counts: np.ndarray) -> list[tuple]:
    """(label, rows, precision, recall, F1), from `counts` [labels, 3] of hits, false alarms and misses.

    Of more than `MAX_LABELS` labels, those with the most errors.
    """
    hits, false_alarms, misses = counts.T.astype(float)
    rows, errors = hits + misses, false_alarms + misses
    with np.errstate(invalid="ignore"):
        rates = np.column_stack([hits / (hits + false_alarms), hits / rows, 2 * hits / (2 * hits + errors)])
    shown = range(len(labels)) if len(labels) <= MAX_LABELS else _largest(errors, _MAX_ROWS)
    return [(labels[i], rows[i], *rates[i]) for i in shown]


def commonest_mistakes(labels: Sequence[str], confusion: np.ndarray) -> list[tuple[str, str, int]]:
    """(true label, predicted label, rows) for the largest cells off the diagonal."""
    mistakes = confusion.copy()
    np.fill_diagonal(mistakes, 0)
    cells = zip(*np.unravel_index(_largest(mistakes.ravel(), _MAX_ROWS), mistakes.shape), strict=True)
    return [(labels[true], labels[predicted], int(mistakes[true, predicted])) for true, predicted in cells]


def _largest(values: np.ndarray, count: int) -> list[int]:
    """The positions of up to `count` positive values, largest first, without sorting them all."""
    positions = np.flatnonzero(values > 0)
    if len(positions) > count:
        positions = np.sort(positions[np.argpartition(values[positions], -count)[-count:]])
    return positions[np.argsort(-values[positions], kind="stable")].tolist()
