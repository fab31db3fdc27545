"""Keeps a private run's secret and ledger in a folder that only the owner can read."""

import functools
import json
import os
import pathlib
import secrets

from program.outputs import durable
from program_logic import errors
from program_logic.privacy import ledger


def open_ledger(folder: pathlib.Path, resuming: bool) -> ledger.Ledger:
    """The ledger in `folder`, made with a new secret if the run has not begun. The caller holds the folder's lock."""
    secret, journal = folder / "secret", folder / "ledger.jsonl"
    durable.clear_leftovers(folder)
    if not resuming and not secret.exists() and not (journal.exists() and journal.stat().st_size):
        durable.make_folder(folder, 0o700)
        durable.write_file(journal, b"", 0o600)  # First, so that a secret without a ledger is always a loss.
        durable.write_file(secret, secrets.token_bytes(ledger.SECRET_BYTES), 0o600)
    try:
        return ledger.Ledger(secret.read_bytes(), _read(journal), functools.partial(_append, journal))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise errors.UserError(
            f"the secret or the ledger in {folder} is missing or damaged, so the privacy already spent is unknown. "
            "Restore that folder. A run in another `output_dir` spends a whole new budget on the same clients."
        ) from None


def _read(journal: pathlib.Path) -> list[ledger.Record]:
    content = journal.read_bytes()
    *lines, torn = content.split(b"\n")
    records = [json.loads(line) for line in lines]
    if torn:  # Its write never returned, so nothing was done or released on the strength of it.
        with durable.writing(journal):
            os.truncate(journal, len(content) - len(torn))
    return records


def _append(journal: pathlib.Path, record: ledger.Record) -> None:
    with durable.writing(journal), journal.open("ab") as stream:
        stream.write(json.dumps(record).encode() + b"\n")
        stream.flush()
        if "answer" not in record:  # An answer reaches the disk with the next charge.
            os.fdatasync(stream.fileno())
