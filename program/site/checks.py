"""`program.worker --check`. Each check returns what it found, or raises a `UserError` that says what is wrong."""

import asyncio
import contextlib
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs

from program.runtimes.workers import links, messages, tls
from program.site import audit_log, policy
from program.site.data_folder import DataFolder
from program.site.engine.sandbox import Sandbox
from program_logic import errors
from program_logic.data.population import listing


def report(checks: Mapping[str, Callable[[], str]]) -> None:
    """Runs every check and prints its result. Raises `UserError` if any failed."""
    failed = []
    for name, check in checks.items():
        try:
            print(f"ok      {name}: {check()}", flush=True)
        except (errors.UserError, OSError) as error:
            print(f"FAILED  {name}: {error}", flush=True)
            failed.append(name)
    if failed:
        raise errors.UserError(f"these checks failed: {', '.join(failed)}.")


def check_sandbox(sandbox: Sandbox) -> str:
    asyncio.run(sandbox.check())
    with sandbox.xla_engine() as engine:
        try:
            engine.send_bytes(messages.encode({}))
            engine.recv_bytes()
        except (EOFError, OSError):
            raise errors.UserError("the engine for local epochs did not start in the sandbox.") from None
    return "both engines start, with no network and no right to write"


def check_certificates(credentials: tls.Credentials | None, coordinator: str | None) -> str:
    if credentials is None:
        return "none, so only this user is served, on a Unix socket"
    found = f"{credentials.holder.fingerprint}, valid until {credentials.holder.certificate.not_valid_after_utc.date()}"
    if not coordinator:
        return found
    try:
        holder = links.identify(coordinator, credentials, links.proxy_for(coordinator))
    except OSError as error:  # It listens only during a run.
        return f"{found}. The coordinator at {coordinator} cannot be reached now ({error.strerror or error})"
    except tls.Untrusted as error:
        raise errors.UserError(f"the coordinator at {coordinator} cannot be trusted: {error}.") from None
    if holder.role != tls.COORDINATOR:
        raise errors.UserError(f"{coordinator} is not a coordinator.")
    return f"{found}. The coordinator is {holder.name} {holder.fingerprint}"


def check_policy(rules: policy.Policy) -> str:
    return "; ".join(f"{name}: {json.dumps(value)}" for name, value in attrs.asdict(rules).items())


def check_audit_log(path: Path) -> str:
    return f"{path} can be written, and its {audit_log.summarise(path)['lines']} lines are whole"


def check_data(data_dir: str, policy_path: str | None) -> str:
    """Parses every client in the folders that the policy allows, as the most lenient job would."""
    rules = attrs.evolve(policy.load_policy(policy_path), file_names=True)
    folder, parse = DataFolder(data_dir), _parser()
    lines, faults = [], []
    for top in rules.folders:
        if not os.path.isdir(os.path.join(data_dir, top)):
            faults.append(f"{top}: the policy names this folder, and it is missing")
    walks = (
        os.walk(os.path.join(data_dir, top), onerror=lambda error: faults.append(str(error))) for top in rules.folders
    )
    for where in sorted({os.path.relpath(where, data_dir) for walk in walks for where, _, names in walk if names}):
        rows, names = 0, []
        with contextlib.suppress(errors.DataError):  # It holds only folders, and files that are not clients.
            names = folder.list_clients(where, rules)
        with contextlib.suppress(errors.DataError):
            names += filter(listing.is_named_as_table, folder.list_clients(where, rules, tables=True))
        for path in (os.path.normpath(os.path.join(where, name)) for name in names):
            try:
                folder.check_readable([path], rules)
                rows += (_count_table_rows if listing.is_named_as_table(path) else parse)(os.path.join(data_dir, path))
            except policy.Refused as error:
                faults.append(f"{path}: {error}")
            except errors.DataError as error:
                faults.append(str(error))
        if names:
            lines.append(f"{where}: {len(names):,} clients, {rows:,} rows")
        if 0 < rows < rules.min_rows:
            faults.append(f"{where}: {rows} rows are fewer than min_rows, so no sum over them may leave")
    if faults or not lines:
        raise errors.UserError("\n        ".join(map(messages.printable, faults or [f"{data_dir} holds no clients"])))
    return "\n        ".join(map(messages.printable, lines))


def _count_table_rows(path: str) -> int:
    """A table's kinds and label are for a job to say, so only its shape and encoding are checked."""
    from program_logic.data.svmlight import files
    from program_logic.data.tables import csv_file, opening

    try:
        with files.open_stream(path) as stream:
            return sum(len(chunk.lines) for chunk in csv_file.read_chunks(*opening.read_header(stream, []), size=2**16))
    except opening.TableFault as fault:
        raise errors.DataError(fault.describe(path)) from None
    except OSError as error:
        raise errors.DataError(f"{path}: {error.strerror}") from None


def _parser() -> Callable[[str], int]:
    """A function that returns the rows in a file, or raises `DataError`."""
    import numpy as np

    from program.runtimes.in_process import graphs
    from program_logic.computations import clients
    from program_logic.data import packing
    from program_logic.data.features.features import Features
    from program_logic.data.svmlight import files

    @functools.cache
    def pack(weighted_labels: bool) -> graphs.Graph:
        features = Features(hash_buckets=2**20, repeated_indices="sum", weighted_labels=weighted_labels)
        return graphs.graph_of(clients.ClientLoader(features).pack.to_building_block())

    def parse(path: str) -> int:
        texts, faults = tuple(np.array([text], object) for text in files.read_client(path)), []
        for weighted_labels in (False, True):
            client = packing.Clients(*pack(weighted_labels)(texts))
            line, cause = client.fault_lines[0, packing.UNREADABLE], client.fault_causes[0, packing.UNREADABLE]
            if not cause:
                return int(client.headers[0, packing.ROWS])
            faults.append(f"{path}{f':{line}' if line else ''}: {cause.decode()}")
        raise errors.DataError(faults[0])

    return parse
