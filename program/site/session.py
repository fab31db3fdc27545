"""Answers one link's requests: each is judged by the policy, carried out, recorded, and only then answered.

TensorFlow is imported when a computation is first asked for.
"""

import contextlib
import gc
import hashlib
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from program.runtimes.secure import integers
from program.runtimes.workers import links, messages, tls
from program.runtimes.workers.messages import Message
from program.site import approval, audit_log, policy
from program.site.data_folder import DataFolder
from program.site.engine.sandbox import Sandbox
from program.site.policy import Policy, Refused
from program.site.sums import masking
from program_logic import errors

if TYPE_CHECKING:
    from program.site.sums import computing

log = logging.getLogger("fedlight")

_REQUESTS = "hello", "list", "links", "prepare", "sum", "alone", "peers", "share", "confirm", "unmask"
_MOST_COMPUTATIONS = 1000
_HELLO_SECONDS = 30  # A caller who is not admitted cannot keep one of the few links.


@attrs.frozen
class Site:
    """What a worker's links share.

    Attributes:
      data_dir: The folder of clients.
      policy: The operator's rules.
      audit_log: Where each request is recorded.
      engines: From `relay.serving_in_background`.
      sandbox: What starts those, and the engine that has XLA.
      credentials: None on a Unix socket.
    """

    data_dir: str
    policy: policy.PolicyFile
    audit_log: Path
    engines: str
    sandbox: Sandbox
    credentials: tls.Credentials | None = None

    @property
    def ledger(self) -> Path:
        return self.audit_log.with_suffix(".privacy")

    @property
    def unapproved(self) -> Path:
        return self.audit_log.parent / "unapproved"


