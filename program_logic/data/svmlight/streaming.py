"""The rows of a file of any size, as written, a batch at a time. `decoding.decode_lines` decodes a batch."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from program_logic import errors
from program_logic.data import limits
from program_logic.data.svmlight import files, grammar

_BATCH_BYTES = 2**20
_BLANK_LINE = re.compile(grammar.BLANK_LINE.replace(r"\C", ".").encode() + rb"[\r\n]*")
_COUNT_HEADER = re.compile(grammar.COUNT_HEADER.encode() + rb"[\r\n]*")


class Batch(NamedTuple):
    """Some rows, never none. Blank lines, comment lines and a count header are not rows."""

    lines: list[bytes]  # With their line ends.
    numbers: list[int]  # Counted from 1, as an editor shows them.


def row_batches(path: str) -> Iterator[Batch]:
    """Every row of a plain or packed file, in order. Raises `DataError`, for a wrong count header at the very end."""
    declared, rows, line_count = None, 0, 0
    for first, lines in _line_batches(path):
        if first == 1 and (header := _COUNT_HEADER.fullmatch(lines[0])):
            declared, lines[0] = int(header[1]), b""
        numbers = [number for number, line in enumerate(lines, first) if not _BLANK_LINE.fullmatch(line)]
        rows, line_count = rows + len(numbers), line_count + len(lines)
        if numbers:
            yield Batch([lines[number - first] for number in numbers], numbers)
    if declared is not None and not rows <= declared < line_count:
        raise errors.DataError(f"{path}:1: {grammar.WRONG_COUNT}")


def _line_batches(path: str) -> Iterator[tuple[int, list[bytes]]]:
    """Whole lines, and the number of the first."""
    first, last = 1, b""
    with files.open_stream(path) as stream:
        while chunk := stream.read(_BATCH_BYTES):
            # The last line waits for the next chunk, which may hold the rest of it, if only the LF of a CRLF.
            *lines, last = (last + chunk).splitlines(keepends=True)
            if lines:
                yield first, lines
            first += len(lines)
            if len(last) > limits.MAX_LINE_BYTES:
                raise errors.DataError(f"{path}:{first}: {limits.LINE_TOO_LONG}")
    if last:
        yield first, [last]
