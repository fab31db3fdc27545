"""A client's files as text: in this process, or in a graph for TFF's own runtimes. First bytes tell an archive."""

import bz2
import contextlib
import functools
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple, TypeVar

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

# Where the side files of `x.svm.gz` may be, as (what to replace at its end, with what): `x.svm.gz.query`,
# `x.svm.query`, `x.svm.query.gz` and `x.query`. The first that exists holds.
_PACKING = r"(\.gz|\.bz2|\.xz|)$"
_SIDE_NAMES = [(_PACKING, r"\1{}"), (_PACKING, "{}"), (_PACKING, r"{}\1"), (r"\.[^./]*" + _PACKING, "{}")]
_SIDE_ENDINGS = [".query", ".group"], [".weight"]


class Texts(NamedTuple):
    """What `packing.pack_client` takes: each is bytes, or a string tensor."""

    contents: Any
    cause: Any  # Why the client cannot be read, or "".
    groups: Any  # The text of its `.query` or `.group` file, or "".
    weights: Any  # The text of its `.weight` file, or "".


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


def side_files(path: str) -> tuple[str | None, ...]:
    """The paths of the file of query sizes and of the file of weights that go with `path`; None where there is none."""
    return tuple(next(filter(os.path.lexists, side_file_names(path, endings)), None) for endings in _SIDE_ENDINGS)


def side_file_names(path: str, endings: list[str]) -> list[str]:
    """The paths that a side file of `path` with one of these endings may have."""
    names = (re.sub(old, new.format(ending), path, count=1) for old, new in _SIDE_NAMES for ending in endings)
    return [name for name in dict.fromkeys(names) if name != path]


def client_files(path: str) -> list[str]:
    """Every file that `read_client` opens."""
    return [path, *filter(None, side_files(path))]


def version(path: str) -> tuple[object, ...] | None:
    """A value that changes when any of a client's files does. It opens none of them."""
    try:
        found = _files_while(path, os.stat(path.rpartition("/")[0] + "/." if "/" in path else ".").st_mtime_ns)
        return tuple([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, found)])
    except OSError:
        return None


@functools.lru_cache(maxsize=2**17)
def _files_while(path: str, folder_mtime: int) -> list[str]:
    """Every round asks for its clients' versions, and looking for side files costs more than a small client's step."""
    return client_files(path)


def read_client(path: str) -> Texts:
    """A client's text and that of its side files, read in this process."""
    contents, cause = read_in_process(path)
    sides = [read_in_process(side) if side else (b"", "") for side in side_files(path)]
    cause = cause or next((f"its side file: {why}" for _, why in sides if why), "")
    return Texts(contents, cause.encode(), *(text for text, _ in sides))


def read_client_in_graph(path: tf.Tensor) -> Texts:
    """`read_client` in TensorFlow ops. They cannot unpack a side file, or tell an unreadable one from none."""
    contents, fault = read_file(path)
    read = tf.autograph.experimental.do_not_convert(lambda name: tf.io.read_file(name))

    def first_of(endings: list[str]) -> tf.Tensor:
        rules = [(old, new.format(ending)) for old, new in _SIDE_NAMES for ending in endings]
        names = tf.stack([tf.strings.regex_replace(path, *rule, replace_global=False) for rule in rules])
        names = tf.gather_nd(names, tf.where(tf.not_equal(names, path)))
        return _first(tf.data.Dataset.from_tensor_slices(names).map(read).ignore_errors(), "")

    return Texts(contents, fault.cause, *map(first_of, _SIDE_ENDINGS))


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
