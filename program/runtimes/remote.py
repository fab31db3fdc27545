"""The runtimes on TFF's own workers: one started here (`--runtime=tff`), or running ones (`--runtime=remote`).

Each gives a `WorkerContext`, to install as TFF's current context.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import sleep
from typing import Any, TypeVar

import grpc
import tensorflow_federated as tff

from program.runtimes import context
from program.runtimes.embedded import DEFAULT_CACHE_BYTES
from program.runtimes.workers import addresses as addresses_lib
from program.runtimes.workers import site_listing, tls
from program.runtimes.workers.caching_site import CachingSite
from program.runtimes.workers.connection import Endpoint, SiteDown, SiteError
from program.runtimes.workers.remote_site import RemoteSite, Traffic
from program.site import server
from program.site.sandbox import Sandbox
from program_logic import errors
from program_logic.data.population import listing

log = logging.getLogger("fedlight")
T = TypeVar("T")

DEFAULT_DEADLINE_SECONDS = 300.0
DEFAULT_MAX_RETRIES = 6  # With the pauses below, a site has a minute to come back.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 30
_MOST_MOUNTS = 256


class WorkerContext(context.SiteContext):
    """Runs computations on workers, and repeats an invocation during which one of them went down.

    A computation is a pure function of its arguments, so the repeat has the same cohort and gives the same result.
    """

    def __init__(self, workers: Sequence[RemoteSite], max_retries: int, site_names: tuple[str, ...] | None = None):
        """A worker that stands in `workers` several times runs that many sites at once."""
        super().__init__(workers, site_names)
        self.workers, self._max_retries = list(dict.fromkeys(workers)), max_retries
        self._traffic: dict[int, Traffic] = {}

    @property
    def context(self) -> "WorkerContext":
        return self

    def list_clients(self, data: str) -> tuple[listing.Client, ...]:
        """The clients that `data` names: for running workers, a folder at each site or a manifest here."""
        if not self.site_names:
            return listing.list_clients(data)
        return self.with_retries(lambda: site_listing.list_clients(data, {w.endpoint.site: w for w in self.workers}))

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        def attempt() -> Any:
            for worker in self.workers:
                worker.traffic = Traffic()
            result = super(WorkerContext, self).invoke(comp, arg)
            self._traffic[id(comp)] = Traffic(*map(sum, zip(*(w.traffic for w in self.workers), strict=True)))
            return result

        return self.with_retries(attempt)

    def traffic_of(self, comp: tff.Computation) -> Traffic | None:
        """What the latest invocation of `comp` sent to and received from all workers. None if there was none."""
        return self._traffic.get(id(comp))

    def with_retries(self, action: Callable[[], T]) -> T:
        """`action()`, with every worker connected."""
        retries = 0
        while True:
            try:
                list(self._threads.map(RemoteSite.connect, [each for each in self.workers if not each.connected]))
                return action()
            except SiteDown as error:
                if retries == self._max_retries:
                    raise SiteError(
                        f"{error}. Gave up after {retries} {'retry' if retries == 1 else 'retries'}"
                        " (`max_worker_retries`). Once it is back, run the same command to go on."
                    ) from None
                pause = min(_FIRST_PAUSE_SECONDS * 2**retries, _LONGEST_PAUSE_SECONDS)
                log.warning("Retry %d of %d in %d s: %s.", retries + 1, self._max_retries, pause, error)
            finally:
                for worker in self.workers:
                    worker.end_invocation()
            sleep(pause)
            retries += 1

    def close(self) -> None:
        for worker in self.workers:
            worker.close()


@contextlib.contextmanager
def local_worker(
    clients: Sequence[listing.Client],
    deadline_seconds: float = DEFAULT_DEADLINE_SECONDS,
    max_retries: int = DEFAULT_MAX_RETRIES,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
    sites: int | None = None,
) -> Iterator[WorkerContext]:
    """One confined worker on this host. It ends with the block or with this process, however that ends.

    Args:
      clients: All that will be read, for training and for testing. The worker sees only their folders.
      deadline_seconds, max_retries, cache_bytes: As for `remote_workers`.
      sites: How many sites the worker runs at once; by default one for each core.
    """
    real_paths = {client.path: os.path.realpath(client.path) for client in clients}
    folders = {folder for folder in set(map(os.path.dirname, real_paths.values())) if os.path.isdir(folder)}
    if len(folders) > _MOST_MOUNTS:  # Such as a folder for each client. bubblewrap takes only so many.
        folders = {os.path.commonpath(list(folders))}
    count = sites or len(os.sched_getaffinity(0))
    with server.serving_in_background(Sandbox({folder: folder for folder in folders})) as address:
        endpoint = Endpoint("local", address, deadline_seconds, advice="`runtime=embedded` may show the cause")
        worker = CachingSite(endpoint, cache_bytes, {path: real for path, real in real_paths.items() if path != real})
        with contextlib.closing(WorkerContext([worker] * count, max_retries)) as worker_context:
            yield worker_context


@contextlib.contextmanager
def remote_workers(
    addresses: Mapping[str, str],
    tls_dir: str | None = None,
    deadline_seconds: float = DEFAULT_DEADLINE_SECONDS,
    max_retries: int = DEFAULT_MAX_RETRIES,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
) -> Iterator[WorkerContext]:
    """Running workers, one for each site. Nothing is sent until the first use.

    Args:
      addresses: Each site's `HOST:PORT` or `unix:PATH`; `addresses.parse_workers` reads them from `--workers`.
      tls_dir: The coordinator's certificates. Only Unix sockets do without.
      deadline_seconds: The longest that one call may take, which includes a site's whole share of a round.
      max_retries: How often one invocation is repeated after a site went down, before `SiteError` is raised.
      cache_bytes: How much each worker may keep of its parsed clients.
    """
    if not addresses:
        raise errors.UserError("`runtime=remote` needs `workers=SITE=HOST:PORT,...`")
    # Sums merge in this order, so it must not depend on how the flag was written.
    names = tuple(sorted(addresses))
    workers = [CachingSite(_endpoint(site, addresses[site], tls_dir, deadline_seconds), cache_bytes) for site in names]
    with contextlib.closing(WorkerContext(workers, max_retries, names)) as worker_context:
        yield worker_context


def _endpoint(site: str, address: str, tls_dir: str | None, deadline_seconds: float) -> Endpoint:
    if address.startswith(addresses_lib.UNIX):
        return Endpoint(site, address, deadline_seconds)
    if not tls_dir:
        raise errors.UserError(
            f"the worker at {address} can be reached only with `tls_dir`, the coordinator/ folder that"
            " `python -m program.certificates` wrote."
        )
    credentials = grpc.ssl_channel_credentials(**tls.coordinator_credentials(tls_dir))
    return Endpoint(site, address, deadline_seconds, credentials, tls.host_name(site))
