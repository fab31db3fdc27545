"""Builds the computations that a link asks for, and computes their sums on an engine of the link's own."""

import collections
import functools
import json
import logging
import math
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
import tensorflow_federated as tff
from google.protobuf import message as protobuf
from google.protobuf import text_format
from tensorflow_federated.proto.v0 import computation_pb2

from program.runtimes.in_process import client_cache, graphs, loading
from program.runtimes.secure import encoding
from program.runtimes.values import Value
from program.runtimes.workers import messages
from program.site import approval, policy
from program.site.data_folder import DataFolder
from program.site.engine import connection, engine_site, runner, xla_runner
from program.site.engine.sandbox import Sandbox
from program.site.policy import Policy, Refused
from program.site.sums import share, spending
from program_logic import processes
from program_logic.computations import clients, steps
from program_logic.computations.at_site import site_noise, site_update
from program_logic.data import packing
from program_logic.data.svmlight import files
from program_logic.job import Job
from program_logic.models.model import ModelSpec
from program_logic.privacy.first_pass import queries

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
      per_client: Whether its result is a number for each client, and so no sum that could be masked.
      private: Whether its sums go into client-level differential privacy.
      protects: The units of privacy, "row" or "query", that the site's own noise hides in its sums.
      files: The hashes of its job's files. A feature config can make a file's faults tell any of its values.
      compiled: Whether it runs on the engine that has XLA, and not on TFF's.
      names_queries: Whether the job says what a query is. With a table's column of row ids, it would be one row.
    """

    computation: tff.Computation
    kind: str
    code: tuple[str, ...]
    weights: int = 0
    fault_kinds: Sequence[bool] = (True, False, False)
    private: bool = False
    per_client: bool = False
    protects: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    compiled: bool = False
    names_queries: bool = False


class Share(NamedTuple):
    """What a site adds to one aggregation. If it would cover too few rows, `value` is None and `withheld` says so.

    One that is `noised` is the result of `site_noise.in_steps`.
    """

    member: tff.Type
    value: Value | None
    withheld: str = ""
    noised: bool = False

    def leaves(self) -> list[Any]:
        return [] if self.withheld else graphs.flatten(self.value)

    def blocks(self, layout: object) -> list[np.ndarray]:
        """The share as whole numbers to be masked: zeros if it is withheld. See `masking.Terms` for `layout`."""
        if layout is None:
            if not self.noised:  # The other sites count on this one's noise.
                raise Refused("masks", "a sum without a layout must have this site's noise")
            return [np.array(leaf, np.int64).view(np.uint64) for leaf in self.leaves()]
        codec, layout = encoding.Codec(self.member), encoding.Layout.from_json(layout)
        if sum(math.prod(shape) for shape, _ in codec.shapes(layout)) > messages.MOST_BYTES // 8:
            raise Refused("masks", "the sum is too large to be masked")
        return codec.zeros(layout) if self.withheld else codec.encode(self.value, layout)


def prepare(request: messages.Message, rules: Policy, unapproved: Path) -> Prepared:
    """The computation that a `prepare` request names. Code that awaits approval goes to the folder `unapproved`."""
    with _building, graphs.without_stack_traces():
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
    if job.secure_sum_bound:
        raise Refused("job", "a job with federated_secure_sum is for program.plan")
    kind, spec = steps.KINDS[step], job.hyperparameters and job.hyperparameters.spec
    spec = ModelSpec(**job.released["spec"]) if job.released else spec
    weights = (spec.width + len(spec.labels) * (spec.architecture != "linear")) * spec.units if spec else 0
    rules.check_job(kind, weights)  # Before building takes the memory.
    code = {approval.content_hash(content): content for content in steps.code_of(job)}
    for digest in code.keys() - rules.approved:
        approval.keep_for_reading(unapproved, digest, code[digest])
    approval.check_approved(rules, code)

    job = _with_enough_rows(job, rules)
    key, use_xla = json.dumps(job.to_json(), sort_keys=True), _is_compiled(job)
    if key not in _built:
        folder = tempfile.TemporaryDirectory(prefix="fedlight-job-")  # It goes when its entry does.
        for name in job.paths:
            Path(folder.name, name).write_bytes(job.files[name])
        _built[key] = processes.build_processes(steps.relocated(job, folder.name), use_xla=use_xla), folder
    _built.move_to_end(key)
    while len(_built) > _JOBS_KEPT:
        _built.popitem(last=False)
    built = _built[key][0]
    computation = steps.build(built, step, request.get("arguments", list))
    private = job.private and job.privacy.dp_unit == "client" and kind != policy.EVALUATION
    found = Prepared(computation, kind, tuple(code), private=private, names_queries=bool(built.loader.features.table))
    hashes = tuple(map(approval.content_hash, job.files.values()))
    found = attrs.evolve(found, protects=_protects(built, step, request.get("arguments", list)), files=hashes)
    found = attrs.evolve(found, per_client=steps.is_per_client(step, request.get("arguments", list)))
    found = attrs.evolve(found, compiled=use_xla and step == "round")
    if spec is None:
        return found
    weights = sum(part.size for part in built.model.initial_weights(spread=0).trainable)
    return attrs.evolve(found, weights=weights, fault_kinds=clients.fault_kinds(built.model.task))


def _is_compiled(job: Job) -> bool:
    """Whether its rounds are local epochs of fedlight's own models. A Keras head may have ops that XLA lacks."""
    one_step = not job.hyperparameters or job.hyperparameters.client.sampling or job.privacy.dp_unit == "row"
    return not one_step and "model" not in job.paths


