"""A column's cells as numbers. Where a spelling has two readings, the rest of the file decides, or it is a fault."""

import collections
import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from program_logic.data.tables import cells, csv_file, schema
from program_logic.data.tables.csv_file import Chunk, refuse

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_LONG_YEAR = re.compile(r"\d{4}").search
_DAYS_TO_1950, _DAYS_TO_2030 = -7305, 21915
_FROM_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_LARGEST = float(np.finfo(np.float32).max)
_MANY = 1000  # Distinct values, past which pandas reads dates faster than `cells.days`.
_ADVICE = "mend it, list it in `missing_values`, or name the column in `categorical_columns` or `ignore_columns`"
_FEW, _MOST_KNOWN, _LONGEST_KNOWN = 256, 2**14, 100
_known: dict[Callable, dict[str, Any]] = collections.defaultdict(dict)


class Distinct(NamedTuple):
    """A column as its distinct `texts`, and for each row a place in them, or -1 where the cell is empty."""

    codes: np.ndarray
    texts: np.ndarray

    def spread(self, values: np.ndarray, absent: Any = np.nan) -> np.ndarray:
        """A value for each row, from one for each text."""
        return np.append(values, absent)[self.codes]


def distinct(series: pd.Series) -> Distinct:
    codes, found = pd.factorize(series.to_numpy())
    if found.dtype.kind == "f":
        return Distinct(codes, np.array([repr(number).removesuffix(".0") for number in found.tolist()], object))
    texts = found if found.dtype == object else found.astype(str).astype(object)
    if not "".join(texts).isascii():
        texts = np.array([unicodedata.normalize("NFC", text) for text in texts], object)
    return Distinct(codes, texts)


def apply(function: Callable, texts: np.ndarray) -> np.ndarray:
    """One of the functions of `cells`, as a graph that is traced once."""
    if not 0 < len(texts) <= _FEW:
        return _traced(function)(tf.constant(texts, tf.string)).numpy()
    # A call costs a small client more than all else, and most of its values have come up in the clients before it.
    known = _known[function]
    results = [known.get(text) for text in texts]
    if any(result is None for result in results):
        if len(known) > _MOST_KNOWN:
            known.clear()
        found = _traced(function)(tf.constant(texts, tf.string)).numpy()
        known.update(
            (text, result) for text, result in zip(texts, found.T.copy(), strict=True) if len(text) <= _LONGEST_KNOWN
        )
        return found
    return np.array(results, object if isinstance(results[0], bytes) else None).T


@functools.cache
def _traced(function: Callable) -> Callable:
    graph = tf.function(function, autograph=False)
    return graph.get_concrete_function(tf.TensorSpec([None], tf.string))


@functools.lru_cache(maxsize=2**14)
def _places(values: tuple[str, ...]) -> dict[bytes, int]:
    return {key: place for place, key in enumerate(apply(cells.keys, np.array(values, object)))}


