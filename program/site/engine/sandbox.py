"""Runs an *engine* in a bubblewrap sandbox: TFF's executor service, or `xla_engine`.

TFF's runs any graph for anyone who reaches its port, and listens on every interface. Here it has a network
with nothing but its own loopback, no right to write, and sight of the data folders and the system's libraries.
"""

import asyncio
import contextlib
import importlib.metadata
import os
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from multiprocessing import connection
from pathlib import Path

import attrs
import psutil

import program
import program_logic
from program.runtimes.in_process import allocator
from program_logic import errors

_PORT = 10000  # Inside the sandbox's own network, so always free.
_START_SECONDS = 60
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_TFF = importlib.metadata.distribution("tensorflow-federated")  # Found without the seconds that an import takes.
_ENGINE = str(_TFF.locate_file("tensorflow_federated/data/worker_binary"))
_PYTHON_LIBRARIES = Path(sysconfig.get_path("stdlib")).parent
_INSTALLED = [str(_TFF.locate_file("")), *site.getsitepackages(), site.getusersitepackages()]
_OWN = [Path(package.__file__ or "").resolve().parent for package in (program, program_logic)]
CODE_FOLDERS = [str(_PYTHON_LIBRARIES), *_INSTALLED, *map(str, _OWN)]  # What `xla_engine` sees.
_ENVIRONMENT = {
    **allocator.ENVIRONMENT,
    "LD_LIBRARY_PATH": str(_PYTHON_LIBRARIES),
    "PYTHONHOME": sys.base_prefix,
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TF_ENABLE_ONEDNN_OPTS": "0",
}

# A socket belongs for good to the network in which it was made. The sandbox makes one, hands it out over its
# standard input and becomes the engine: that socket is then the only way in.
_HAND_OUT_A_SOCKET = """
import os, socket, sys
way_out, way_in = socket.socket(fileno=0), socket.socket()
socket.send_fds(way_out, [b"."], [way_in.fileno()])
os.execv(sys.argv[1], sys.argv[1:])
"""


@attrs.frozen
class Sandbox:
    """What an engine sees.

    Attributes:
      folders: Each read-only folder's absolute path inside the sandbox, and its path on the host.
      working_dir: Where relative paths start.
      keep_log: Whether the engine's log, which may quote data, goes to this process's standard error.
    """

    folders: Mapping[str, str]
    working_dir: str = "/"
    keep_log: bool = False

    async def check(self) -> None:
        """Raises a `UserError` that says why, unless an engine starts here."""
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                async with self.engine(log.fileno()) as way_in:
                    way_in.close()
            except errors.UserError as error:
                log.seek(0)
                raise errors.UserError(f"{error}\n{log.read()[-500:]}".strip()) from None

    @contextlib.asynccontextmanager
    async def engine(self, log: int | None = None) -> AsyncIterator[socket.socket]:
        """Starts an engine and gives the one connection to it.

        The engine ends with the block, or with the calling thread, however that ends.
        """
        engine = os.path.realpath(_ENGINE)
        arguments = ["-I", "-S", "-c", _HAND_OUT_A_SOCKET, engine, f"--port={_PORT}"]
        with self._python(arguments, [engine], {}, log) as (channel, process):
            yield await _connect(channel, process)

    @contextlib.contextmanager
    def xla_engine(self) -> Iterator[connection.Connection]:
        """As `engine`, for `xla_engine`. It sees the installed packages in place of `folders`."""
        environment = {"PYTHONPATH": os.pathsep.join([str(_OWN[0].parent), *_INSTALLED]), "TF_CPP_MIN_LOG_LEVEL": "3"}
        arguments = ["-P", "-S", "-Wignore", "-m", "program.site.engine.xla_engine"]
        with Sandbox({}, keep_log=self.keep_log)._python(arguments, CODE_FOLDERS, environment) as (channel, _):
            yield connection.Connection(os.dup(channel.fileno()))

    @contextlib.contextmanager
    def _python(
        self, arguments: list[str], visible: list[str], environment: dict[str, str], log: int | None = None
    ) -> Iterator[tuple[socket.socket, subprocess.Popen]]:
        """Runs Python in the sandbox, with the other end of a socket as its standard input."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = subprocess.Popen(
                    [*self._command(visible), *arguments],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=log or (None if self.keep_log else subprocess.DEVNULL),
                    env=_ENVIRONMENT | environment,
                    start_new_session=True,  # Ctrl-C must let the round finish, and the terminal is not the engine's.
                )
            try:
                yield ours, process
            finally:
                _end(process)

    def _command(self, visible: list[str]) -> list[str]:
        bubblewrap = shutil.which("bwrap")
        if bubblewrap is None:
            raise errors.UserError(
                "cannot confine the worker: bwrap is not on PATH. Install bubblewrap (apt install bubblewrap)."
            )
        python = os.path.realpath(sys.executable)
        programs = [python, os.path.dirname(os.__file__), *map(str, _PYTHON_LIBRARIES.glob("libpython3*"))]
        command = [bubblewrap, "--unshare-all", "--cap-drop", "ALL", "--as-pid-1", "--die-with-parent"]
        for path in (*_SYSTEM_LIBRARIES, *programs, *visible):
            command += ["--ro-bind-try", path, path]
        command += ["--dev-bind", "/dev/urandom", "/dev/urandom", "--dir", self.working_dir]
        command += ["--symlink", "/engine", "/proc/self/exe"]  # XLA must be able to read this link. It leads nowhere.
        for inside, on_host in sorted(self.folders.items()):
            command += ["--ro-bind", on_host, inside]
        command += ["--remount-ro", "/", "--chdir", self.working_dir]
        return [*command, python]


async def _connect(channel: socket.socket, process: subprocess.Popen) -> socket.socket:
    """Takes the sandbox's socket from `channel`, and connects it as soon as the engine listens."""
    channel.settimeout(_START_SECONDS)
    _, descriptors, _, _ = await asyncio.to_thread(socket.recv_fds, channel, 1, 1)
    if not descriptors:
        raise errors.UserError(
            "cannot confine the worker: bubblewrap could not make its sandbox. It needs user namespaces, which some"
            " containers and security policies turn off."
        )
    way_in = socket.socket(fileno=descriptors[0])
    for _ in range(100 * _START_SECONDS):
        if way_in.connect_ex(("127.0.0.1", _PORT)) == 0:
            return way_in
        if process.poll() is not None:
            break
        await asyncio.sleep(0.01)
    way_in.close()
    raise errors.UserError("TFF's worker_binary did not start in the sandbox.")


def _end(bubblewrap: subprocess.Popen) -> None:
    """Kills the engine first, so that bubblewrap reaps it: in a container, nothing else might."""
    if bubblewrap.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
            for engine in psutil.Process(bubblewrap.pid).children():
                engine.kill()
            bubblewrap.wait(timeout=2)
    bubblewrap.kill()
    bubblewrap.wait()
