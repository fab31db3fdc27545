"""Opens the runtime that the settings name."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from program import settings as settings_lib
from program_logic.data.population import listing

log = logging.getLogger("fedlight")
Clients = tuple[listing.Client, ...]


class Runtime:
    """Lists clients and runs computations. Nothing starts, and TensorFlow is not imported, until it is needed."""

    def __init__(self, settings: settings_lib.Runtime, stack: contextlib.ExitStack, state_dir: Path | None) -> None:
        self._settings, self._stack, self._state_dir = settings, stack, state_dir
        self._listed: list[listing.Client] = []
        self.has_xla = settings.runtime == "embedded"

    def list_clients(self, data: str | None, tables: bool = False) -> Clients:
        """The clients that `data` names, CSV files if `tables`. List all before asking for a `source`."""
        lister = self.context if self._settings.runtime == "remote" else listing
        clients = lister.list_clients(data, tables=tables) if data else ()
        self._listed += clients
        return clients

    def source(self, clients: Sequence[listing.Client], seed: int = 0) -> Any:
        """A `SvmlightDataSource` with this runtime's layout of sites."""
        from program_logic.data.source import SvmlightDataSource

        return SvmlightDataSource(clients, seed, self.context.sites)

    def log_traffic(self, computation: Any) -> None:
        if not self.has_xla and (traffic := self.context.traffic_of(computation)):
            trips = f", in {traffic.round_trips} round trip{'s' * (traffic.round_trips != 1)}"
            log.info(
                "A round moves %s bytes to the workers and %s from them%s.", *(f"{n:,}" for n in traffic[:2]), trips
            )

    @functools.cached_property
    def context(self) -> Any:
        """Starts the runtime, and makes it this thread's current TFF context until the runtime is closed."""
        import tensorflow_federated as tff

        from program.runtimes import embedded
        from program.runtimes.in_process import graphs

        flags, enter = self._settings, self._stack.enter_context
        enter(graphs.without_stack_traces())
        limits = flags.worker_deadline, flags.max_worker_retries, flags.cache_mb << 20
        install = tff.framework.get_context_stack().install
        if flags.runtime == "embedded":
            return enter(install(embedded.EmbeddedContext(None, limits[2], flags.on_changed_file)))
        from program.runtimes import remote
        from program.runtimes.workers import addresses

        if flags.runtime == "tff":
            context = enter(remote.local_worker(self._listed, *limits, on_changed_file=flags.on_changed_file))
        else:
            workers = addresses.parse_workers(flags.workers.split(",") if flags.workers else [])
            same = {
                name: getattr(flags, name)
                for name in ("listen", "min_sites", "on_changed_file", "on_missing_folder", "secure_aggregation")
            }
            record = self._state_dir and self._state_dir / ".attendance.jsonl"
            context = enter(remote.remote_workers(workers, flags.tls_dir, *limits, attendance_file=record, **same))
        return enter(install(context))


@contextlib.contextmanager
def open_runtime(settings: settings_lib.Runtime, state_dir: Path | None = None) -> Iterator[Runtime]:
    """Whatever the runtime starts ends with the block. Use it from the thread that opened it.

    Args:
      settings: Which runtime, and its limits.
      state_dir: Where it may keep what a resumed run needs.
    """
    with contextlib.ExitStack() as stack:
        yield Runtime(settings, stack, state_dir)
