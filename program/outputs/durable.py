"""Writes that a kill, a power cut or a full disk leaves whole or absent. Imports no TensorFlow."""

import contextlib
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterator
from typing import BinaryIO

from program_logic import errors

StrPath = str | os.PathLike[str]
_TEMPORARY = ".fedlight-partial"


class WriteError(errors.UserError):
    """The disk is full or read-only, or the path cannot be written for another reason."""


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turns an `OSError`, which often names no file, into a `WriteError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def replacing_path(path: StrPath) -> Iterator[pathlib.Path]:
    """A name for a new file, which becomes `path` if the block ends well."""
    with _staging(path) as temporary:
        yield temporary
        sync(temporary)
        rename(temporary, path)


@contextlib.contextmanager
def replacing_file(path: StrPath, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A stream whose content becomes `path` if the block ends well. `mode` holds from the first byte."""
    with (
        replacing_path(path) as temporary,
        open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream,
    ):
        yield stream


@contextlib.contextmanager
def replacing_folder(path: StrPath) -> Iterator[pathlib.Path]:
    """An empty folder that becomes `path` if the block ends well."""
    with _staging(path) as temporary, _staging(path) as old:
        temporary.mkdir()
        yield temporary
        for entry in (*temporary.rglob("*"), temporary):
            sync(entry)
        if os.path.lexists(path):  # A rename cannot replace a folder that holds files.
            os.replace(path, old)
        rename(temporary, path)


@contextlib.contextmanager
def updating_folder(path: StrPath) -> Iterator[pathlib.Path]:
    """Like `replacing_folder`, but what the old folder holds under other names moves into the new one."""
    folder = pathlib.Path(path)
    old = folder.with_name(f".{folder.name}.previous")  # No leftover: after a kill, the next update empties it.
    with replacing_folder(folder) as temporary:
        yield temporary
        if folder.is_dir() and not folder.is_symlink():
            _move_missing(old, folder)
            rename(folder, old)
    _move_missing(old, folder)


def _move_missing(old: pathlib.Path, new: pathlib.Path) -> None:
    """Moves into `new` whatever only `old` has, at any depth, and removes `old`."""
    if old.is_dir() and not old.is_symlink():
        for entry in sorted(old.iterdir()):
            if os.path.lexists(new / entry.name):
                _move_missing(entry, new / entry.name)
            else:
                rename(entry, new / entry.name)
    remove(old)


def write_file(path: StrPath, content: bytes, mode: int = 0o666) -> None:
    with replacing_file(path, mode) as stream:
        stream.write(content)


def make_folder(path: StrPath, mode: int = 0o777) -> None:
    """Makes `path` and its parents where they are missing. `mode` is for `path` alone."""
    folder = pathlib.Path(path)
    if not folder.is_dir():
        make_folder(folder.parent)
        with writing(folder):
            folder.mkdir(mode, exist_ok=True)
            sync(folder.parent)


def rename(source: StrPath, target: StrPath) -> None:
    with writing(target):
        os.replace(source, target)
        sync(pathlib.Path(target).parent)


def remove(path: StrPath) -> None:
    """Removes a file or a folder, if it is there."""
    entry = pathlib.Path(path)
    with writing(entry):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif os.path.lexists(entry):
            entry.unlink()


def sync(path: StrPath) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def clear_leftovers(folder: StrPath) -> None:
    """Removes what killed writes left in `folder`. No other process may be writing there."""
    for entry in pathlib.Path(folder).glob(f".*{_TEMPORARY}"):
        remove(entry)


@contextlib.contextmanager
def _staging(path: StrPath) -> Iterator[pathlib.Path]:
    """An unused hidden name beside `path`; whatever has that name at the end is removed."""
    temporary = pathlib.Path(path).with_name(f".{secrets.token_hex(8)}{_TEMPORARY}")
    try:
        with writing(path):
            yield temporary
    finally:
        remove(temporary)