def _protects(built: processes.Processes, step: str, arguments: list[Any]) -> tuple[str, ...]:
    job = built.job
    if job.privacy.dp_unit != "row" or job.released:
        return ()
    rows = () if built.loader.features.config.labels_to_clicks else ("row",)  # Then a row shapes its query's labels.
    if step == "noisy_histogram":
        return ("query",) if arguments[1] == queries.QUERY else rows
    if step == "round" and job.noise and job.noise.by_row:
        return ("query",) if built.model.task.grouped else rows
    is_public = step == "faults" or (step, arguments) == ("histograms", [{"function": "count_headers"}])
    return ("row", "query") if is_public else ()


def _with_enough_rows(job: Job, rules: Policy) -> Job:
    """A round's sample of rows suits the default `min_rows`. Under a higher one, this site samples more of its own.

    Rows are weighted by the inverse of their chance, so that changes nothing of what the sum estimates.
    """
    chosen, factor = job.hyperparameters, rules.min_rows / Policy().min_rows
    if job.private or factor <= 1 or not (chosen and (sampling := chosen.client.sampling)):
        return job
    sampling = attrs.evolve(sampling, least_rows=math.ceil(sampling.least_rows * factor))
    return attrs.evolve(
        job, hyperparameters=attrs.evolve(chosen, client=attrs.evolve(chosen.client, sampling=sampling))
    )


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
    tff.framework.ComputationBuildingBlock.from_proto(proto)  # Checks its types.
    return Prepared(tff.framework.deserialize_computation(proto), policy.CUSTOM, (digest,))


