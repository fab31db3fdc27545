"""Deals the rows of one file to clients, in a single pass whose memory does not grow with the rows."""

import codecs
import collections
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np
import tensorflow as tf

from program_logic import errors
from program_logic.data import faults, limits
from program_logic.data.features import feature_config, fields
from program_logic.data.svmlight import decoding, side_files, streaming

_DRAWS_AT_ONCE = 2**14
_MOST_SHARES = 2**26  # Labels times clients, at 8 bytes each.
_QID = re.compile(rb"[^\w#]*qid:\s*[^\s#]+")
# Labels end in a weight or where no comma joins on another number.
_LABELS_AND_QID = re.compile(rb"[^\w.+-]*[\w.+-]+(?:[^\w.+#-]*,[^\w.+-]*[\w.+-]+)*(?::[\w.+-]+)?(?:%s)?" % _QID.pattern)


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


class Keyed(NamedTuple):
    """A batch of rows, with what a partition can go by."""

    path: str
    lines: list[bytes]  # As written, each with a line end.
    numbers: list[int]
    labels: np.ndarray  # Each row's first label, or 0 if it has none.
    labelled: np.ndarray
    weights: np.ndarray
    qids: list[bytes]
    fields: list[bytes]

    def refuse(self, bad: Sequence[bool] | np.ndarray, cause: str) -> None:
        """Raises for the first row that `bad` marks, if any."""
        if np.any(bad):
            raise errors.DataError(f"{self.path}:{self.numbers[np.argmax(bad)]}: {cause}")


def read_keyed(path: str, field: str | None = None, weighted_labels: bool = False) -> Iterator[Keyed]:
    """The rows of the svmlight file at `path`. Each must have the comment field `field`, if that is given."""
    # What to do about high or repeated indices is for training to decide.
    options = decoding.DecodeOptions(None, "last", weighted_labels)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def keys(lines: tf.Tensor) -> tuple[faults.Fault, tuple[tf.Tensor, ...]]:
        rows, fault = decoding.decode_lines(lines, options)
        values = tf.zeros([0], tf.string)
        if field:
            feature = feature_config.Feature(field, field, field, dtype="string", required=True)
            found, field_fault = fields.read([feature], rows.qids, rows.comments, rows.lines)
            values, fault = found[field], faults.first_fault(fault, field_fault)
        labels = fields.firsts(rows.labels, rows.label_counts)
        return fault, (labels, rows.label_counts > 0, rows.weights, rows.qids, values)

    for lines, numbers in streaming.row_batches(path):
        fault, found = keys(tf.constant(np.array(lines, object)))
        if cause := fault.cause.numpy():
            raise errors.DataError(f"{path}:{numbers[int(fault.line) - 1]}: {cause.decode()}")
        lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
        if not lines[-1].endswith((b"\n", b"\r")):
            lines[-1] += b"\n"
        labels, labelled, weights, qids, values = (part.numpy() for part in found)
        batch = Keyed(path, lines, numbers, labels, labelled, weights, qids.tolist(), values.tolist())
        # Bytes that are not UTF-8 all read as this character, which would merge different clients.
        batch.refuse(["\ufffd".encode() in value for value in batch.fields], f"the field {field} is not UTF-8 text")
        yield batch


def with_side_files(batches: Iterator[Keyed], sides: side_files.SideFiles) -> Iterator[Keyed]:
    """A client's file must stand alone, so each row gains its group as `qid:N` and its weight as `cost:W`."""
    done = 0
    for batch in batches:
        rows, done = np.arange(done, done + len(batch.lines)), done + len(batch.lines)
        words = [b""] * len(rows)
        if len(sides.query_ends):
            batch.refuse([bool(qid) for qid in batch.qids], "the row has a qid already, so do without the groups")
            batch.refuse(rows >= int(sides.query_ends[-1]), "the groups in its side file end before this row")
            batch = batch._replace(qids=[b"%d" % query for query in sides.queries_of(rows).numpy() + 1])
            words = [b" qid:" + qid for qid in batch.qids]
        if len(sides.weights):
            batch.refuse(batch.weights != 1, "the row has a weight, and the file has a .weight file too")
            weights = sides.weights_of(rows).numpy().astype(bytes)
            words = [word + b" cost:" + weight for word, weight in zip(words, weights, strict=True)]
        yield batch._replace(lines=[_inserted(*each) for each in zip(batch.lines, words, batch.labelled, strict=True)])
    sides.require_fit(batch.path, done)


