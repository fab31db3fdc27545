"""The runtimes on TFF's own workers: one started here (`--runtime=tff`), or running ones (`--runtime=remote`).

with remote_workers({"north": "north.example.org:7443"}, "certificates/coordinator") as runtime:
    source = SvmlightDataSource(runtime.list_clients("train"), sites=runtime.sites)
    with tff.framework.get_context_stack().install(runtime.context):
        ...  # Build computations without XLA, and run them.
"""

import concurrent.futures
import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import sleep
from typing import Any, TypeVar

import attrs
import grpc
import tensorflow_federated as tff

from program.runtimes import addresses as addresses_lib
from program.runtimes import allocator, context, server, site_listing, tls
from program.runtimes.caching_site import CachingSite
from program.runtimes.confinement import Sandbox
from program.runtimes.connection import Endpoint, SiteDown, SiteError
from program.runtimes.embedded import DEFAULT_CACHE_BYTES
from program.runtimes.remote_site import RemoteSite, Traffic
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

    def __init__(self, sites: Sequence[RemoteSite], max_retries: int):
        """A worker that stands in `sites` several times runs that many sites at once."""
        super().__init__(sites)
        allocator.reuse_large_buffers()
        self.workers, self._max_retries = list(dict.fromkeys(sites)), max_retries
        self._traffic: dict[int, Traffic] = {}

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
        for retries in itertools.count():
            try:
                self._connect()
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
        raise AssertionError("unreachable")

    def close(self) -> None:
        for worker in self.workers:
            worker.close()

    def _connect(self) -> None:
        if absent := [worker for worker in self.workers if not worker.connected]:
            with concurrent.futures.ThreadPoolExecutor(len(absent)) as threads:
                list(threads.map(lambda worker: worker.connect(), absent))


@attrs.frozen
class Runtime:
    """What a program needs of a runtime.

    Attributes:
      context: Runs computations. They must be built without XLA.
      sites: The layout to give a data source: how many sites there are, or their names.
      list_clients: The clients that a `--train_data` or `--test_data` names.
    """

    context: WorkerContext
    sites: int | tuple[str, ...]
    list_clients: Callable[[str], tuple[listing.Client, ...]]


@contextlib.contextmanager
def local_worker(
    clients: Sequence[listing.Client],
    deadline_seconds: float = DEFAULT_DEADLINE_SECONDS,
    max_retries: int = DEFAULT_MAX_RETRIES,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
    sites: int | None = None,
) -> Iterator[Runtime]:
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
            yield Runtime(worker_context, count, listing.list_clients)


@contextlib.contextmanager
def remote_workers(
    addresses: Mapping[str, str],
    tls_dir: str | None = None,
    deadline_seconds: float = DEFAULT_DEADLINE_SECONDS,
    max_retries: int = DEFAULT_MAX_RETRIES,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
) -> Iterator[Runtime]:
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
    workers = {
        site: CachingSite(_endpoint(site, addresses[site], tls_dir, deadline_seconds), cache_bytes)
        for site in sorted(addresses)
    }
    with contextlib.closing(WorkerContext(list(workers.values()), max_retries)) as worker_context:
        yield Runtime(
            worker_context,
            tuple(workers),
            lambda data: worker_context.with_retries(lambda: site_listing.list_clients(data, workers)),
        )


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
