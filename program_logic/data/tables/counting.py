"""What one client's table says of its columns, as counts by key. Summed over clients, they settle the schema.

A key is a JSON list: what is counted, the column's `schema.key`, and details. `agreement` reads them.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from program_logic.data import limits
from program_logic.data.tables import cells, encoding, schema, values
from program_logic.data.tables.csv_file import Chunk

BIT, TEXT = "bit", "text"  # Beside `schema.KINDS`, classes of cells: 0 or 1, and anything else.
FEW_NUMBERS, FEW_TEXTS = 12, 9  # So many distinct values may be codes, or stray words in a column of numbers.
FEW_IDS = 50  # So many values of a column such as `ward_id` are categories.
STEPS_AN_OCTAVE = 16
_ENOUGH = 20  # Cells, for one file to say what a column is like.
_LONGEST_VALUE = 100
_THINGS = (  # That are numbered.
    *("", "patient", "subject", "encounter", "member", "user", "customer"),
    *("record", "row", "case", "serial", "account", "order", "invoice", "phone"),
)
_TRUTHS = {word.encode() for word in cells.FALSE + cells.TRUE}
# Quick tests that spare most text a closer look.
_MAY_BE = {
    schema.NUMBER: re.compile(r"[^A-Za-z]*(?:[eE][^A-Za-z]*)?").fullmatch,
    schema.DATE: re.compile(r"\d\D+\d").search,
}

# A key, its amount, and how many rows stand behind it if it is something that rows hold.
Count = tuple[list[Any], float, float | None]


def as_text(counts: list[Count], fewest_rows: int) -> bytes:
    """A line for each count: its amount, its rows over `fewest_rows` (1 or more lets it leave a site), and its key."""
    width = encoding.AMOUNT_CHARACTERS
    return "".join(
        f"{amount:+{width}.16e}{1 if rows is None else rows / fewest_rows:+{width}.16e}{json.dumps(key)}\n"
        for key, amount, rows in counts
    ).encode()


def count_file(names: list[str], rows: int, unlabelled: int) -> list[Count]:
    header = sorted(filter(None, map(schema.key, names)))
    return [(["rows"], rows, None), (["unlabelled"], unlabelled, None), (["header", header], 1, None)]


def is_named_like_an_id(name: str) -> bool:
    spaced = "".join(f" {c}" if c.isupper() and name[at - 1 : at].islower() else c for at, c in enumerate(name))
    words = "".join(c if c.isalnum() or c == "#" else " " for c in spaced).lower().split() or [""]
    numbered = words[-1] in ("no", "nr", "nbr", "num", "number", "#", "key", "index")
    is_id = words[-1] in ("uuid", "guid", "mrn", "ssn", *(f"{thing}id" for thing in _THINGS))
    return is_id or (numbered and ["", *words][-2] in _THINGS) or words == ["unnamed", "0"]  # The last is from pandas.


def count_column(reader: values.Values, chunk: Chunk, name: str, categorical: bool, is_label: bool) -> Iterator[Count]:
    """`categorical` says that the user has declared it so."""
    key = schema.key(name)
    series = chunk.columns[key]
    if series.dtype.kind in "iuf":
        numbers = np.sort(reader.without_missing(series.to_numpy(np.float64)))
        numbers = numbers[np.isfinite(numbers)]
        starts = np.flatnonzero(np.diff(numbers, prepend=np.nan) != 0)
        bits = int(((numbers == 0) | (numbers == 1)).sum())
        classes = {BIT: bits, schema.NUMBER: len(numbers) - bits}
        found, kinds = numbers, {schema.NUMBER: len(starts)}
        few = starts if len(starts) <= FEW_IDS else starts[:0]
        texts = [repr(number + 0).removesuffix(".0") for number in numbers[few].tolist()]
        held = dict(zip(texts, np.diff(few, append=len(numbers)).tolist(), strict=False))
    else:
        classes, kinds, held, found = _classify(reader, series, name, is_label)
    total = sum(classes.values())
    yield from ((["cells", key, kind], count, None) for kind, count in classes.items() if count)
    if total >= _ENOUGH and (kind := _only_class(classes)):
        yield ["only", key, kind], 1, None
    for kind, few_values in (schema.NUMBER, FEW_NUMBERS), (TEXT, FEW_TEXTS):
        if kinds.get(kind, 0) > few_values:
            yield ["varied", key, kind], 1, None
    if (day_first := reader.day_first(name)) is not None and classes.get(schema.DATE):
        yield ["day_first", key, day_first], 1, None

    measured = kinds.get(schema.NUMBER, 0) > (FEW_IDS if is_named_like_an_id(name) else FEW_NUMBERS)
    measured = (measured and classes.get(TEXT, 0) < 0.1 * total) or classes.get(schema.DATE, 0) > total / 2
    if categorical or not measured:
        yield from ((["value", key, text], count, count) for text, count in held.items())
    # Ids need no centre, and their median would be one person's id.
    if len(found) and not categorical and (is_label or not is_named_like_an_id(name)):
        is_first = key == next(filter(None, reader.header.keys))
        yield from _count_numbers(key, found, series, kinds.get(schema.NUMBER, 0), is_first)


def _classify(
    reader: values.Values, series: pd.Series, name: str, is_label: bool
) -> tuple[dict[str, int], dict[str, int], dict[str, int], np.ndarray]:
    """Cells by class, distinct values by class, rows by value, and the numbers or dates in ascending order."""
    each = values.distinct(series)
    counts = np.bincount(each.codes + 1, minlength=len(each.texts) + 1)[1:]
    most = limits.MAX_CLASSES + 1 if is_label else limits.MAX_CATEGORIES
    chosen = np.argsort(-counts, kind="stable")[: 2 * most]  # The commonest stand for the rest.
    keys = values.apply(cells.keys, each.texts[chosen])
    kept = ~reader.missing(keys)
    rest = int(counts.sum() - counts[chosen].sum())
    chosen, keys = chosen[kept], keys[kept]
    texts, weights = each.texts[chosen], counts[chosen]

    found = np.full(len(chosen), TEXT, object)
    found[np.array([key in _TRUTHS for key in keys], bool)] = schema.BOOLEAN
    for kind, may_be in _MAY_BE.items():
        if len(
            at := np.flatnonzero([bool(old == TEXT and may_be(text)) for old, text in zip(found, texts, strict=True)])
        ):
            found[at[~np.isnan(reader.readings(kind, texts[at])).all(axis=0)]] = kind
    found[np.isin(keys, [b"0", b"1"])] = BIT
    classes = {kind: int(weights[found == kind].sum()) for kind in sorted(set(found))}
    if rest:
        classes[found[-1]] += rest
    kinds = {schema.NUMBER: int(np.isin(found, [schema.NUMBER, BIT]).sum()), TEXT: int((found == TEXT).sum())}

    spellings: dict[bytes, str] = {}
    held: dict[str, int] = {}
    for key, text, count in zip(keys, texts, weights.tolist(), strict=True):
        if len(text) <= _LONGEST_VALUE and (count > 1 or is_label or len(keys) <= most):
            spelling = spellings.setdefault(key, " ".join(text.split()))
            held[spelling] = held.get(spelling, 0) + count

    sizes = {kind: classes.get(kind, 0) + classes.get(BIT, 0) * (kind != schema.DATE) for kind in schema.KINDS[:3]}
    kind = max(sizes, key=sizes.__getitem__)
    if sizes[kind] <= 0.1 * weights.sum():
        return classes, kinds, held, np.zeros(0)
    readings = reader.readings(kind, each.texts)
    if reader.missing_values:
        readings[:, reader.missing(values.apply(cells.keys, each.texts))] = np.nan
    numbers, _ = reader.choose(schema.Column(name, kind), each.texts, readings)
    numbers = np.sort(reader.without_missing(each.spread(numbers)))
    return classes, kinds, held, numbers[np.isfinite(numbers)]


def _only_class(classes: dict[str, int]) -> str | None:
    """The class of all cells. Bits count as numbers, and words for true and false as text, beside those."""
    total = sum(classes.values())
    for kind, also in (BIT, ""), (schema.BOOLEAN, ""), (schema.NUMBER, BIT), (schema.DATE, ""), (TEXT, schema.BOOLEAN):
        if classes.get(kind, 0) + classes.get(also, 0) == total:
            return kind
    return None


def _count_numbers(
    key: str, ascending: np.ndarray, series: pd.Series, distinct: int, is_first: bool
) -> Iterator[Count]:
    count = len(ascending)
    low, median, high = (float(ascending[int(level * count)]) for level in (0.25, 0.5, 0.75))
    # The centre is the mean of the clients' medians. A private run takes the median of their first digits instead.
    yield ["centre", key], count * median, count
    yield ["centred", key], count, count
    yield ["near", key, float(f"{median:.0e}")], count, count
    if count >= _ENOUGH and distinct >= 5 and low > 0:
        yield ["quartiles", key, *(round(STEPS_AN_OCTAVE * math.log2(x)) for x in (low, median, high))], 1, count
    if series.dtype.kind in "iuf" and count >= _ENOUGH and not (ascending % 1).any():
        # A file that is sorted by an amount rises too, but unevenly, and seldom in its first column.
        rising = series.is_monotonic_increasing and distinct == len(series)
        rising &= is_first or not np.ptp(np.diff(ascending))
        if rising or ascending[-1] - ascending[0] + 1 == distinct == count:
            yield ["serial", key], count, None
