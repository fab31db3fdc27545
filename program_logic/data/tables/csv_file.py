"""A CSV or TSV file as a spreadsheet saves it. This finds its header and notation, and pandas parses the rest."""

import codecs
import collections
import csv
import io
import itertools
import math
import re
import statistics
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from program_logic.data import limits
from program_logic.data.tables import schema

_DELIMITERS = ",;\t|"
_OPENING_BYTES = 2**20
_TITLE_ROWS, _SAMPLE_ROWS, _SAMPLE_CELLS = 50, 200, 4000
# A number that can have this mark only as its decimal mark.
_DECIMAL = (
    r"(?m)^[^\w\n.,]*(?:[\d {1}]*{0}(?:\d\d?|\d{{4,}})|(?:0|\d{{4,}}|\d+{1}\d{{3}}){0}\d+)(?:[eE][-+]?\d+)?[^\w\n.,]*$"
)
_COMMA_NUMBER, _POINT_NUMBER = re.compile(_DECIMAL.format(",", r"\.")), re.compile(_DECIMAL.format(r"\.", ","))
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean", "summe", "gesamt", "totaal", "totale")
_FOOTER_ROWS, _LEAST_ADDENDS = 10, 10
NOT_UTF8 = "this is not UTF-8 text; save it as CSV UTF-8"
OPEN_QUOTE = "a quotation mark is never closed"

csv.field_size_limit(limits.MAX_LINE_BYTES)
warnings.filterwarnings("ignore", category=pd.errors.DtypeWarning, module=__name__)  # See `_of_one_type`.


class TableFault(Exception):
    """Why a file cannot be read. It quotes no cell. Line 0 is the file as a whole."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line, self.cause = int(line), cause

    def describe(self, path: str) -> str:
        return f"{path}:{self.line}: {self.cause}" if self.line else f"{path}: {self.cause}"


class Header(NamedTuple):
    """How a file begins."""

    delimiter: str
    names: list[str]  # Without outer spaces; "" for a column that has none.
    text: bytes  # As written.
    last_line: int
    sample: list[list[str]]  # The first rows.

    @property
    def keys(self) -> list[str]:
        return [schema.key(name) for name in self.names]

    def decimal_comma(self) -> bool | None:
        """What the first rows show; None if they show neither mark."""
        text = "\n".join(itertools.islice(itertools.chain(*self.sample), _SAMPLE_CELLS))
        commas = len(_COMMA_NUMBER.findall(text)) if "," in text else 0
        if not commas:
            return False if _POINT_NUMBER.search(text) else None
        points = len(_POINT_NUMBER.findall(text))
        return commas > points and not (points and self.delimiter == ",")


class Chunk(NamedTuple):
    """Some rows: a series for each named column, by its key, and each row's first line."""

    columns: dict[str, pd.Series]
    lines: np.ndarray

    def texts(self, key: str) -> np.ndarray:
        """A column that was read as text, with "" where it is missing or the file lacks it."""
        return self.columns[key].fillna("").to_numpy() if key in self.columns else np.full(len(self.lines), "", object)

    def where(self, kept: np.ndarray) -> "Chunk":
        if kept.all():
            return self
        return Chunk({key: series[kept] for key, series in self.columns.items()}, self.lines[kept])


def read_header(stream: BinaryIO, wanted: Sequence[str]) -> tuple[Header, BinaryIO]:
    """Finds the header below any title, and gives the stream of the rows after it.

    The header is the row with most of the `wanted` names. If none is wanted, it is the first that is about full.
    """
    opening = stream.read(_OPENING_BYTES)
    if opening.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # Excel's "Unicode Text", and PowerShell.
        stream = codecs.EncodedFile(io.BufferedReader(_Prefixed(opening, stream)), "utf-8", "utf-16", "replace")
        opening = stream.read(_OPENING_BYTES)
    lines = opening.splitlines(keepends=True)[: 4 * (_TITLE_ROWS + _SAMPLE_ROWS)]
    if b"\0" in opening[:16]:
        raise TableFault(1, "this is a workbook, not CSV; save it as CSV UTF-8" if opening[:2] == b"PK" else NOT_UTF8)
    texts = [line.decode("utf-8-sig" if at == 0 else "utf-8", "replace") for at, line in enumerate(lines)]
    keys, top = {schema.key(name) for name in wanted}, "".join(texts[:_TITLE_ROWS])
    delimiters = [mark for mark in _DELIMITERS if mark in top] or [","]
    found = ((*each, mark) for mark in delimiters for each in _candidates(texts, mark, keys))
    best = max(found, key=lambda each: each[0], default=None)
    if not best:
        raise _no_header(texts, wanted)
    _, first, last, cells, delimiter = best
    if "\ufffd" in "".join(cells):
        raise TableFault(first, NOT_UTF8)
    if len(cells) > limits.MAX_TABLE_COLUMNS:
        raise TableFault(first, f"the header has more than the limit of {limits.MAX_TABLE_COLUMNS:,} columns")
    sample = [cells for *_, cells in itertools.islice(records(texts[last:], delimiter), _SAMPLE_ROWS)]
    names = [" ".join(name.replace("\ufeff", "").split()) for name in cells]
    header = Header(delimiter, names, b"".join(lines[first - 1 : last]), last, sample)
    for key, count in collections.Counter(filter(None, header.keys)).items():
        if count > 1:
            raise TableFault(first, f"the header has two columns named {names[header.keys.index(key)]}")
    return header, io.BufferedReader(_Prefixed(opening[sum(map(len, lines[:last])) :], stream))


