"""Deals the rows of one file to clients, in a single pass whose memory does not grow with the rows."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import attrs
import numpy as np

from program_logic import errors
from program_logic.data import limits
from program_logic.data.population.partition_input import Keyed

_DRAWS_AT_ONCE = 2**14
_MOST_SHARES = 2**26  # Labels times clients, at 8 bytes each.


@attrs.frozen
class Split:
    """How to deal. docs/partition.md describes the methods."""

    method: str = attrs.field(validator=attrs.validators.in_(("random", "dirichlet", "query", "field")))
    num_clients: int | None  # None, with "field" only: a client for each value.
    alpha: float = 0.5
    test_fraction: float = 0.0
    seed: int = 0


class Dealt(NamedTuple):
    """A batch of rows, and where each goes."""

    lines: list[bytes]
    held_out: list[bool]
    clients: list[int | bytes]  # A number from 0, or the value of the field.


_Dealer = Callable[[Keyed, list[bool]], list]


def deal(batches: Iterable[Keyed], split: Split) -> Iterator[Dealt]:
    """Gives every row a part and a client. The rows of a query are held out together, whatever the method."""
    for_test, *for_parts = (np.random.default_rng([stream, split.seed % 2**64]) for stream in range(3))
    holdouts = _holdouts(for_test, split.test_fraction)
    of_query = _Remembered(lambda _: next(holdouts))
    dealer = _dealer(split, for_parts)
    for batch in batches:
        if split.test_fraction:
            held_out = [of_query[qid] if qid else next(holdouts) for qid in batch.qids]
        else:
            held_out = [False] * len(batch.lines)
        yield Dealt(batch.lines, held_out, dealer(batch, held_out))


class _Remembered(dict):
    """Draws a value for each key when it first comes up."""

    def __init__(self, draw: Callable):
        self._draw = draw

    def __missing__(self, key: object) -> object:
        return self.setdefault(key, self._draw(key))


def _dealer(split: Split, randoms: list[np.random.Generator]) -> _Dealer:
    if split.num_clients is None:
        return lambda batch, _: batch.fields
    if split.method == "dirichlet":
        return _skewed(split.num_clients, split.alpha, randoms[0])
    turns = [_turns(random, split.num_clients) for random in randoms]  # Each part is even on its own.
    if split.method == "random":
        return lambda _, held_out: [next(turns[part]) for part in held_out]
    if split.method == "field":
        of_value = _Remembered(lambda _: next(turns[0]))
        return lambda batch, _: [of_value[value] for value in batch.fields]
    of_query = [_Remembered(lambda _, part=part: next(part)) for part in turns]

    def by_query(batch: Keyed, held_out: list[bool]) -> list[int]:
        batch.refuse([not qid for qid in batch.qids], "the row has no qid; give `query_file`, or another `method`")
        return [of_query[part][qid] for part, qid in zip(held_out, batch.qids, strict=True)]

    return by_query


def _skewed(clients: int, alpha: float, random: np.random.Generator) -> _Dealer:
    """Each label is shared among the clients in proportions drawn from Dirichlet(alpha, ..., alpha)."""
    most_labels = min(limits.MAX_CLASSES, _MOST_SHARES // clients)
    bounds = _Remembered(lambda _: np.cumsum(random.dirichlet(np.full(clients, alpha)))[:-1])
    still_empty = random.permutation(clients).tolist()

    def by_label(batch: Keyed, held_out: list[bool]) -> list[int]:
        batch.refuse(batch.labels != np.round(batch.labels), "`method=dirichlet` needs classes, not fractional labels")
        labels, kinds = np.unique(batch.labels, return_inverse=True)
        if len(bounds.keys() | labels.tolist()) > most_labels:
            raise errors.DataError(f"{batch.path}: over {most_labels} labels are too many for `method=dirichlet` here")
        draws, owners = random.random(len(kinds)), np.zeros(len(kinds), int)
        for kind, label in enumerate(labels.tolist()):
            rows = np.flatnonzero(kinds == kind)
            owners[rows] = np.searchsorted(bounds[label], draws[rows], side="right")
        for row in np.flatnonzero(np.logical_not(held_out))[: len(still_empty)]:
            owners[row] = still_empty.pop()
        return owners.tolist()

    return by_label


def _turns(random: np.random.Generator, clients: int) -> Iterator[int]:
    """All clients in a random order, again and again: even wherever it stops."""
    rounds = np.tile(np.arange(clients), (math.ceil(_DRAWS_AT_ONCE / clients), 1))
    while True:
        yield from random.permuted(rounds, axis=1).ravel().tolist()


def _holdouts(random: np.random.Generator, fraction: float) -> Iterator[bool]:
    """Evenly spaced trues, shuffled within short runs, so that even a small file gives up just its fraction."""
    run = math.ceil(min(2 / min(fraction, 1 - fraction), _DRAWS_AT_ONCE))
    count = _DRAWS_AT_ONCE // run * run
    for start in itertools.count(0, count):
        marks = np.diff(np.round(np.arange(start, start + count + 1) * fraction)) > 0
        yield from random.permuted(marks.reshape(-1, run), axis=1).ravel().tolist()
