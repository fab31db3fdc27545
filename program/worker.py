"""Serves one site's clients to a coordinator, within the site's own policy.

  python -m program.worker --data_dir=DIR --tls_dir=TLS --connect=HOST:7443
  python -m program.worker --data_dir=DIR --tls_dir=TLS --listen=0.0.0.0:7443
  python -m program.worker --data_dir=DIR

The first dials out and opens no port, and the second waits to be called, both over mutual TLS. The third serves this
user alone, on a Unix socket. Add --check to test the set-up and every file.

The exit status is 0 when it was told to stop, 1 for a mistake to mend, and 75 for a fault that may pass.
"""

import concurrent.futures
import contextlib
import errno
import hashlib
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs

from program import cli, flags
from program.outputs import durable
from program.runtimes.in_process import allocator
from program.runtimes.workers import addresses, tls
from program.site import audit_log, checks, policy, service, session
from program.site.engine import relay, sandbox
from program_logic import errors

log = logging.getLogger("fedlight")


@attrs.frozen
class Options:
    data_dir: str | None = flags.path("The folder of this site's clients. The coordinator's relative paths start here.")
    connect: str | None = flags.text(None, "The HOST:PORT of a coordinator's --listen, to dial. Needs --tls_dir.")
    listen: str | None = flags.text(None, "HOST:PORT to serve on; port 0 takes a free one. Needs --tls_dir.")
    tls_dir: str | None = flags.path("This site's folder from `python -m program.certificates`.")
    socket: str | None = flags.path("The Unix socket to serve on. With --connect, it serves only the health service.")
    policy: str | None = flags.path("A YAML file of what this site allows. Changes to it hold at once.")
    audit_log: str | None = flags.path("Where each request is recorded. By default, under ~/.local/state/fedlight.")
    check: bool = flags.switch(False, "Test the sandbox, the certificates, the policy and every data file, and exit.")

    def __attrs_post_init__(self) -> None:
        if not self.data_dir:
            raise errors.UserError("name the folder to serve with --data_dir.")
        if self.listen and (self.socket or self.connect):
            raise errors.UserError(f"give either --listen or --{'socket' if self.socket else 'connect'}.")
        if bool(self.listen or self.connect) != bool(self.tls_dir) and not (self.check and self.tls_dir):
            raise errors.UserError(
                "--tls_dir goes with --listen or --connect: the network is used only over mutual TLS."
                " `python -m program.certificates` makes the certificates."
            )
        if address := self.listen or self.connect:
            addresses.host_and_port(address)


def _work(options: Options) -> None:
    data_dir = os.path.abspath(options.data_dir or "")
    if not os.path.isdir(data_dir):
        raise errors.UserError(f"--data_dir={options.data_dir} is not a folder.")
    if os.geteuid() == 0:
        log.warning("Warning: the worker runs as root. Give it a user of its own, who can read nothing but the data.")
    confinement = sandbox.Sandbox({data_dir: os.path.realpath(data_dir)}, working_dir=data_dir, keep_log=True)
    if options.check:
        checks.report(
            {
                "sandbox": lambda: checks.check_sandbox(confinement),
                "certificates": lambda: checks.check_certificates(_credentials(options), options.connect),
                "policy": lambda: checks.check_policy(policy.load_policy(options.policy)),
                "audit log": lambda: checks.check_audit_log(_audit_log(options)),
                "data": lambda: checks.check_data(data_dir, options.policy),
            }
        )
        return
    credentials, rules, log_path = _credentials(options), policy.PolicyFile(options.policy), _audit_log(options)
    allocator.reuse_large_buffers()
    with relay.serving_in_background(confinement) as engines:
        _serve_until_stopped(options, session.Site(data_dir, rules, log_path, engines, confinement, credentials))


def _serve_until_stopped(options: Options, site: session.Site) -> None:
    stopped = concurrent.futures.Future[None]()
    ends = [stopped]
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: None if stopped.done() else stopped.set_result(None))
    with contextlib.ExitStack() as stack:
        if options.listen:
            where = f"at {stack.enter_context(service.listening(site, options.listen))}"
        elif options.socket or not options.connect:
            address = stack.enter_context(_free_socket(options.socket))
            where = f"at {stack.enter_context(service.listening(site, address, health_only=bool(options.connect)))}"
        if options.connect:
            ends.append(stack.enter_context(service.dialling(site, options.connect)))
            where = f"to the coordinator at {options.connect}"
        log.info("The audit log is %s", site.audit_log)
        print(f"Serving {site.data_dir} {where}", flush=True)
        while not (ended := concurrent.futures.wait(ends, 1, concurrent.futures.FIRST_COMPLETED).done):
            pass  # Another thread may have got the signal, whose handler runs only when this one wakes.
        ended.pop().result()


def _credentials(options: Options) -> tls.Credentials | None:
    if not options.tls_dir:
        return None
    if _is_served(Path(options.tls_dir, tls.KEY), options):
        raise errors.UserError("--tls_dir is inside --data_dir, where a coordinator could read the key. Move it out.")
    for folder in sandbox.CODE_FOLDERS:
        if Path(options.tls_dir, tls.KEY).resolve().is_relative_to(os.path.realpath(folder)):
            raise errors.UserError(f"--tls_dir is inside {folder}, which an engine can read. Move it out.")
    credentials = tls.Credentials(options.tls_dir, tls.SITE)
    if options.connect:
        credentials.check_both_directions("connect")
    return credentials


def _audit_log(options: Options) -> Path:
    """The log's path, once it is known that it can be written. Each data folder has a default one of its own."""
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "fedlight")
    name = hashlib.sha256(os.fsencode(os.path.realpath(options.data_dir or ""))).hexdigest()[:12]
    path = Path(options.audit_log or state / f"audit-{name}.jsonl").absolute()
    if _is_served(path, options):
        raise errors.UserError(f"the audit log {path} would be inside --data_dir. Name another with --audit_log.")
    with errors.prefixed("cannot keep the --audit_log", OSError):
        durable.make_folder(path.parent, 0o700)
        audit_log.append(path, None)
    return path


def _is_served(path: Path, options: Options) -> bool:
    return path.resolve().is_relative_to(os.path.realpath(options.data_dir or ""))


@contextlib.contextmanager
def _free_socket(name: str | None) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        path = Path(name or stack.enter_context(tempfile.TemporaryDirectory(prefix="fedlight-")) + "/worker").absolute()
        with socket.socket(socket.AF_UNIX) as probe:
            if path.is_socket() and probe.connect_ex(str(path)) != 0:  # Left by a worker that was killed.
                path.unlink()
            if os.path.lexists(path):
                raise errors.UserError(f"--socket={path} is taken, by a running worker or by a file.")
            probe.bind(str(path))  # gRPC does not say why it cannot bind. It replaces this one.
        os.umask(0o077)  # Private from the moment it exists.
        stack.callback(path.unlink, missing_ok=True)
        yield f"{addresses.UNIX}{path}"


def _work_or_exit(options: Options) -> None:
    try:
        _work(options)
    except errors.UserError:
        raise
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.ENOENT, None):
            raise
        log.error("error: %s", error)  # Such as a port that is still in use, or an address that is not up yet.
        sys.exit(os.EX_TEMPFAIL)
    except Exception:
        log.exception("The worker failed.")
        sys.exit(os.EX_TEMPFAIL)


def main() -> None:
    cli.run(Options, _work_or_exit, __doc__)


if __name__ == "__main__":
    main()