def records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's first line, last line and cells."""
    reader, last = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            yield last + 1, (last := reader.line_num), cells
    except csv.Error:
        raise TableFault(last + 1, f"a cell is longer than the limit of {limits.MAX_LINE_BYTES >> 20} MiB") from None


def read_chunks(
    header: Header, rows: Any, as_text: Collection[str] = (), as_written: Collection[str] = (), size: int = 2**31
) -> Iterator[Chunk]:
    """The rows, `size` at a time. Empty rows, repeated headers, and totals and notes at the end are left out.

    A column is numbers if all its cells are plain ones, and otherwise text. Missing cells are NaN.

    Args:
      header: From `read_header`.
      rows: From `read_header`.
      as_text: The keys of columns that are to be text in any case.
      as_written: The same, and `NA` and the like stay as they are.
      size: The most rows in a chunk.

    Raises:
      TableFault: For a row with too many cells, an open quotation mark, or text that is not UTF-8.
    """
    keys, line = header.keys, header.last_line + 1
    # Cells past the header's are read too. If they are not empty, a delimiter has split a cell.
    places = range(max(len(cells) for cells in [keys, *header.sample]) + 1)
    mark = "," if header.decimal_comma() else "."
    missing = [spelling for text in schema.MISSING for spelling in {text, text.lower()}]
    plain = [at for at, key in enumerate(keys) if key not in as_written]
    try:
        with pd.read_csv(
            rows,
            sep=header.delimiter,
            decimal=mark,
            header=None,
            names=places,
            dtype={at: object for at, key in enumerate(keys) if key in as_text or key in as_written},
            na_values={at: missing if at in plain else [""] for at in places} if as_written else missing,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            encoding_errors="replace",
            chunksize=size,
        ) as reader:
            for frame in reader:
                series = [_of_one_type(column, mark) for _, column in frame.items()]
                lines, line = _lines(series if rows.raw.unusual else [], len(frame), line, header)
                for column in series[len(keys) :]:
                    refuse(column.notna().to_numpy(), lines, too_many_cells(header))
                chunk = Chunk({key: column for key, column in zip(keys, series, strict=False) if key}, lines)
                yield chunk.where(~_not_data(series[: len(keys)], keys, last=len(frame) < size))
    except pd.errors.ParserError as error:
        # Its numbers count rows, so line ends inside this chunk's cells are not among them.
        found = re.search(r"fields in line (\d+)|string starting at row (\d+)", str(error))
        if not found:
            raise TableFault(0, "this is not valid CSV") from None
        row = int(found[1] or int(found[2]) + 1)
        raise TableFault(header.last_line + row, too_many_cells(header) if found[1] else OPEN_QUOTE) from None


def _candidates(texts: list[str], delimiter: str, keys: set[str]) -> Iterator[tuple[tuple, int, int, list[str]]]:
    """The rows that could be the header, each with a score and its first and last line."""
    rows = [row for row in itertools.islice(records(texts, delimiter), _TITLE_ROWS) if any(row[2])]
    usual = statistics.mode(len(cells) for *_, cells in rows) if rows else 0
    fullest = 0
    for first, last, cells in rows:
        filled = sum(map(bool, cells))
        hits = _count_names(cells, keys) if keys else filled >= max(usual - 1, min(usual, 2))
        # Below a row that is as full lies data. Were that taken for the header, its cells would leave the site.
        if hits and fullest < max(filled - (filled > 3), 2):
            yield (hits, len(cells) == usual, filled if keys else usual), first, last, cells
        fullest = max(fullest, filled)


def _count_names(cells: list[str], keys: set[str]) -> int:
    if (
        len(keys) == 1
        and (word := next(iter(keys)).partition(" ")[0]).isascii()
        and word not in "".join(cells).casefold()
    ):
        return 0
    return len(keys.intersection(map(schema.key, cells)))


def _no_header(texts: list[str], wanted: Sequence[str]) -> TableFault:
    if not wanted or not any(text.strip() for text in texts):
        return TableFault(0, "the file is empty: it has not even a header")
    if len(wanted) > 1:
        return TableFault(1, "no header has any of the model's columns")
    if any("\ufffd" in text for text in texts[:_TITLE_ROWS]) and not wanted[0].isascii():
        return TableFault(1, NOT_UTF8)
    return TableFault(1, f"no header has a column named {wanted[0]}")


