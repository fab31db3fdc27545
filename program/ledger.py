"""Opens a private run, whose secret and ledger are in a folder that only the owner can read."""

import functools
import hashlib
import json
import os
import pathlib
import secrets
from collections.abc import Mapping, Sequence

import tensorflow_federated as tff

from program.outputs import durable
from program_logic import errors
from program_logic.data.population.listing import Client
from program_logic.data.source import SvmlightDataSource
from program_logic.job import Job
from program_logic.privacy import accounting, ledger, rows, run


def open_private_run(
    job: Job, train: SvmlightDataSource, test: Sequence[Client], folder: pathlib.Path, resuming: bool
) -> run.PrivateRun | None:
    """What pays for reading `train`, with its ledger in `folder`. None if `job` is not private.

    Raises:
      UserError: If a training file is named twice or is a test file, or for a bad budget or ledger.
    """
    asked = job.privacy
    if asked.dp_epsilon is None or asked.dp_delta is None:
        return None
    context = tff.framework.get_context_stack().current
    names = context.first_names([*train.clients, *test], not resuming) if hasattr(context, "first_names") else {}
    file = functools.partial(_file, names)
    training_files = {file(client): client for client in train.clients}
    if twice := [client for client in train.clients if training_files[file(client)] is not client]:
        raise errors.UserError(
            f"{twice[0].path} is among the training clients twice, which the noise does not allow for."
        )
    if not asked.allow_test_overlap and (shared := [client for client in test if file(client) in training_files]):
        raise errors.UserError(
            f"the test file {shared[0].path} is a training file too. Test metrics are exact, and would give it away. "
            "Hold out other clients or, if these need no privacy, give `allow_test_overlap`."
        )
    budget = accounting.Budget(asked.dp_epsilon, asked.dp_delta)
    code = hashlib.sha256(repr(sorted(job.files.items())).encode()).hexdigest()
    given = train, budget, open_ledger(folder, resuming), job.total_rounds, code, asked.allow_few_clients
    return (
        rows.RowPrivateRun(*given, job.reading.skip_bad_clients) if asked.dp_unit == "row" else run.PrivateRun(*given)
    )


def _file(names: Mapping[tuple[str | None, str], str], client: Client) -> tuple[object, ...]:
    """The same for every name of a file. `names` are from `RemoteContext.first_names`."""
    if client.size is None:
        return client.site, os.path.normpath(names.get((client.site, client.path), client.path))
    found = os.stat(client.path)
    return found.st_dev, found.st_ino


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
