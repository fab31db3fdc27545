"""Builds the computations that a link asks for, and computes their sums on an engine of the link's own."""

import collections
import functools
import json
import logging
import math
import os
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import tensorflow_federated as tff
from google.protobuf import message as protobuf
from google.protobuf import text_format
from tensorflow_federated.proto.v0 import computation_pb2

from program.runtimes.in_process import client_cache, graphs, loading
from program.runtimes.values import Value
from program.runtimes.workers import messages
from program.site import approval, policy, share
from program.site.data_folder import DataFolder
from program.site.engine import connection, engine_site, runner
from program.site.policy import Policy, Refused
from program_logic import processes
from program_logic.computations import clients, steps
from program_logic.data import packing
from program_logic.data.svmlight import files
from program_logic.job import Job
from program_logic.models.model import ModelSpec

log = logging.getLogger("fedlight")

_JOBS_KEPT = 4  # A coordinator that reconnects or resumes finds its job built.
_built: collections.OrderedDict[str, tuple[processes.Processes, object]] = collections.OrderedDict()
_building = threading.Lock()


@attrs.frozen
class Prepared:
    """A computation that a link may ask for, and what the policy judges it by at every request.

    Attributes:
      code: The hashes of what is not fedlight's own.
      fault_kinds: Those that keep a client out of its sums, as for `clients.usable`.
      private: Whether its sums go into client-level differential privacy.
    """

    computation: tff.Computation
    kind: str
    code: tuple[str, ...]
    weights: int = 0
    fault_kinds: Sequence[bool] = (True, False, False)
    private: bool = False


def prepare(request: messages.Message, rules: Policy, unapproved: Path) -> Prepared:
    """The computation that a `prepare` request names. Code that awaits approval goes to the folder `unapproved`."""
    with _building:
        try:
            found = (_from_job if "job" in request.fields else _from_graph)(request, rules, unapproved)
        except (Refused, messages.Malformed, OSError):
            raise
        except Exception as error:  # A job is another organisation's input. No data has been read.
            raise Refused("job", f"the job cannot be built: {error}") from error
    if str(found.computation.type_signature) != request.get("type", str):
        raise Refused("version", "this worker builds the job with other types. Run the same fedlight at both ends")
    return found


def _from_job(request: messages.Message, rules: Policy, unapproved: Path) -> Prepared:
    job, step = Job.from_json(request.get("job", dict)), request.get("step", str)
    if step not in steps.KINDS:
        raise Refused("sums", f"a job has only these steps: {', '.join(sorted(steps.KINDS))}")
    kind, spec = steps.KINDS[step], job.hyperparameters and job.hyperparameters.spec
    spec = ModelSpec(**job.released["spec"]) if job.released else spec
    rules.check_job(
        kind, (spec.width + len(spec.labels) * (spec.architecture != "linear")) * spec.units if spec else 0
    )  # Before building takes the memory.
    code = {approval.content_hash(content): content for content in steps.code_of(job)}
    for digest in code.keys() - rules.approved:
        approval.keep_for_reading(unapproved, digest, code[digest])
    approval.check_approved(rules, code)

    key = json.dumps(request.fields["job"], sort_keys=True)
    if key not in _built:
        folder = tempfile.TemporaryDirectory(prefix="fedlight-job-")  # It goes when its entry does.
        for name in job.paths:
            Path(folder.name, name).write_bytes(job.files[name])
        _built[key] = processes.build_processes(steps.relocated(job, folder.name), use_xla=False), folder
    _built.move_to_end(key)
    while len(_built) > _JOBS_KEPT:
        _built.popitem(last=False)
    built = _built[key][0]
    computation = steps.build(built, step, request.get("arguments", list))
    found = Prepared(computation, kind, tuple(code), private=job.private and kind != policy.EVALUATION)
    if spec is None:
        return found
    weights = sum(part.size for part in built.model.initial_weights(spread=0).trainable)
    return attrs.evolve(found, weights=weights, fault_kinds=clients.fault_kinds(built.model.task))


def _from_graph(request: messages.Message, rules: Policy, unapproved: Path) -> Prepared:
    rules.check_job(policy.CUSTOM, 0)
    content = b"".join(tensor.tobytes() for tensor in request.tensors if tensor.dtype == np.uint8)
    try:
        proto, digest = computation_pb2.Computation.FromString(content), approval.content_hash(content)
    except protobuf.DecodeError:
        raise messages.Malformed("the request has neither a job nor a computation") from None
    if digest not in rules.approved:
        approval.keep_for_reading(unapproved, digest, text_format.MessageToBytes(proto))
    approval.check_approved(rules, [digest])
    return Prepared(tff.framework.deserialize_computation(proto), policy.CUSTOM, (digest,))


