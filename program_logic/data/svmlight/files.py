"""A client's file as text: in a graph, for TFF's worker, or in this process. First bytes tell an archive."""

import bz2
import contextlib
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

import tensorflow as tf

from program_logic import errors
from program_logic.data import limits
from program_logic.data.faults import Fault

T = TypeVar("T")
_Outcome = tuple[tf.Tensor | str, tf.Tensor | str]  # (contents, cause)

_GZIP, _BZIP2, _XZ = b"\x1f\x8b", b"BZh", b"\xfd7z"
_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {_GZIP: gzip.open, _BZIP2: bz2.open, _XZ: lzma.open}
_ARCHIVE_NAME = r"(?s).*\.(?:gz|bz2|xz)"
_MOST_DEFLATE_RATIO = 1032
_END_MARK = b"the end of the archive"

_DAMAGED = "the archive is truncated or damaged"
_UNREADABLE = "the file is missing or cannot be read"
_NOT_IN_GRAPH = (
    "a TFF worker cannot unpack bzip2 or xz; unpack the file, repack it with gzip, or use `runtime=embedded`"
)


class _Unreadable(errors.DataError):
    def __init__(self, path: str, cause: str):
        super().__init__(f"{path}: {cause}")
        self.cause = cause


@contextlib.contextmanager
def open_stream(path: str) -> Iterator[BinaryIO]:
    """The text of a plain, gzip, bzip2 or xz file of any size. Reading a damaged archive raises `DataError`."""
    with open(path, "rb") as file:
        opening = file.peek(3)
        if not opening and re.fullmatch(_ARCHIVE_NAME, os.fsdecode(path)):
            raise _Unreadable(path, _DAMAGED)
        opener = next((_OPENERS[magic] for magic in _OPENERS if opening.startswith(magic)), contextlib.nullcontext)
        try:
            with opener(file) as stream:
                yield stream
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None):  # From the system, not from a decompressor.
                raise
            raise _Unreadable(path, _DAMAGED) from None


def read_in_process(path: str) -> tuple[bytes, str]:
    """A client's text and "", or no text and the cause."""
    chunks, total = [], 0
    try:
        size = os.stat(path).st_size
        if size > limits.MAX_FILE_BYTES:
            return b"", limits.FILE_TOO_LARGE
        with open_stream(path) as stream:
            while chunk := stream.read(max(size, 2**16)):  # A plain file is one chunk, which joining does not copy.
                chunks.append(chunk)
                if (total := total + len(chunk)) > limits.MAX_FILE_BYTES:
                    return b"", limits.FILE_TOO_LARGE
    except _Unreadable as error:
        return b"", error.cause
    except OSError as error:
        return b"", f"{_UNREADABLE} ({error.strerror})"
    return b"".join(chunks), ""


def read_file(path: tf.Tensor) -> tuple[tf.Tensor, Fault]:
    """A client's text, string[], read by TensorFlow ops; or "" and a fault."""
    path = tf.convert_to_tensor(path, tf.string)
    stored, cause = _attempt(lambda: _read(path), otherwise=("", _UNREADABLE))
    magic = tf.strings.substr(stored, 0, 3)
    contents, cause = tf.cond(
        tf.equal(tf.strings.substr(magic, 0, 2), _GZIP),
        lambda: _unpack(path, stored),
        lambda: _refuse_other_archives(path, stored, magic, cause),
    )
    return contents, Fault(tf.constant(0, tf.int64), cause)


def _attempt(action: Callable[[], T], otherwise: T) -> T:
    """A graph has no try statement, but a dataset can drop an element whose making failed."""
    tried = tf.data.Dataset.range(1).map(tf.autograph.experimental.do_not_convert(lambda _: action())).ignore_errors()
    return _first(tried, otherwise)


def _first(dataset: tf.data.Dataset, otherwise: T) -> T:
    return dataset.concatenate(tf.data.Dataset.from_tensors(otherwise)).take(1).get_single_element()


def _has_a_byte(path: tf.Tensor, **where: Any) -> tf.Tensor:
    """No op tells a file's size, but a reader of records can say whether anything is left after skipping."""
    return tf.not_equal(_first(tf.data.FixedLengthRecordDataset(path, record_bytes=1, **where), ""), "")


def _read(path: tf.Tensor) -> _Outcome:
    too_large = _has_a_byte(path, footer_bytes=limits.MAX_FILE_BYTES, buffer_size=1)
    return tf.cond(too_large, lambda: ("", limits.FILE_TOO_LARGE), lambda: (tf.io.read_file(path), ""))


def _refuse_other_archives(path: tf.Tensor, stored: tf.Tensor, magic: tf.Tensor, cause: tf.Tensor) -> _Outcome:
    emptied = tf.equal(magic + cause, "") & tf.strings.regex_full_match(path, _ARCHIVE_NAME)
    return tf.cond(
        tf.reduce_any(tf.equal(magic, [_BZIP2, _XZ])),
        lambda: ("", _NOT_IN_GRAPH),
        lambda: (stored, tf.where(emptied, _DAMAGED, cause)),
    )


def _unpack(path: tf.Tensor, packed: tf.Tensor) -> _Outcome:
    """`decode_compressed` has no bound on its output, so an archive that could be too large is streamed first."""
    too_large = tf.cond(
        tf.strings.length(packed) > limits.MAX_FILE_BYTES // _MOST_DEFLATE_RATIO,
        lambda: _attempt(lambda: _has_a_byte(path, header_bytes=limits.MAX_FILE_BYTES, compression_type="GZIP"), False),
        lambda: False,
    )
    return tf.cond(too_large, lambda: ("", limits.FILE_TOO_LARGE), lambda: _inflate(packed))


def _inflate(packed: tf.Tensor) -> _Outcome:
    """`decode_compressed` takes a truncated archive for a shorter one, so we append a member and see if it comes out.

    It also stops at an empty member once its 256 KiB of input buffer hold all that is left. So ours has a longer name.
    """
    member = gzip.compress(_END_MARK, mtime=0)
    header, body = member[:3] + bytes([gzip.FNAME]) + member[4:10], member[10:]
    name = tf.strings.reduce_join(tf.fill([257], "x" * 1024))
    marked = tf.strings.join([packed, header, name, b"\0" + body])
    text = _attempt(lambda: tf.io.decode_compressed(marked, "GZIP"), otherwise="")
    length = tf.maximum(tf.strings.length(text) - len(_END_MARK), 0)
    cause = tf.where(tf.equal(tf.strings.substr(text, length, -1), _END_MARK), "", _DAMAGED)
    cause = tf.where(length > limits.MAX_FILE_BYTES, limits.FILE_TOO_LARGE, cause)
    return tf.strings.substr(text, 0, tf.where(tf.equal(cause, ""), length, 0)), cause