class Session:
    """One link to a coordinator, whose certificate is `caller`; None on a Unix socket."""

    def __init__(self, site: Site, link: links.Link, caller: tls.Holder | None) -> None:
        self._site, self._link, self._caller = site, link, caller
        self._names = (caller.name, caller.fingerprint) if caller else ("local",)
        self._folder = DataFolder(site.data_dir)
        self._hello: Message | None = None
        self._masker = masking.Masker(site.credentials)
        self._latest: tuple[computing.Prepared, computing.Share] | None = None  # To encode it again.
        self._said: set[str] = set()
        self._computer: computing.Computer | None = None
        self._prepared: dict[int, tuple[computing.Prepared, dict[str, Any]]] = {}

    def serve(self) -> None:
        """Returns when the link ends, and leaves nothing of it behind."""
        self._link.ended.add_done_callback(lambda _: self._end_engine())  # Also in the middle of a computation.
        patience = time.monotonic() + _HELLO_SECONDS
        try:
            with contextlib.suppress(links.Closed):
                while self._hello or time.monotonic() < patience:
                    if request := self._link.receive(_HELLO_SECONDS):
                        self._link.send(self._answer(request))
        finally:
            self._link.close()
            self._end_engine()
            if self._computer:  # It is part of a cycle, and a worker seldom collects those.
                self._computer = self._latest = None
                gc.collect()

    def _answer(self, content: bytes) -> bytes:
        entry: dict[str, Any] = {"caller": " ".join(self._names)}
        fields: dict[str, Any]
        number, tensors = None, ()
        try:
            request = messages.decode(content)
            number = request.get("id", int)
            fields, tensors = self._carry_out(request, entry)
        except Exception as error:
            fields = _explain(error)
            entry |= {"decision": "refused" if "refused" in fields else "failed", "rule": fields.get("refused")}
        answer = messages.encode({**fields, "id": number}, tensors)
        try:
            audit_log.append(self._site.audit_log, audit_log.Entry(**entry, bytes=len(answer)))
        except (OSError, errors.UserError) as error:
            log.error("Nothing is sent, since the audit log cannot be written: %s", error)
            return messages.encode({"id": number, "refused": "audit_log", "message": "the log cannot be written"})
        return answer

    def _carry_out(self, request: Message, entry: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        kind = request.get("request", str)
        entry["step"] = kind if kind in _REQUESTS else None
        rules = self._admit()
        if kind == "hello" and not self._hello:
            return self._greet(request, rules), ()
        if self._hello and kind == "list":
            return {
                "clients": self._folder.list_clients(
                    request.get("folder", str), rules, bool(request.fields.get("tables"))
                )
            }, ()
        if self._hello and kind == "links":
            return {"names": self._folder.first_names(request.texts("paths"), rules)}, ()
        if self._hello and kind == "prepare":
            return self._prepare(request, rules, entry), ()
        if self._hello and kind == "sum":
            return self._sum(request, rules, entry)
        if self._hello and kind == "alone":
            return self._train_alone(request, rules, entry), ()
        with _reading_fields():
            if self._hello and kind == "peers":
                self._masker.meet(request.get("peers", list))
                return {}, ()
            if self._hello and kind == "share":
                return self._masker.share(request.fields, rules), ()
            if self._hello and kind == "confirm":
                return {"signature": self._masker.confirm(request.get("survivors", list))}, ()
            if self._hello and kind == "unmask":
                return {"shares": self._masker.unmask(request.get("signatures", list))}, ()
        raise messages.Malformed("a link begins with hello, and goes on with the other requests")

    def _admit(self) -> Policy:
        try:
            rules = self._site.policy.current()
            if self._caller and self._site.credentials:
                self._site.credentials.check(self._caller)
        except tls.Untrusted as error:
            raise Refused("certificate", f"the coordinator is not admitted: {error}") from None
        except errors.UserError as error:
            log.error("%s", error)
            raise Refused("policy", "the worker's policy or revocation list is faulty, as its log explains") from None
        if self._caller and self._caller.role != tls.COORDINATOR:
            raise Refused("certificate", "only a coordinator may ask, and this certificate is not a coordinator's")
        rules.check_caller(*self._names)
        return rules

    def _greet(self, request: Message, rules: Policy) -> dict[str, Any]:
        theirs = request.fields.get("version"), request.fields.get("protocol")
        if theirs != (messages.VERSION, messages.PROTOCOL):
            raise Refused(
                "version",
                f"the worker runs fedlight {messages.VERSION} (protocol {messages.PROTOCOL}), and the coordinator"
                f" {theirs[0]} (protocol {theirs[1]}). Run the same at both ends",
            )
        if len(request.get("site", str)) > 256 or min(request.get("cache_bytes", int), request.get("since", int)) < 0:
            raise messages.Malformed("a field is out of range")
        self._hello = request
        if self._caller:
            self._caller.warn_of_expiry("the coordinator's")
        log.info("Linked to %s.", " ".join(self._names))
        terms = {name: getattr(rules, name) for name in ("min_rows", "min_sites", "site_metrics", "adds_all_noise")}
        return {"now": time.time_ns(), "introduction": self._masker.introduction(), **terms}

    def _prepare(self, request: Message, rules: Policy, entry: dict[str, Any]) -> dict[str, Any]:
        from program.site.sums import computing

        # A job keeps its name in the log when the first pass completes it.
        asked = (
            [request.get("job", dict).get(part) for part in ("settings", "files")] if "job" in request.fields else None
        )
        content = (
            json.dumps(asked, sort_keys=True).encode() if asked else b"".join(t.tobytes() for t in request.tensors)
        )
        entry["job"] = hashlib.sha256(content).hexdigest()[:16]
        if len(content) > approval.MOST_BYTES or len(self._prepared) >= _MOST_COMPUTATIONS:
            raise Refused(
                "job", f"a link may have {_MOST_COMPUTATIONS} computations of {approval.MOST_BYTES >> 20} MiB"
            )
        prepared = computing.prepare(request, rules, self._site.unapproved)
        _check(prepared, rules)
        self._engine(rules).check(prepared)
        step = request.fields["step"] if "job" in request.fields else policy.CUSTOM
        if step == "histograms":
            step = request.fields["arguments"][0]["function"]
        self._prepared[request.get("computation", int)] = prepared, {"job": entry["job"], "step": step}
        return {}

    def _sum(self, request: Message, rules: Policy, entry: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        if request.get("computation", int) not in self._prepared:
            raise messages.Malformed("the computation has not been prepared")
        prepared, names = self._prepared[request.get("computation", int)]
        entry |= names
        _check(prepared, rules)
        computer, asked = self._engine(rules), request.fields.get("masks")
        if asked is None and not prepared.per_client:
            rules.check_unmasked(prepared.kind)
        with _reading_fields():
            masks = None if asked is None else self._masker.masks_for(asked, rules)
        if not request.fields.get("again"):
            self._latest, shares = None, masks.terms.noise_shares if masks else 1
            try:
                share = computer.sum(prepared, rules, request.get("aggregation", int), request.tensors, shares)
            finally:
                entry["rows"] = computer.rows
            if not share.noised:  # A share of noise is enough only under the masks that it was drawn for.
                self._latest = prepared, share
        elif self._latest and self._latest[0] is prepared:
            share, entry["rows"] = self._latest[1], computer.rows
        else:
            raise messages.Malformed("there is no such sum to send again")
        if share.withheld:
            entry |= {"decision": "refused", "rule": "min_rows"}
            self._say_once(f"Sitting out by the rule min_rows: {share.withheld}.")
        if masks is None:
            return {"withheld": share.withheld}, share.leaves()
        with _reading_fields():
            blocks = share.blocks(masks.terms.layout)
        masks.apply(blocks)
        entry["sites"] = masks.terms.threshold
        return {"withheld": share.withheld}, list(map(integers.on_wire, blocks))

    def _say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s", warning)

    def _train_alone(self, request: Message, rules: Policy, entry: dict[str, Any]) -> dict[str, Any]:
        from program.site.sums import alone

        if request.get("computation", int) not in self._prepared:
            raise messages.Malformed("the computation has not been prepared")
        prepared, names = self._prepared[request.get("computation", int)]
        entry["job"] = names["job"]
        _check(prepared, rules)
        line = alone.answer(request, prepared.computation, self._folder, rules, self._link.ended.done)
        if rules.secure_aggregation or rules.min_sites > 1:  # The line is this site's own, and cannot be masked.
            line = {}
        entry["rows"] = line.get("held_out_rows")
        return line

    def _engine(self, rules: Policy) -> "computing.Computer":
        from program.runtimes.in_process import loading
        from program.site.sums import computing

        if self._computer is None:
            assert self._hello
            cache_bytes = min(self._hello.get("cache_bytes", int), rules.cache_mb << 20)
            files = loading.ClientFiles(
                cache_bytes, self._hello.get("on_changed_file", str), self._hello.get("since", int), rules.min_rows
            )
            self._computer = computing.Computer(
                self._hello.get("site", str),
                self._site.engines,
                self._site.sandbox,
                self._folder,
                files,
                self._site.ledger,
            )
        return self._computer

    def _end_engine(self) -> None:
        if computer := self._computer:
            computer.close()


def _check(prepared: "computing.Prepared", rules: Policy) -> None:
    rules.check_job(prepared.kind, prepared.weights)
    approval.check_approved(rules, prepared.code)


@contextlib.contextmanager
def _reading_fields() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError):
        raise messages.Malformed("a field of secure aggregation is missing, or does not fit") from None


def _explain(error: Exception) -> dict[str, Any]:
    """Tells the operator, and returns what the coordinator is told. Only fedlight's own words are passed on."""
    if isinstance(error, messages.Malformed):
        error = Refused("protocol", str(error))
    if isinstance(error, Refused):
        log.warning("Refused by the rule %s: %s.", error.rule, messages.printable(error))
        return {"refused": error.rule, "message": str(error)}
    if isinstance(error, errors.UserError):
        log.warning("A request failed: %s", messages.printable(error))
        kinds = {errors.SiteDown: "engine", errors.DataError: "data"}
        return {"failed": kinds.get(type(error), "request"), "message": str(error)}  # type: ignore[arg-type]
    log.error("A request failed.", exc_info=error)
    return {"failed": "request", "message": f"the worker failed ({type(error).__name__}). Its log has the cause."}