def _inserted(line: bytes, words: bytes, labelled: bool) -> bytes:
    """`line` with `words` before its pairs."""
    head = (_LABELS_AND_QID if labelled else _QID).match(line)
    at = head.end() if head else 0
    return line[:at] + words + b" " * (not at) + line[at:]


_Dealer = Callable[[Keyed, list[bool]], list]


def deal(batches: Iterable[Keyed], split: Split) -> Iterator[Dealt]:
    """Gives every row a part and a client. Rows with one value of the field, or else one qid, share a part."""
    for_test, *for_parts = (np.random.default_rng([stream, split.seed % 2**64]) for stream in range(3))
    holdouts = _holdouts(for_test, split.test_fraction, few=split.method == "field")
    of_group: dict[bytes, bool] = collections.defaultdict(lambda: next(holdouts))
    dealer = _dealer(split, for_parts)
    for batch in batches:
        if not split.test_fraction:
            held_out = [False] * len(batch.lines)
        elif split.method == "field":
            held_out = [of_group[value] for value in batch.fields]
        else:
            held_out = [of_group[qid] if qid else next(holdouts) for qid in batch.qids]
        yield Dealt(batch.lines, held_out, dealer(batch, held_out))


def _dealer(split: Split, randoms: list[np.random.Generator]) -> _Dealer:
    if split.num_clients is None:
        return lambda batch, _: batch.fields
    if split.method == "dirichlet":
        return _skewed(split.num_clients, split.alpha, randoms[0])
    turns = [_turns(random, split.num_clients) for random in randoms]  # Each part is even on its own.
    if split.method == "random":
        return lambda _, held_out: [next(turns[part]) for part in held_out]
    of_key: list[dict[bytes, int]] = [collections.defaultdict(part.__next__) for part in turns]

    def by_key(batch: Keyed, held_out: list[bool]) -> list[int]:
        if split.method == "query":
            batch.refuse([not qid for qid in batch.qids], "the row has no qid; give `query_file`, or another `method`")
        keys = batch.qids if split.method == "query" else batch.fields
        return [of_key[part][key] for part, key in zip(held_out, keys, strict=True)]

    return by_key


def _skewed(clients: int, alpha: float, random: np.random.Generator) -> _Dealer:
    """Each label is shared among the clients in proportions drawn from Dirichlet(alpha, ..., alpha)."""
    most_labels = min(limits.MAX_CLASSES, _MOST_SHARES // clients)
    bounds: dict = collections.defaultdict(lambda: np.cumsum(random.dirichlet(np.full(clients, alpha)))[:-1])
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


def _holdouts(random: np.random.Generator, fraction: float, few: bool) -> Iterator[bool]:
    """Evenly spaced trues, shuffled within short runs, so that even a small file gives up just its fraction.

    A field may have as `few` values as there are hospitals, so its first run is only shifted, never shuffled.
    """
    run = math.ceil(min(2 / min(fraction, 1 - fraction), _DRAWS_AT_ONCE))
    count = _DRAWS_AT_ONCE // run * run
    if few:
        yield from (np.diff(np.floor(np.arange(run + 1) * fraction + random.uniform(0.5, 1))) > 0).tolist()
    for start in itertools.count(0, count):
        marks = np.diff(np.round(np.arange(start, start + count + 1) * fraction)) > 0
        yield from random.permuted(marks.reshape(-1, run), axis=1).ravel().tolist()
