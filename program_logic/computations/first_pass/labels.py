"""The one rule for the task, on exact or on noisy counts, and the checks that stop labels from misleading it."""

import itertools
import logging
from collections.abc import Callable, Sequence

import numpy as np

from program_logic import errors
from program_logic.computations.first_pass import counts
from program_logic.computations.first_pass.histograms import Histogram
from program_logic.data import limits

log = logging.getLogger("fedlight")

MOST_GUESSED_CLASSES = 20  # More whole-number labels than this could as well be counts, ages or years.
_STRAY_SHARE = 0.001  # Fewer rows than this do not decide the task.
_STRAY_FRACTIONS = 0.01  # Nor do fewer fractions among whole numbers.
_STRAY_AMOUNTS = 0.05  # Nor do fewer amounts beside two classes.

_Name = Callable[[float], str] | None  # How the files spell a label, if not as a number.


def choose_task(row_kinds: counts.RowKinds, label_count: float, declared: bool) -> tuple[str, str]:
    """The task for `task=auto`, and the reason for it.

    Args:
      row_kinds: Numbers of rows or, in a private run, of clients.
      label_count: How many different labels there are; infinity if they are too many to count.
      declared: Whether the user gave the labels, which makes them classes.

    Raises:
      UserError: If it is ambiguous.
    """
    if row_kinds.several_labels > max(_STRAY_SHARE * row_kinds.rows, min(_STRAY_FRACTIONS * row_kinds.rows, 2)):
        return "multilabel", "some rows have several labels"
    if row_kinds.with_qid > row_kinds.rows / 2 and not declared:
        return "ranking", "the rows have a qid"
    if row_kinds.with_qid and not declared:
        raise errors.UserError(
            "Some clients have a qid in every row, and as many or more do not. Say what to learn: `task=ranking` needs "
            "the qids, and any other `task` ignores them."
        )
    if label_count <= 2:
        return "binary", "there are 2 labels"
    if row_kinds.fractional and not declared:
        return "regression", "the labels are not whole numbers"
    if label_count <= MOST_GUESSED_CLASSES or declared:
        return "multiclass", f"there are {label_count} labels"
    raise errors.UserError(
        f"The labels are {'many' if label_count > limits.MAX_CLASSES else f'{label_count:,}'} different whole "
        "numbers, which could be classes or amounts. Say which, with `task=multiclass` or `task=regression`."
    )


def log_task(task: str, reason: str) -> None:
    log.info("Task: %s, since %s. `task` sets another.", task, reason)


def stray_labels(labels: Histogram, task: str) -> Histogram:
    """The few rare labels, if any, without which `task`, as `choose_task` gave it, would be another."""
    rows, fractional = labels.sums.sum(), labels.keys != np.round(labels.keys)
    rare = labels.sums <= max(2, _STRAY_SHARE * rows)
    others = np.isin(np.arange(len(rare)), np.argsort(labels.sums)[:-2])  # All but the two commonest.
    few = labels.sums[others].sum() <= min(_STRAY_AMOUNTS * rows, labels.sums[~others].min(initial=rows) / 4)
    if task == "regression" and few and not fractional[~others].any() and len(rare) <= limits.MAX_CLASSES:
        return labels.take(others)
    if task == "regression" and 2 <= np.sum(~fractional) <= MOST_GUESSED_CLASSES and rare[fractional].all():
        return labels.take(fractional & (labels.sums[fractional].sum() <= _STRAY_FRACTIONS * rows))
    binary = task in ("regression", "multiclass") and np.sum(~rare) == 2
    return labels.take(rare & binary & (labels.sums[rare].sum() <= _STRAY_SHARE * rows))


def two_spellings(label_sets: np.ndarray, labels: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The pairs of equally long lists of labels that may name the same classes, such as 0, 1 and 1, 2.

    Either two lists hold all `labels` between them, or there are three lists of two. No client mixes the lists of a
    pair. The lowest label that only the first has, and the highest that only the second has, mark their clients.

    Args:
      label_sets: int64, the different values of `counts.label_sets`.
      labels: All labels, ascending.
    """
    if not np.isin(labels, counts.SET_LABELS).all():
        return []
    held = (label_sets[:, None] >> (labels.astype(int) - counts.SET_LABELS.start)) % 2 == 1
    if held.sum(axis=1).max() == 2 and len(lists := np.unique(held[held.sum(axis=1) == 2], axis=0)[::-1]) <= 3:
        own = lists[(lists & (lists.sum(axis=0) == 1)).any(axis=1)]  # Those with a label that no other list has.
        if len(own) > 1 and lists.any(axis=0).all():
            return [(labels[one], labels[two]) for one, two in itertools.combinations(own, 2)]
    for other in (1, -1):
        one, two = held[held[:, 0]].any(axis=0), held[held[:, other]].any(axis=0)
        if not one[other] and (one | two).all() and one.sum() == two.sum() > 1:
            return [(labels[one], labels[two])]
    return []


def spelling_error(
    one: Sequence[float] | np.ndarray, other: Sequence[float] | np.ndarray, where: str = "", name: _Name = None
) -> Exception:
    return errors.UserError(
        f"Some clients use the labels {show_labels(one, name)} and others {show_labels(other, name)}{where}, which "
        "look like two spellings of the same classes. Spell them alike or, if they differ, give `task=multiclass`."
    )


def show_labels(labels: Sequence[float] | np.ndarray, name: _Name = None) -> str:
    return ", ".join(map(name or "{:.15g}".format, labels[:10])) + (", ..." if len(labels) > 10 else "")
