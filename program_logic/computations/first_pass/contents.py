"""Notices that a client's rows have changed since a run's checkpoint, whatever the file's size and wherever it lies."""

from collections.abc import Mapping
from typing import Any

from program_logic import errors
from program_logic.computations import clients
from program_logic.computations.first_pass import histograms, statistics
from program_logic.data.population import listing
from program_logic.data.source import SvmlightDataSource


async def check_all(
    sources: Mapping[str, SvmlightDataSource | None], loader: clients.ClientLoader, saved: Mapping[str, Any], stop: bool
) -> dict[str, Any]:
    """`check` for each of the `sources` that there is, by its role."""
    return {role: await check(role, each, loader, saved.get(role), stop) for role, each in sources.items() if each}


async def check(
    role: str, source: SvmlightDataSource, loader: clients.ClientLoader, saved: Mapping[str, Any] | None, stop: bool
) -> Mapping[str, Any]:
    """What a checkpoint keeps of the clients' contents, as JSON: a hash of the parsed rows for each site.

    It reads no client if all are on this host, and the file system says that none was touched since `saved`. A site
    that is down keeps its hash.

    Args:
      role: What messages call the clients.
      source: The clients.
      loader: Reads them.
      saved: What this gave for the checkpoint; None for a new run.
      stop: Whether a change raises `UserError`.
    """
    sites = source.sites if isinstance(source.sites, tuple) else ("",)
    stamp = listing.stamp(source.clients)
    if saved and stamp and saved["stamp"] == stamp:
        return saved
    before, found = saved["sites"] if saved else {}, {}
    for site in sites:
        if own := [client for client in source.clients if len(sites) == 1 or client.site == site]:
            part = SvmlightDataSource(own, sites=source.sites)
            sums = await histograms.sum_histograms(part, loader, statistics.build_contents(loader))
            is_up = sums["clients"].sums[0] == len(own)
            found[site] = histograms.sum_of_hashes(sums) if is_up else before.get(site)
    # The sum stays the same when clients move from one site to another.
    unknown = {site for hashes in (before, found) for site in hashes if hashes[site] is None}
    old, new = (sum(value or 0 for site, value in hashes.items() if site not in unknown) for hashes in (before, found))
    if stop and saved and (new - old) % 2**64:
        changed = ", ".join(site for site in found if site and site not in unknown and found[site] != before.get(site))
        raise errors.UserError(
            f"the {role} clients' rows have changed since the checkpoint{f', at {changed}' if changed else ''}. Put "
            "the files back, name another `output_dir`, or go on with the new rows with `on_changed_file=reread`."
        )
    return {"stamp": stamp, "sites": found}
