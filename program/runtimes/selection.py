"""Opens the runtime that the flags name."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from program import settings as settings_lib
from program_logic.data.population import listing

if TYPE_CHECKING:
    from program_logic.data.source import SvmlightDataSource

log = logging.getLogger("fedlight")
Clients = tuple[listing.Client, ...]


class Runtime:
    """Lists clients and runs computations. Nothing starts, and TensorFlow is not imported, until it is needed."""

    def __init__(self, settings: settings_lib.Runtime, stack: contextlib.ExitStack) -> None:
        self._settings, self._stack = settings, stack
        self._listed: list[listing.Client] = []
        self._started: _Started | None = None

    @property
    def has_xla(self) -> bool:
        return self._settings.runtime == "embedded"

    def list_clients(self, data: str | None) -> Clients:
        """The clients that `data` names. List all that will be read before asking for a `source`."""
        if data is None:
            return ()
        clients = self._start().list_clients(data) if self._settings.runtime == "remote" else listing.list_clients(data)
        self._listed += clients
        return clients

    def source(self, clients: Sequence[listing.Client], seed: int = 0) -> "SvmlightDataSource":
        """A data source with this runtime's layout of sites. From here on, the runtime is TFF's current context."""
        from program_logic.data.source import SvmlightDataSource

        return SvmlightDataSource(clients, seed, self._start().sites)

    def log_traffic(self, computation: Any) -> None:
        if not self.has_xla and (traffic := self._start().context.traffic_of(computation)):
            log.info("A round moves %s.", traffic)

    def _start(self) -> "_Started":
        if self._started is None:
            import tensorflow_federated as tff

            self._started = self._open()
            tff.framework.set_default_context(self._started.context)
        return self._started

    def _open(self) -> "_Started":
        flags, cache_bytes = self._settings, self._settings.cache_mb << 20
        if flags.runtime == "embedded":
            from program.runtimes import embedded

            context = embedded.EmbeddedContext(cache_bytes=cache_bytes)
            return _Started(context, context.sites, listing.list_clients)
        from program.runtimes import addresses, remote

        limits = flags.worker_deadline, flags.max_worker_retries, cache_bytes
        if flags.runtime == "tff":
            opened = self._stack.enter_context(remote.local_worker(self._listed, *limits))
        else:
            workers = addresses.parse_workers(flags.workers.split(",") if flags.workers else [])
            opened = self._stack.enter_context(remote.remote_workers(workers, flags.tls_dir, *limits))
        return _Started(opened.context, opened.sites, opened.list_clients)


@attrs.frozen
class _Started:
    context: Any
    sites: int | Sequence[str]
    list_clients: Any


@contextlib.contextmanager
def open_runtime(settings: settings_lib.Runtime) -> Iterator[Runtime]:
    """Whatever the runtime starts ends with the block."""
    with contextlib.ExitStack() as stack:
        yield Runtime(settings, stack)