class Computer(engine_site.EngineSite):
    """One link's engine and parsed clients.

    Attributes:
      rows: How many the latest sum covered. None if it loaded no clients.
    """

    def __init__(self, site: str, engines: str, folder: DataFolder, client_files: loading.ClientFiles) -> None:
        super().__init__(runner.EngineRunner(connection.Endpoint(site, engines, None)), client_files)
        self.runner.connect()
        self.shares = share.Shares(self)
        self.rows: int | None = None
        self._site, self._folder = site, folder
        self._locate = functools.lru_cache(2**17)(folder.locate)  # What is opened is checked again, in `_parse`.
        self._reported: set[bytes] = set()

    def sum(self, prepared: Prepared, rules: Policy, aggregation: int, tensors: Sequence[np.ndarray]) -> list[Any]:
        """The leaves of this site's share. Raises `Refused`, `DataError` or `SiteError`."""
        self._prepared, self._rules = prepared, rules
        # A job's messages name a file as its graphs were told it, so they are told the site as well.
        self._prefix = b"" if prepared.kind == policy.CUSTOM else f"site {self._site}: ".encode()
        if aggregation == 0:
            self.rows = None
        if any(tensor.dtype.kind == "f" and np.isnan(tensor).any() for tensor in tensors):
            raise Refused("arguments", "a tensor holds NaN")
        try:
            return graphs.flatten(self.shares.share(prepared.computation, aggregation, tensors, self._argument))
        finally:
            self.runner.end_invocation()

    def cohort(self, load: loading.Load, spare: client_cache.ClientBuffer) -> Value:
        names = [os.fsdecode(path.removeprefix(self._prefix)) for path in load.paths]
        paths, identities = (
            zip(*(self._locate(name, self._rules) for name in names), strict=True) if names else ((), ())
        )
        try:
            located = load._replace(paths=np.array(list(map(os.fsencode, paths)), object))
            cohort = loading.LoadingSite.cohort(self, located, spare)
        except loading.ChangedFile as error:
            raise loading.ChangedFile(f"site {self._site}: {names[paths.index(error.path)]}") from error
        self._report_faults(located.paths, cohort)
        rows = cohort.headers[:, packing.ROWS] * ~((cohort.fault_causes != b"") & self._prepared.fault_kinds).any(
            axis=1
        )
        if self._prepared.private:
            # A rule on the cohort's total would let one client switch the others on, and so move the sum by more than
            # the noise allows for. Here each client passes or fails alone.
            too_small = (rows > 0) & (rows < self._rules.min_rows)
            cohort, rows = client_cache.emptied(cohort, too_small), rows * ~too_small
        self.rows = sum(dict(zip(identities, rows.tolist(), strict=True)).values())  # A file named twice counts once.
        self.rows = math.ceil(self.rows * getattr(self._prepared.computation, "row_share", 1))  # Such as held-out rows.
        self._rules.check_rows(self.rows)
        return self.hand_over(load, cohort)

    def _parse(self, load: loading.Load, path: bytes) -> packing.Clients:
        self._folder.check_readable(files.client_files(os.fsdecode(path)), self._rules)
        return super()._parse(load, path)

    def _argument(self, type_spec: tff.Type, value: Value) -> Value:
        if type_spec != clients.PATHS:
            return value
        if self._prepared.kind == policy.CUSTOM:  # It may open them itself.
            for path in value:
                self._folder.locate(os.fsdecode(path), self._rules)
        return np.array([self._prefix + path for path in value], object)

    def _report_faults(self, paths: np.ndarray, cohort: packing.Clients) -> None:
        """Tells the operator of each bad file, once."""
        for client, kind in np.argwhere((cohort.fault_causes != b"") & self._prepared.fault_kinds):
            if paths[client] not in self._reported:
                self._reported.add(paths[client])
                line, cause = cohort.fault_lines[client, kind], cohort.fault_causes[client, kind].decode()
                log.warning("A bad file: %s", messages.printable(f"{os.fsdecode(paths[client])}:{line}: {cause}"))
