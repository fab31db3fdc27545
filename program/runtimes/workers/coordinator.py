"""The context of `--runtime=remote`: it runs the server's steps here, and asks each site for its share of each sum."""

import concurrent.futures
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np
import tensorflow_federated as tff
import tree

from program.runtimes import context, values
from program.runtimes.in_process import graphs
from program.runtimes.secure import aggregator, encoding
from program.runtimes.values import Value
from program.runtimes.workers import retries, site_listing
from program.runtimes.workers.attendance import Attendance
from program.runtimes.workers.messages import Message, Traffic, printable
from program.runtimes.workers.remote_site import RemoteSite, Request
from program_logic import errors
from program_logic.computations import steps
from program_logic.data.population import listing
from program_logic.review import alone

log = logging.getLogger("fedlight")
T = TypeVar("T")

_SLOW_SECONDS = 5
_PRIVATE_SLOW_SECONDS = 60  # A round's duration hints at the size of its cohort, so only a stall is shown.
_RECONNECT_SECONDS = 1


@attrs.frozen
class _Known:
    """A computation as sites are told of it. `step` is None for one of the user's own."""

    number: int
    computation: tff.Computation
    step: steps.Step | None
    has_clients: bool

    @property
    def kind(self) -> str:
        return steps.KINDS[self.step.name] if self.step else "custom"

    def request(self) -> Request:
        fields = {"request": "prepare", "computation": self.number, "type": str(self.computation.type_signature)}
        if self.step:
            job = steps.relocated(self.step.job if self.step.job.files else self.step.job.with_files(), "").to_json()
            return {**fields, "job": job, "step": self.step.name, "arguments": self.step.arguments}, ()
        content = tff.framework.serialize_computation(self.computation).SerializeToString(deterministic=True)
        return fields, [np.frombuffer(content, np.uint8)]


@attrs.define
class _Invocation:
    """An attempt at a computation, over the sites that are `present`."""

    known: _Known
    present: list[RemoteSite]
    unsent: list[Callable[[int], Value]] = attrs.field(factory=list)  # The clients' inputs since the last aggregation.
    aggregations: int = 0
    is_sum: bool = True  # Whether the aggregation under way only adds.
    lost: list[RemoteSite] = attrs.field(factory=list)  # Those that went down and were done without.


