"""A manifest: a CSV table with the columns `client_id`, `path` and optionally `site`, as spreadsheets save it."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from program_logic import errors
from program_logic.data import limits

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 100
_OPENING_BYTES = 2**16
_reader = functools.partial(csv.reader, skipinitialspace=True)


class Entry(NamedTuple):
    line: int
    client_id: str
    path: str
    site: str


def is_manifest(path: str, tables: bool = False) -> bool:
    """Tells a manifest from a single client. Only a name that could be either makes us look inside."""
    if not re.search(r"(?i)\.(csv|tsv|tab|txt)$|manifest[^/]*$", path):
        return False
    with open(path, "rb") as file:
        opening = file.read(_OPENING_BYTES).decode("utf-8-sig", errors="replace")
    if _find_header(opening):
        return True
    return not tables and path.lower().endswith((".csv", ".tsv")) and not looks_like_svmlight(opening)


def looks_like_svmlight(opening: str) -> bool:
    """For a file that is named as a table. A time of day has a colon too, but a header stands above it."""
    lines = (line.partition("#")[0] for line in opening.splitlines())
    first = next((line for line in lines if re.search(r"[^-+.,\d\s]", line)), "")
    return bool(re.match(r"[-+.,\deE\s]*(?:qid:|\d:[-+.\d])", first))


def read_manifest(path: str) -> list[Entry]:
    """The rows below the header, each with an id of its own and a path."""
    entries: dict[str, Entry] = {}
    for entry in _entries(path, _read_text(path)):
        where = f"{path}:{entry.line}"
        if not (entry.client_id and entry.path):
            raise errors.DataError(f"{where}: the row has no {'path' if entry.client_id else 'client_id'}")
        if "\0" in entry.path:
            raise errors.DataError(f"{where}: the path holds a NUL character")
        if (earlier := entries.setdefault(entry.client_id, entry)) is not entry:
            raise errors.DataError(f"{where}: the client_id {entry.client_id!r} is repeated from line {earlier.line}")
    return list(entries.values())


def _read_text(path: str) -> str:
    with open(path, "rb") as file:
        contents = file.read(limits.MAX_MANIFEST_BYTES + 1)
    if len(contents) > limits.MAX_MANIFEST_BYTES:
        raise errors.DataError(f"{path}: the manifest is over the limit of {limits.MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        return contents.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise errors.DataError(f"{path}:{line}: this is not UTF-8 text; save the manifest as CSV UTF-8") from None


def _entries(path: str, text: str) -> Iterator[Entry]:
    found = _find_header(text[:_OPENING_BYTES])
    if not found:
        raise errors.DataError(
            f"{path}:1: a CSV file is read as a manifest, and this one has no header with client_id and path. "
            "If it holds examples, name the label's header with `label_column`, or convert it to svmlight"
        )
    header_line, separator, header = found
    for name in ("client_id", "path", "site"):
        if header.count(name) > 1:
            raise errors.DataError(f"{path}:{header_line}: the header has two columns named {name}")
    reader = _reader(itertools.islice(io.StringIO(text, newline=""), header_line, None), delimiter=separator)
    try:
        for cells in reader:
            cells, line = [cell.strip() for cell in cells], header_line + reader.line_num
            row = dict(zip(header, cells, strict=False))
            entry = Entry(line, row.get("client_id", ""), row.get("path", ""), row.get("site", ""))
            is_note = not any(cells) or (cells[0].startswith("#") and not (entry.client_id and entry.path))
            if not is_note and _column_name(entry.client_id) != "client_id":  # Joined files repeat the header.
                yield entry
    except csv.Error as error:
        raise errors.DataError(f"{path}:{header_line + reader.line_num}: this is not valid CSV ({error})") from None


def _find_header(opening: str) -> tuple[int, str, list[str]] | None:
    """The header's line number, separator and column names."""
    lines = itertools.islice(io.StringIO(opening, newline=""), _MOST_TITLE_LINES)
    for (number, line), separator in itertools.product(enumerate(lines, 1), _SEPARATORS):
        names = [_column_name(cell) for cell in next(_reader([line], delimiter=separator))]
        if {"client_id", "path"} <= set(names):
            return number, separator, names
    return None


def _column_name(cell: str) -> str:
    return re.sub(r"^client[\s_-]*id$", "client_id", cell.strip().lstrip("\ufeff").lower())