class Values:
    """Reads the columns of one file's chunks, and remembers what earlier chunks showed of its notation."""

    def __init__(self, header: csv_file.Header, missing_values: Sequence[str]) -> None:
        self.header, self.missing_values = header, tuple(missing_values)
        self._missing_keys = _places(schema.MISSING + self.missing_values)
        self._missing_numbers = cells.missing_numbers(missing_values)
        self._second_reading: dict[str, bool] = {}

    def of(self, chunk: Chunk, column: schema.Column) -> np.ndarray:
        """float64[rows]: NaN where missing; for a category, its place, or their count if it has none.

        Raises:
          TableFault: For a cell that is not of the column's kind, or has two readings.
        """
        series = chunk.columns.get(schema.key(column.name))
        if series is None:
            return np.full(len(chunk.lines), np.nan)
        if column.kind == schema.NUMBER and series.dtype.kind in "iuf":
            found = series.to_numpy(np.float64)
        elif column.kind == schema.CATEGORY:
            each, known = distinct(series), _places(column.categories)
            places = [
                known.get(key, np.nan if key in self._missing_keys else len(known))
                for key in apply(cells.keys, each.texts)
            ]
            return each.spread(np.array(places, np.float64))
        else:
            found = self._parse(distinct(series), column, chunk.lines)
        found = self.without_missing(found) if column.kind == schema.NUMBER else found
        refuse(np.abs(found) > _LARGEST, chunk.lines, f"the column {column.name} holds a number too large for float32")
        return found

    def without_missing(self, numbers: np.ndarray) -> np.ndarray:
        return np.where(np.isin(numbers, self._missing_numbers), np.nan, numbers) if self._missing_numbers else numbers

    def missing(self, keys: np.ndarray) -> np.ndarray:
        """bool: which of these `cells.keys` mean a missing cell."""
        return np.array([key in self._missing_keys for key in keys], bool)

    def readings(self, kind: str, texts: np.ndarray) -> np.ndarray:
        """float64[2, n]: as `cells.numbers` or `cells.days` gives them."""
        if not "".join(texts).isascii():
            texts = np.array([text.translate(_FROM_FULL_WIDTH) for text in texts], object)
        if kind == schema.BOOLEAN:
            return np.tile(apply(cells.booleans, texts), (2, 1))
        if kind == schema.DATE and len(texts) > _MANY and _ISO_DATE.match(texts[0]):
            times = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
            if not times.hasnans:
                return np.tile(times.asi8 / 86400e9, (2, 1))
        return apply(cells.numbers if kind == schema.NUMBER else cells.days, texts)

    def choose(self, column: schema.Column, texts: np.ndarray, readings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The reading of each text, and bool[n] for those whose two readings nothing decides between."""
        first, second = ~np.isnan(readings)
        shown = {side for side, only in ((False, first & ~second), (True, second & ~first)) if only.any()}
        if len(shown) == 1:
            self._second_reading[column.name] = next(iter(shown))
        choice = self._second_reading.get(column.name) if len(shown) < 2 else None
        open_ = first & second & (readings[0] != readings[1])
        if choice is None and not shown and open_.any():
            choice = column.day_first if column.kind == schema.DATE else self._decimal_comma(texts[open_])
        return np.where(second & (~first | bool(choice)), readings[1], readings[0]), open_ & (choice is None)

    def day_first(self, name: str) -> bool | None:
        """What the dates of a column have shown so far."""
        return self._second_reading.get(name)

    def _decimal_comma(self, texts: np.ndarray) -> bool | None:
        """For a column of nothing but numbers such as 1,234 and 1.234."""
        if (shown := self.header.decimal_comma()) is not None:
            return shown
        if not any("," in text for text in texts) or self.header.delimiter == ",":
            return False
        return True if self.header.delimiter == ";" else None

    def _parse(self, each: Distinct, column: schema.Column, lines: np.ndarray) -> np.ndarray:
        readings = self.readings(column.kind, each.texts)
        # A missing value may be a number or a date too, such as 1900-01-01.
        suspects = np.flatnonzero(np.isnan(readings).all(axis=0) | bool(self.missing_values))
        missing = np.zeros(len(each.texts), bool)
        missing[suspects] = self.missing(apply(cells.keys, each.texts[suspects])) if len(suspects) else False
        found, ambiguous = self.choose(column, each.texts, np.where(missing, np.nan, readings))
        wrong = f"the column {column.name} is not {schema.WORDS[column.kind]} here, as it is in other rows or files"
        refuse(each.spread(np.isnan(found) & ~missing, False), lines, f"{wrong}; {_ADVICE}")
        cause = (
            "a date whose day and month could be either way round; write dates as 2024-12-31"
            if column.kind == schema.DATE
            else "a number whose comma or point could mark decimals or thousands; save it without thousands marks"
        )
        refuse(each.spread(ambiguous, False), lines, f"the column {column.name} holds {cause}")
        if column.kind == schema.DATE and (found < _DAYS_TO_1950).any():  # As dates of birth, where 35 is not 2035.
            late = [day >= _DAYS_TO_2030 and not _LONG_YEAR(text) for day, text in zip(found, each.texts, strict=True)]
            cause = "a year of two digits that could be in either century; write dates as 2024-12-31"
            refuse(each.spread(np.array(late), False), lines, f"the column {column.name} holds {cause}")
        return each.spread(found)
