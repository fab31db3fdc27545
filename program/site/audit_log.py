"""A site's record of every request: JSON lines, each with the hash of the line before. No TensorFlow.

A chain cannot show that its end was cut off, so the file `LOG.head` names the newest line.
"""

import collections
import datetime
import errno
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from program_logic import errors

_LONGEST_LINE = 4096


class Entry(NamedTuple):
    """What is recorded of a request, besides the time. None of it is data."""

    caller: str
    job: str | None = None  # A hash of the job, or of a computation that is not fedlight's own.
    step: str | None = None
    rows: int | None = None
    bytes: int = 0
    decision: str = "allowed"  # Or "refused" or "failed".
    rule: str | None = None
    sites: int | None = None  # For a masked sum, the fewest sites that it can be read among.


class _Head(NamedTuple):
    lines: int = 0
    size: int = 0
    hash: str = "0" * 64

    def after(self, line: bytes) -> "_Head":
        return _Head(self.lines + 1, self.size + len(line), hashlib.sha256(line).hexdigest())


def append(path: Path, entry: Entry | None) -> None:
    """Adds a line, and returns once it is on the disk. Several threads and workers may share a log.

    Args:
      path: The log. To start a new one, move it away together with its head.
      entry: None only checks that a line could be added.

    Raises:
      OSError: If the line could not be written.
      UserError: If the log is shorter than its head says.
    """
    with open(path, "a+b", buffering=0, opener=_private) as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        head = _read_head(path)
        if os.fstat(log.fileno()).st_size < head.size:
            raise errors.UserError(f"{path} has lost lines. To start a new log, move it and {path.name}.head away.")
        with open(path, "rb") as unrecorded:  # A crash can come between a line and its head, or inside a line.
            unrecorded.seek(head.size)
            for line in unrecorded:
                if not line.endswith(b"\n"):
                    log.truncate(head.size)  # Nothing was sent for it.
                    break
                head = head.after(line)
        if entry:
            time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
            line = json.dumps({"time": time, **entry._asdict(), "previous": head.hash}).encode() + b"\n"
            if log.write(line) < len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
            os.fdatasync(log.fileno())
            head = head.after(line)
        with open(os.open(_head_path(path), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(json.dumps(head._asdict()).ljust(160).encode() + b"\n")  # In place, and within one sector.


def summarise(path: Path) -> dict[str, Any]:
    """Totals by job, in the order of first use, and the newest line's hash.

    Raises:
      UserError: If a line was removed, changed, added or moved.
    """
    jobs: dict[tuple[str, str | None], dict[str, Any]] = {}
    head = _Head()
    for head, line in _verified(path):  # noqa: B007
        job = jobs.setdefault(
            (line["caller"], line["job"]),
            {"job": line["job"], "caller": line["caller"], "first": line["time"], "last": None, "bytes": 0}
            | {"fewest_rows": None, "allowed": collections.Counter(), "refused": collections.Counter(), "failed": 0},
        )
        job["last"], job["bytes"] = line["time"], job["bytes"] + line["bytes"]
        if line["decision"] == "failed":
            job["failed"] += 1
        elif line["decision"] == "refused":
            job["refused"][line["rule"]] += 1
        else:
            job["allowed"][line["step"]] += 1
            job["fewest_rows"] = min(filter(None, (job["fewest_rows"], line["rows"])), default=None)
    return {"lines": head.lines, "newest_hash": head.hash, "jobs": list(jobs.values())}


def _verified(path: Path) -> Iterator[tuple[_Head, dict[str, Any]]]:
    with open(path, "rb") as log:
        fcntl.flock(log, fcntl.LOCK_SH)
        recorded, size, head = _read_head(path), os.fstat(log.fileno()).st_size, _Head()
        fcntl.flock(log, fcntl.LOCK_UN)  # The worker must not wait for a long log to be read.
        if not _head_path(path).exists():
            raise errors.UserError(f"{_head_path(path)} is missing, so lines may have been cut from the end of {path}.")
        while head.size < size and (line := log.readline(_LONGEST_LINE)):
            where = f"{path}:{head.lines + 1}"
            try:
                fields = json.loads(line)
                whole = line.endswith(b"\n") and list(fields) == ["time", *Entry._fields, "previous"]
            except (ValueError, TypeError):
                whole = False
            if not whole:
                raise errors.UserError(f"{where}: the line is damaged.")
            if fields["previous"] != head.hash:
                raise errors.UserError(f"{where}: the line before this one was removed or changed.")
            head = head.after(line)
            if head.lines == recorded.lines and head != recorded:
                raise errors.UserError(f"{where}: the line is not the one that was written.")
            yield head, fields
    if head.lines < recorded.lines:
        raise errors.UserError(f"{path} has {head.lines} lines, and {recorded.lines} were written.")


def _head_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.head")


def _read_head(path: Path) -> _Head:
    try:
        return _Head(**json.loads(_head_path(path).read_bytes() or b"{}"))
    except FileNotFoundError:
        return _Head()
    except (ValueError, TypeError):
        raise errors.UserError(f"{_head_path(path)} is damaged. To start a new log, move it and {path} away.") from None


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
