"""What the benchmarks across sites share: running workers, and a relay that stands for a long distance."""

import asyncio
import contextlib
import csv
import json
import pathlib
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from benchmarks import measure

RELAY_SECONDS = 0.05


@contextlib.contextmanager
def relay(address: str, host: str = "127.0.0.1") -> Iterator[str]:
    """An address on `host` that leads to `address`, with every byte held back for half of `RELAY_SECONDS` each way."""
    loop = asyncio.new_event_loop()

    async def forward(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while chunk := await source.read(2**20):
                loop.call_later(RELAY_SECONDS / 2, target.write, chunk)
        loop.call_later(RELAY_SECONDS / 2, target.close)

    async def attend(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_connection(*address.split(":"), limit=2**20)
        except OSError:  # A site may dial before its server is up.
            writer.close()
            return
        await asyncio.gather(forward(reader, far_writer), forward(far_reader, writer))

    server = loop.run_until_complete(asyncio.start_server(attend, host, 0, limit=2**20))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield f"{host}:{server.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(server.close)


class Worker:
    """A running `program.worker` that listens on `host`, at `address`. `prefix` goes before its command."""

    def __init__(self, data_dir: pathlib.Path, tls_dir: pathlib.Path, host: str, prefix: Sequence[str] = ()) -> None:
        # With one row enough, every layout sums the same clients.
        (policy := tls_dir / "policy.yaml").write_text(json.dumps({"min_rows": 1}))
        flags = {"data_dir": data_dir, "tls_dir": tls_dir, "policy": policy, "audit_log": tls_dir / "audit.jsonl"}
        self._command = [*prefix, sys.executable, "-m", "program.worker", *measure.words(flags)]
        self.address = f"{host}:0"
        self._start()

    def kill_and_restart(self) -> None:
        self._process.kill()
        self._process.wait()
        self._start()

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _start(self) -> None:
        command = [*self._command, f"--listen={self.address}"]
        self._process = subprocess.Popen(command, cwd=measure.ROOT, stdout=subprocess.PIPE, text=True)
        assert self._process.stdout is not None
        with self._process.stdout as output:
            self.address = (output.readline() or sys.exit("A worker did not start.")).split()[-1]


@contextlib.contextmanager
def worker(data_dir: pathlib.Path, tls_dir: pathlib.Path) -> Iterator[str]:
    """The address of a running worker on this host."""
    with contextlib.closing(Worker(data_dir, tls_dir, "127.0.0.1")) as running:
        yield running.address


def manifests(workload: pathlib.Path, sites: Sequence[str], folder: pathlib.Path, under: str = "") -> dict[str, object]:
    """Deals the clients to `sites` in turn, and returns the flags that name them.

    The manifests are written to `folder`. `under` is the workload's path from the workers' `data_dir`.
    """
    flags: dict[str, object] = {}
    for split in ("train", "test"):
        flags[f"{split}_data"] = manifest = folder / f"{split}.csv"
        files = sorted(path.name for path in (workload / split).iterdir())
        rows = [(file, pathlib.Path(under, split, file), sites[n % len(sites)]) for n, file in enumerate(files)]
        with manifest.open("w", newline="") as stream:
            csv.writer(stream).writerows([("client_id", "path", "site"), *rows])
    return flags