class RemoteContext(retries.WorkerContext):
    """Runs computations over sites that each hold their own clients. `remote.remote_workers` makes one."""

    def __init__(
        self,
        workers: Sequence[RemoteSite],
        deadline_seconds: float,
        max_retries: int,
        min_sites: int | None,
        attendance: Attendance,
        skip_missing_folders: bool,
        secure_aggregation: bool,
    ) -> None:
        super().__init__([context.LocalSite()], max_retries, tuple(worker.name for worker in workers))
        self.workers, self._deadline, self._attendance = workers, deadline_seconds, attendance
        self._min_sites, self._skip_missing_folders = min_sites or len(workers), skip_missing_folders
        self._known: dict[int, _Known] = {}
        self._down: set[str] = set()  # The sites that the run is going on without.
        self._missed: set[str] = set()
        self._shows_attendance = self._min_sites < len(workers)
        self._said: set[str] = set()
        self._patience = _SLOW_SECONDS
        self.secure_aggregation, self._aggregator = secure_aggregation, aggregator.SecureAggregator(self._ask)
        self._turn = threading.Lock()

    def list_clients(self, data: str, tables: bool = False) -> tuple[listing.Client, ...]:
        """The clients that `data` names: a manifest here, or a folder at each site."""
        names = [worker.name for worker in self.workers]
        if os.path.isfile(data):
            return site_listing.from_manifest(data, names)
        folder = os.path.normpath(data)
        keys = {name: f"{folder} at {name}" for name in names}
        found = {name: self._attendance.get(key) for name, key in keys.items()}

        def ask(present: list[RemoteSite]) -> None:
            for site, answer in self._ask(
                {site: ({"request": "list", "folder": folder, "tables": tables}, ()) for site in present}
            ).items():
                found[site.name] = answer.texts("clients")
                self._attendance.record(keys[site.name], answer.texts("clients"))

        # A run that is resumed can do without a site whose clients it knows.
        self._with_sites(ask, needed=[name for name in names if found[name] is None])
        return site_listing.from_folders(folder, {n: found[n] or [] for n in names}, self._skip_missing_folders)

    def first_names(self, clients: Sequence[listing.Client], all_sites: bool) -> dict[tuple[str | None, str], str]:
        """By site and path, the first of the `clients`' paths that leads to the same file.

        Unless `all_sites`, it does without those that are down, as far as `min_sites` allows.
        """
        paths = {site.name: [each.path for each in clients if each.site == site.name] for site in self.workers}
        answers = self._with_sites(
            lambda present: self._ask({s: ({"request": "links", "paths": paths[s.name]}, ()) for s in present}),
            needed=list(paths) if all_sites else [],
        )
        return {
            (site.name, path): name
            for site, answer in answers.items()
            for path, name in zip(paths[site.name], answer.texts("names"), strict=False)
        }

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        known, run = self._know(comp), super().invoke

        def attempt(present: list[RemoteSite]) -> Any:
            self._now = _Invocation(known, list(present))
            self._patience = _PRIVATE_SLOW_SECONDS if known.step and known.step.job.private else _SLOW_SECONDS
            for site in self.workers:
                site.traffic = Traffic()
            result = run(comp, arg)
            self._attendance.record(
                key, [site.name for site in self.workers if site not in present or site in self._now.lost]
            )
            self._missed |= {site.name for site in self.workers if site not in self._now.present}
            sent, received, round_trips = zip(*(site.traffic for site in self.workers), strict=True)
            self._traffic[id(comp)] = Traffic(sum(sent), sum(received), max(round_trips))
            return result

        with self._turn:
            if not known.has_clients:
                self._now = _Invocation(known, present=[])
                return run(comp, arg)
            key = f"{known.kind} {self._attendance.key_of(comp, arg)}"
            # The first pass describes the whole population, so it waits for every site.
            needed = self.site_names if known.kind == "statistics" else ()
            return self._with_sites(attempt, needed or (), self._attendance.get(key) or ())

    def compare_alone(
        self, round_computation: tff.Computation, weights: Any, metric: str, **parts: Sequence[listing.Client]
    ) -> list[alone.Comparison]:
        """Has each site train alone on its clients in `train`, and gives what it lets out. See `alone.compare`."""
        known, answers = self._know(round_computation), {}

        def ask(present: list[RemoteSite]) -> None:
            self._prepare(known, present)
            fields, requests = {"request": "alone", "computation": known.number, "metric": metric}, {}
            for site in present:
                own = {name: [each.path for each in part if each.site == site.name] for name, part in parts.items()}
                requests[site] = fields | own, tree.flatten(weights)
            answers.update({site.name: answer.fields for site, answer in self._ask(requests).items()})

        with self._turn:
            self._with_sites(ask, needed=())
        return [alone.Comparison.told(site.name, metric, answers.get(site.name, {})) for site in self.workers]

    def attendance(self) -> dict[str, int]:
        """Metrics: 1 for each site that took part in all since the last call, or else 0. Empty where all must."""
        missed, self._missed = self._missed, set()
        self._shows_attendance |= bool(missed)
        return {f"sites/{site.name}": int(site.name not in missed) for site in self.workers if self._shows_attendance}

    def close(self) -> None:
        for worker in self.workers:
            worker.close()

    def _know(self, comp: tff.Computation) -> _Known:
        if id(comp) not in self._known:
            has_clients = "@CLIENTS" in str(comp.type_signature)
            self._known[id(comp)] = _Known(len(self._known), comp, steps.describe(comp), has_clients)
        return self._known[id(comp)]

    def _prepare(self, known: _Known, sites: Sequence[RemoteSite]) -> None:
        if unprepared := [site for site in sites if known.number not in site.prepared]:
            self._ask(dict.fromkeys(unprepared, known.request()))
            for site in unprepared:
                site.prepared.add(known.number)
                self._tell_of_small_clients(site, known)

    def _with_sites(
        self, action: Callable[[list[RemoteSite]], T], needed: Collection[str], absent: Collection[str] = ()
    ) -> T:
        """`action(present)`, with `min_sites` and all that are `needed`, and if possible without the `absent`."""

        def enough(sites: Sequence[RemoteSite]) -> bool:
            return len(sites) >= self._min_sites and {site.name for site in sites} >= set(needed)

        def attempt() -> T:
            present = self._connect(enough)
            if enough(as_before := [site for site in present if site.name not in absent]):
                present = as_before
            while True:
                try:
                    return action(present)
                except errors.SiteDown as error:
                    lost, present = [s for s in present if not s.connected], [s for s in present if s.connected]
                    if not lost or not enough(present):
                        raise
                    self._go_on_without(lost, error)

        return self._with_retries(attempt)

    def _connect(self, enough: Callable[[Sequence[RemoteSite]], bool]) -> list[RemoteSite]:
        """The sites that are up. One that is known to be down is waited for only if there are too few without it."""
        up = [site for site in self.workers if site.connected]
        patient = not enough(up)
        attempts = {
            site: site.connect(0 if patient or site.name not in self._down else _RECONNECT_SECONDS)
            for site in self.workers
            if site not in up
        }
        awaited = {site: attempt for site, attempt in attempts.items() if patient or site.name not in self._down}
        concurrent.futures.wait(awaited.values())
        up = [site for site in self.workers if site.connected]
        failures = {site: error for site, attempt in awaited.items() if (error := attempt.exception())}
        for site, error in sorted(failures.items(), key=lambda pair: isinstance(pair[1], errors.SiteDown)):
            # A refusal or a bad certificate is a mistake to mend, unless the run was already without that site.
            if not enough(up) or not (isinstance(error, errors.SiteDown) or site.name in self._down):
                raise error
            self._go_on_without([site], error)
        if not enough(up):
            raise errors.SiteDown(f"site {next(s.name for s in self.workers if s not in up)} went down")
        for site in up:
            if site.name in self._down:
                self._down.remove(site.name)
                log.info("Site %s is back.", site.name)
        return up

    def _go_on_without(self, sites: Sequence[RemoteSite], cause: BaseException) -> None:
        if names := sorted({site.name for site in sites} - self._down):
            log.warning("Going on without %s (`min_sites`): %s.", ", ".join(names), cause)
            self._down.update(names)

    def _begin(self, parameter: tff.Type | None, argument: Value, place: context.Place) -> None:
        if isinstance(parameter, tff.StructType):
            for part in zip(parameter, argument, strict=True):
                self._begin(*part, place)
        elif isinstance(parameter, tff.FederatedType) and parameter.placement is tff.CLIENTS:
            if place.clients not in (0, len(self.workers)):
                raise errors.UserError(
                    f"The argument has {place.clients} clients for {len(self.workers)} sites. Give the data source"
                    " this context's `sites`."
                )
            self._now.unsent.append(argument)

    def _intrinsic(self, uri: str, parameter: tff.Type) -> Callable[[Value, context.Place], Value]:
        run = super()._intrinsic(uri, parameter)

        def broadcast(value: Value, place: context.Place) -> Value:
            self._now.unsent.append(at_clients := run(value, place))
            return at_clients

        return broadcast if uri.removeprefix("federated_") in context.BROADCASTS else run

    def _aggregate(self, name: str, parameter: tff.Type, argument: Value, place: context.Place) -> Value:
        step = self._now.known.step
        self._now.is_sum = not steps.is_per_client(step.name, step.arguments) if step else "sum" in name
        if self.secure_aggregation and name in ("secure_sum", "secure_sum_bitwidth"):  # Only the total will be seen.
            name, parameter, argument = "sum", parameter[0], argument[0]
        return super()._aggregate(name, parameter, argument, place)

    def _codec(self, member: tff.Type) -> encoding.Codec | None:
        """What masks the aggregation under way. None if sites send their shares as they are."""
        if not self.secure_aggregation or not self._now.present:
            return None
        if self._now.known.step:
            return encoding.Codec(member) if self._now.is_sum else None
        with contextlib.suppress(encoding.Unsupported):
            if self._now.is_sum:
                return encoding.Codec(member)
        raise errors.UserError(
            "Secure aggregation can only add: a computation of your own must use federated_sum, on numbers of a fixed"
            " shape. Let the coordinator see each site's part with `secure_aggregation=off`."
        )

    def _gather(self, value: Callable[[int], Value], member: tff.Type, place: context.Place) -> list[Value]:
        now, known = self._now, self._now.known
        self._prepare(known, now.present)
        fields = {"request": "sum", "computation": known.number, "aggregation": now.aggregations}
        inputs = {site: tuple(each(self.workers.index(site)) for each in now.unsent) for site in now.present}
        now.unsent, now.aggregations = [], now.aggregations + 1
        requests = {site: (fields, graphs.flatten(inputs[site])) for site in inputs}
        if codec := self._codec(member):
            fewest = min(max(self._min_sites, *(site.min_sites for site in requests)), len(requests))
            may_lose = known.kind != "statistics" and self._min_sites < len(self.workers)
            total, answers = self._aggregator.total(codec, requests, fewest if may_lose else None)
            now.lost += [site for site in requests if site not in answers]
            now.present = list(answers)
            self._missed |= {site.name for site in answers if self._sits_out(site, answers[site])}
            return [total]
        answers = self._ask(requests)
        answers = {site: answer for site, answer in answers.items() if not self._sits_out(site, answer)}
        now.present = list(answers)
        return [_share(site, answer, member) for site, answer in answers.items()]

    def _sits_out(self, site: RemoteSite, answer: Message) -> bool:
        if cause := answer.fields.get("withheld"):
            step = self._now.known.step.name if self._now.known.step else "custom"
            self._say_once(
                f"site {site.name} sits out some sums of the step {step}, by its rule min_rows: {printable(cause)}."
            )
        return bool(cause)

    def _ask(self, requests: Mapping[RemoteSite, Request], fewest: int | None = None) -> dict[RemoteSite, Message]:
        """One round trip: each site's answer, in order. Sites may be lost in it while the `fewest` remain."""
        for site, request in requests.items():
            site.send(*request)
        start, waiting, told = time.monotonic(), list(requests), 0.0
        answers: dict[RemoteSite, Message] = {}
        while waiting:
            for site in list(waiting):
                try:
                    if answer := site.receive(seconds=0.25 if site is waiting[0] else 0):
                        answers[site] = answer
                        waiting.remove(site)
                    elif time.monotonic() - start > self._deadline:
                        raise site.give_up(f"did not answer within {self._deadline:g} s (`worker_deadline`)")
                except errors.SiteDown as error:
                    waiting.remove(site)
                    if len(answers) + len(waiting) < (fewest or len(requests)):
                        raise
                    self._go_on_without([site], error)
            if waiting and (waited := time.monotonic() - start) > told + self._patience:
                told, names = waited, ", ".join(site.name for site in waiting)
                log.info("Waiting for %s (%.0f s)", names, waited, extra={"progress": True})
        return {site: answers[site] for site in requests if site in answers}

    def _tell_of_small_clients(self, site: RemoteSite, known: _Known) -> None:
        least = site.terms.fields.get("min_rows")
        job = known.step and known.step.job
        if job and job.private and job.privacy.dp_unit == "client" and isinstance(least, int) and least > 1:
            self._say_once(f"site {site.name} leaves any client of under {least} rows out of a private job (min_rows).")

    def _say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("Warning: %s", warning)


def _share(site: RemoteSite, answer: Message, member: tff.Type) -> Value:
    try:
        return values.assemble(member, iter(answer.tensors))
    except ValueError as error:
        raise errors.SiteError(f"site {site.name} sent a faulty answer: {error}.") from None
