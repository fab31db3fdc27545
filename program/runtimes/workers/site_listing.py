"""Finds which clients each site holds: from a manifest, or from what each site lists in a folder."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence

import attrs

from program_logic import errors
from program_logic.data.population import listing

log = logging.getLogger("fedlight")


def from_folders(folder: str, names: Mapping[str, Sequence[str]], skip_missing: bool) -> tuple[listing.Client, ...]:
    """The clients whose `names` each site listed, with the ids and order that they would have in one local folder.

    Where two sites use one file name, no such folder could exist. Ids are then `SITE/FOLDER/NAME`, as for the
    local glob `*/FOLDER/*` over folders named after the sites.
    """
    clients = [listing.Client(name, os.path.join(folder, name), site) for site in names for name in names[site]]
    if not clients:
        raise errors.UserError(
            f"{folder} is neither a manifest here nor a folder of clients at any site. A folder's name starts at each"
            " worker's --data_dir, and . is that folder itself."
        )
    if lacking := ", ".join(site for site in names if not names[site]):
        if not skip_missing:
            raise errors.UserError(
                f"the folder {folder} is missing or has no clients at: {lacking}. Check how it is spelt there, or go on"
                " without those sites' clients with `on_missing_folder=skip`."
            )
        log.warning("No clients in %s at: %s", folder, lacking)
    if len({client.id for client in clients}) < len(clients):
        clients = [attrs.evolve(each, id=os.path.normpath(f"{each.site}/{each.path}")) for each in clients]
    return tuple(sorted(clients, key=lambda client: client.id))


def from_manifest(path: str, sites: Collection[str]) -> tuple[listing.Client, ...]:
    clients = listing.list_clients(path, local=False)
    for client in clients:
        if client.site is None:
            raise errors.UserError(f"{path} gives no site for the client {client.id!r}. `runtime=remote` needs one.")
        if client.site not in sites:
            raise errors.UserError(
                f"{path} puts the client {client.id!r} at the site {client.site!r}, which is not in `workers`."
                f" {errors.nearest(client.site, sites)}"
            )
    return clients