def too_many_cells(header: Header) -> str:
    return f"the row has more cells than the header; put a cell that holds {header.delimiter!r} in quotation marks"


def _of_one_type(column: pd.Series, decimal_mark: str) -> pd.Series:
    """pandas infers a type for each block of rows. If some blocks are text, the others' values become text again."""
    if column.dtype != object or pd.api.types.infer_dtype(column) in ("string", "empty"):
        return column
    return column.map(lambda x: x if isinstance(x, str) else str(x).replace(".", decimal_mark), na_action="ignore")


def _lines(series: list[pd.Series], count: int, first: int, header: Header) -> tuple[np.ndarray, int]:
    """Each row's first line, and the line after the last row. It also checks the encoding and the quotation marks."""
    heights, garbled, swallowing = np.ones(count, np.int64), np.zeros(count, bool), np.zeros(count, bool)
    for column in series:
        if column.dtype == object:
            text = "".join(map(str, column.to_numpy()))
            if "\n" in text or "\r" in text:
                breaks = column.astype(str).str.count(r"\r\n?|\n").to_numpy()
                heights += breaks
                swallowing[breaks > 2] |= np.array([_holds_rows(cell, header) for cell in column[breaks > 2]], bool)
            if "\ufffd" in text:
                garbled |= column.astype(str).str.contains("\ufffd").to_numpy()
    lines = first + np.cumsum(heights) - heights
    refuse(garbled, lines, NOT_UTF8)
    refuse(swallowing, lines, f"{OPEN_QUOTE} in this row, and takes in the rows after it")
    return lines, first + int(heights.sum())


def _holds_rows(cell: str, header: Header) -> bool:
    marks = len(header.names) - 1
    return marks > 2 and all(line.count(header.delimiter) == marks for line in re.split(r"\r\n?|\n", cell)[1:-1])


def _not_data(series: list[pd.Series], keys: list[str], last: bool) -> np.ndarray:
    """bool[rows]: empty rows, the headers of joined files, and the footer of the `last` chunk."""
    empty = np.arange(len(series[0]))
    for column in series:
        empty = empty[pd.isna(column.to_numpy()[empty])]
    found = np.zeros(len(series[0]), bool)
    found[empty] = True
    named = [(column.to_numpy(), key) for column, key in zip(series, keys, strict=True) if key]
    if all(values.dtype == object for values, _ in named):
        repeated = np.flatnonzero(~found)
        for values, key in named:
            codes, texts = pd.factorize(values[repeated])
            repeated = repeated[np.isin(codes, [at for at, text in enumerate(texts) if schema.key(str(text)) == key])]
        found[repeated] = True
    if last:
        found[list(_footer([column.to_numpy() for column in series], found))] = True
    return found


def _footer(columns: list[np.ndarray], empty: np.ndarray) -> Iterator[int]:
    """From the end: rows of totals, known by their word or by adding up, and notes below an empty row."""
    notes: list[int] = []
    for row in np.flatnonzero(~empty)[:0:-1][:_FOOTER_ROWS]:
        filled = [values for values in columns if pd.notna(values[row])]
        word = filled[0][row]
        stands_alone = isinstance(word, str) and (filled[0] == word).sum() == 1
        if (stands_alone and word.strip(" :").lower() in _TOTALS) or any(_adds_up(each[: row + 1]) for each in filled):
            yield from (row, *notes)
        elif stands_alone and len(filled) == 1 and len(columns) > 2:
            notes.append(row)
            yield from notes if empty[row - 1] else ()
        else:
            return


def _adds_up(values: np.ndarray) -> bool:
    """Whether the last value is the sum of the others. Among many of one sign, that is no accident."""
    if values.dtype.kind not in "iuf" or (values[:-1] >= values[-1]).any() or (values < 0).any():
        return False
    addends = values[:-1][values[:-1] > 0]
    return len(addends) >= _LEAST_ADDENDS and math.isclose(addends.sum(dtype=float), values[-1], rel_tol=1e-6)


def refuse(bad: np.ndarray, lines: np.ndarray, cause: str) -> None:
    if bad.any():
        raise TableFault(lines[bad.argmax()], cause)


class _Prefixed(io.RawIOBase):
    """A stream with what was read of it put back. A pipe cannot seek.

    Attributes:
      unusual: Whether it has given a quotation mark or more than ASCII, without which no cell needs a closer look.
    """

    def __init__(self, opening: bytes, rest: BinaryIO) -> None:
        self._opening, self._rest = io.BytesIO(opening), rest
        self.unusual = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (data := self._opening.read(len(buffer))):
            self._opening = io.BytesIO(self._rest.read(len(buffer)))  # A recoded stream gives more than is asked.
            data = self._opening.read(len(buffer))
        self.unusual |= b'"' in data or not data.isascii()
        buffer[: len(data)] = data
        return len(data)
