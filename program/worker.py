"""Serves one site's clients to a coordinator.

  python -m program.worker --data_dir=DIR --listen=0.0.0.0:7443 --tls_dir=certificates/sites/NAME
  python -m program.worker --data_dir=DIR

The first serves a coordinator on another host, over mutual TLS. The second serves this user alone, on a Unix socket.
Either way the computations run in a sandbox that has no network and can only read DIR.
"""

import asyncio
import contextlib
import os
import signal
import socket
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs

from program import cli, flags
from program.runtimes.in_process import allocator
from program.runtimes.workers import addresses, tls
from program.site import server
from program.site.sandbox import Sandbox
from program_logic import errors


@attrs.frozen
class Options:
    data_dir: str | None = flags.path("The folder of this site's clients. The coordinator's relative paths start here.")
    listen: str | None = flags.text(None, "HOST:PORT to serve on; port 0 takes a free one. Needs --tls_dir.")
    tls_dir: str | None = flags.path("This site's folder from `python -m program.certificates`.")
    socket: str | None = flags.path("The Unix socket to serve on without --listen. By default, a temporary one.")


def _work(options: Options) -> None:
    if not options.data_dir:
        raise errors.UserError("name the folder to serve with --data_dir.")
    folder = Path(options.data_dir).resolve()
    if not folder.is_dir():
        raise errors.UserError(f"--data_dir={options.data_dir} is not a folder.")
    if bool(options.listen) != bool(options.tls_dir):
        raise errors.UserError(
            "--listen and --tls_dir go together: a port is served only over mutual TLS."
            " `python -m program.certificates` makes the certificates."
        )
    if options.listen and options.socket:
        raise errors.UserError("give either --listen or --socket.")
    context = _tls_context(options.tls_dir, folder) if options.tls_dir else None
    as_named = os.path.abspath(options.data_dir)
    sandbox = Sandbox({as_named: str(folder)}, working_dir=as_named, keep_log=True)
    asyncio.run(sandbox.check())
    allocator.reuse_large_buffers()
    with _port(options.listen) if options.listen else _unix_socket(options.socket) as (listener, address):
        asyncio.run(_serve_until_stopped(listener, address, sandbox, context))


def _tls_context(tls_dir: str, data_dir: Path) -> ssl.SSLContext:
    if any(path.resolve().is_relative_to(data_dir) for path in tls.files_in(tls_dir)):
        raise errors.UserError("--tls_dir is inside --data_dir, where a coordinator could read the key. Move it out.")
    return tls.server_context(tls_dir)


@contextlib.contextmanager
def _port(address: str) -> Iterator[tuple[socket.socket, str]]:
    host, port = addresses.host_and_port(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        yield listener, f"{address.rpartition(':')[0]}:{listener.getsockname()[1]}"


@contextlib.contextmanager
def _unix_socket(name: str | None) -> Iterator[tuple[socket.socket, str]]:
    with contextlib.ExitStack() as stack:
        path = Path(name or stack.enter_context(tempfile.TemporaryDirectory(prefix="fedlight-")) + "/worker").absolute()
        with socket.socket(socket.AF_UNIX) as probe:
            if path.is_socket() and probe.connect_ex(str(path)) != 0:  # Left by a worker that was killed.
                path.unlink()
        if os.path.lexists(path):
            raise errors.UserError(f"--socket={path} is taken, by a running worker or by a file.")
        os.umask(0o177)  # Private from the moment it exists. The worker makes no other file.
        listener = stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))  # type: ignore[arg-type]
        stack.callback(path.unlink, missing_ok=True)
        yield listener, f"{addresses.UNIX}{path}"


async def _serve_until_stopped(
    listener: socket.socket, address: str, sandbox: Sandbox, context: ssl.SSLContext | None
) -> None:
    serving = asyncio.create_task(server.serve(listener, sandbox, context))
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, serving.cancel)
    print(f"Serving {sandbox.working_dir} at {address}", flush=True)
    with contextlib.suppress(asyncio.CancelledError):
        await serving


def main() -> None:
    cli.run(Options, _work, __doc__)


if __name__ == "__main__":
    main()
