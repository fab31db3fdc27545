"""Finds which clients each site holds: from a manifest, or by asking each site to list a folder."""

import functools
import glob
import logging
import os
from collections.abc import Collection, Mapping

import attrs
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from program.runtimes.workers.connection import ComputationFailed
from program.runtimes.workers.remote_site import RemoteSite
from program_logic import errors
from program_logic.data.population import listing

log = logging.getLogger("fedlight")


def list_clients(data: str, sites: Mapping[str, RemoteSite]) -> tuple[listing.Client, ...]:
    """The clients of `data`, with the ids and order that the same files have in one local folder or manifest.

    Where two sites use one file name, no such folder could exist. Ids are then `SITE/FOLDER/NAME`, as for the
    local glob `*/FOLDER/*` over folders named after the sites.
    """
    if os.path.isfile(data):
        return _from_manifest(data, sites)
    by_site = {name: listing.clients_from_names(_list_folder(site, data), name) for name, site in sites.items()}
    clients = [client for held in by_site.values() for client in held]
    if not clients:
        raise errors.UserError(
            f"{data} is neither a manifest here nor a folder of clients at any site. A folder's name starts at each"
            " worker's --data_dir, and . is that folder itself."
        )
    if idle := [name for name, held in by_site.items() if not held]:
        log.warning("No clients in %s at: %s", data, ", ".join(idle))
    if len({client.id for client in clients}) < len(clients):
        clients = [attrs.evolve(each, id=os.path.normpath(f"{each.site}/{each.path}")) for each in clients]
    return tuple(sorted(clients, key=lambda client: client.id))


def _from_manifest(path: str, sites: Collection[str]) -> tuple[listing.Client, ...]:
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


def _list_folder(site: RemoteSite, folder: str) -> list[str]:
    worker, folder = site.connection, os.path.normpath(folder)
    pattern = os.fsencode(glob.escape(folder).replace("\\", "\\\\") + "/*")
    try:
        found = worker.compute(worker.call(_matching_files(), worker.value(pattern, tff.TensorType(np.str_))))
    except ComputationFailed:
        raise errors.UserError(
            f"site {site.endpoint.site} cannot list clients in {folder}: it holds only folders (name one of them), or"
            " one that the worker may not read."
        ) from None
    return [os.path.join(folder, os.path.basename(os.fsdecode(path))) for path in found]


@functools.cache
def _matching_files() -> tff.Computation:
    @tff.tensorflow.computation(np.str_)
    def matching_files(pattern: tf.Tensor) -> tf.Tensor:
        def without_folders() -> tf.Tensor:
            # Only this op leaves out folders, but it fails when nothing matches.
            files = tf.raw_ops.MatchingFilesDataset(patterns=tf.reshape(pattern, [1]))
            dataset = tf.data.experimental.from_variant(files, tf.TensorSpec([], tf.string))
            return dataset.batch(2**30).get_single_element()

        entries = tf.io.matching_files(pattern)
        return tf.cond(tf.size(entries) > 0, without_folders, lambda: entries)

    return matching_files
