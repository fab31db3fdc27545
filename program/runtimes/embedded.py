"""The default runtime: every site is a thread of this process. It opens no port and starts no child."""

import os

from program.runtimes import context
from program.runtimes.in_process import loading

DEFAULT_CACHE_BYTES = 4 * 2**30


class EmbeddedContext(context.SiteContext):
    """Runs computations in this process.

    Args:
      sites: How many threads run clients, by default one for each core.
      cache_bytes: The memory for parsed clients. Those that do not fit are parsed each time.
      on_changed_file: "stop" raises `UserError` for a file that differs from when this context first read it, as the
        commands do. The default suits a context that outlives a run.
    """

    supports_xla = True

    def __init__(
        self, sites: int | None = None, cache_bytes: int = DEFAULT_CACHE_BYTES, on_changed_file: str = "reread"
    ) -> None:
        files = loading.ClientFiles(cache_bytes, on_changed_file)
        self.cache = files.cache
        super().__init__(
            [loading.LoadingSite(files.graphs, files) for _ in range(sites or len(os.sched_getaffinity(0)))]
        )