class Computer(engine_site.EngineSite):
    """One link's engine and parsed clients.

    Attributes:
      rows: How many the latest sum covered. None if it loaded no clients.
    """

    def __init__(
        self,
        site: str,
        engines: str,
        sandbox: Sandbox,
        folder: DataFolder,
        client_files: loading.ClientFiles,
        ledger: Path,
    ) -> None:
        super().__init__(runner.EngineRunner(connection.Endpoint(site, engines, None)), client_files)
        self._shares, self._sandbox = share.Shares(self), sandbox
        self._xla: xla_runner.XlaRunner | None = None
        self.rows: int | None = None
        self._site, self._folder, self._ledger = site, folder, ledger
        self._locate = functools.lru_cache(2**17)(folder.locate)  # What is opened is checked again, in `_parse`.
        self._reported: set[bytes] = set()

    def check(self, prepared: Prepared) -> None:
        """Raises `UserError` or `NotImplementedError` unless it can run here. Starts the engine if it needs that."""
        if prepared.compiled:
            self._xla = self._xla or xla_runner.XlaRunner(self.engine.endpoint, self._sandbox)
        elif not self.engine.connected:
            self.engine.connect()
        self._shares.supports_xla = prepared.compiled
        self._shares.check(prepared.computation)

    def close(self) -> None:
        """Ends the engines, from any thread."""
        self.engine.close()
        if self._xla:
            self._xla.close()

    def sum(
        self, prepared: Prepared, rules: Policy, aggregation: int, tensors: Sequence[np.ndarray], noise_shares: int
    ) -> Share:
        """Raises `Refused`, `DataError` or `SiteError`. `noise_shares` is as for `Spending.draw`."""
        self._prepared, self._rules, self._noise_shares, self._noised = prepared, rules, noise_shares, False
        self.runner = self._xla if self._xla and prepared.compiled else self.engine
        # A job's messages name a file as its graphs were told it, so they are told the site as well.
        self._prefix = b"" if prepared.kind == policy.CUSTOM else f"site {self._site}: ".encode()
        if aggregation == 0:
            self.rows = None
        if any(tensor.dtype.kind == "f" and np.isnan(tensor).any() for tensor in tensors):
            raise Refused("arguments", "a tensor holds NaN")
        member, compute = self._shares.share(prepared.computation, aggregation, tensors, self._argument)
        # Sampling clients or rows can leave a site with only a few. That is no fault, and it sits the sum out.
        # A sum that protects rows is over all of them, and the other sites count on this one's noise.
        sampled = prepared.kind in (policy.TRAINING, policy.CUSTOM) and not prepared.protects
        try:
            value = compute()
            if self.rows and not (prepared.private or prepared.protects) and prepared.kind != policy.CUSTOM:
                estimate = math.ceil(self.rows * getattr(prepared.computation, "row_share", 1))
                sampled, self.rows = True, min(self.rows, next(_row_counts(member, value), estimate))
                rules.check_rows(self.rows)
            return Share(member, value, noised=self._noised)
        except Refused as refusal:
            if refusal.rule != "min_rows" or not sampled:
                raise
            return Share(member, None, str(refusal))
        finally:
            self.engine.end_invocation()

    def cohort(self, load: loading.Load, spare: client_cache.ClientBuffer) -> Value:
        names = [os.fsdecode(path.removeprefix(self._prefix)) for path in load.paths]
        paths, identities = (
            zip(*(self._locate(name, self._rules) for name in names), strict=True) if names else ((), ())
        )
        if self._prepared.protects:  # Hard links too.
            identities = tuple((s.st_dev, s.st_ino) for s in map(os.stat, filter(os.path.exists, identities)))
        if len(set(identities)) < len(identities):  # Its rows would count many times, and be the same rows.
            raise Refused("paths", "a sum takes a file only once")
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
        self.rows = int(rows.sum())
        if not (self._rules.max_epsilon and self._prepared.protects):  # A refusal would be an answer without noise.
            self._rules.check_rows(self.rows)
        return self._xla.hold(cohort) if self._xla and self._prepared.compiled else self.hand_over(load, cohort)

    def draw(self, paths: np.ndarray, request: site_noise.Request) -> Value:
        self._noised = self._prepared.kind != policy.CUSTOM  # Approved code may do anything with its noise.
        return spending.spending_in(self._ledger).draw(request, self._rules, self._noise_shares if self._noised else 1)

    def _parse(self, load: loading.Load, path: bytes) -> packing.Clients:
        self._folder.check_readable(files.client_files(os.fsdecode(path)), self._rules)
        return super()._parse(load, path)

    def _argument(self, type_spec: tff.Type, value: Value) -> Value:
        if type_spec != clients.PATHS:
            return value
        prepared, rules = self._prepared, self._rules
        protected = rules.unit in prepared.protects and not (rules.unit == "query" and prepared.names_queries)
        if rules.max_epsilon and (not protected or set(prepared.files) - set(rules.approved)):
            self._check_exact(value)
        if self._prepared.kind == policy.CUSTOM:  # It may open them itself.
            for path in value:
                self._folder.locate(os.fsdecode(path), self._rules)
        return np.array([self._prefix + path for path in value], object)

    def _check_exact(self, paths: np.ndarray) -> None:
        refusal = Refused(
            "max_epsilon",
            f"outside the exact_folders, a job needs `dp_unit=row`, a task whose unit is the {self._rules.unit}, and "
            "approval of its feature config" + ", and svmlight files" * (self._rules.unit == "query"),
        )
        if self._prepared.kind == policy.CUSTOM:  # It may open any file.
            raise refusal
        try:
            for path in paths:
                self._folder.locate(os.fsdecode(path), attrs.evolve(self._rules, folders=self._rules.exact_folders))
        except Refused as error:
            raise (refusal if error.rule == "folders" else error) from None

    def _report_faults(self, paths: np.ndarray, cohort: packing.Clients) -> None:
        """Tells the operator of each bad file, once."""
        for client, kind in np.argwhere((cohort.fault_causes != b"") & self._prepared.fault_kinds):
            if paths[client] not in self._reported:
                self._reported.add(paths[client])
                line, cause = cohort.fault_lines[client, kind], cohort.fault_causes[client, kind].decode()
                log.warning("A bad file: %s", messages.printable(f"{os.fsdecode(paths[client])}:{line}: {cause}"))


def _row_counts(type_spec: tff.Type, value: Value) -> Iterator[int]:
    """The rows that a job's sum says it covers: a scalar named `rows`, or that among a round's `tallies`."""
    if isinstance(type_spec, tff.StructType):
        for (name, inner), part in zip(tff.structure.iter_elements(type_spec), value, strict=True):
            if name == "tallies" or (name == "rows" and getattr(inner, "shape", None) == ()):
                yield int(part[site_update.ROWS] if name == "tallies" else part)
