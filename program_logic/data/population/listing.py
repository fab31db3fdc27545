"""Which clients there are, from a folder, a glob, one file or a manifest."""

import glob
import hashlib
import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import attrs

from program_logic import errors
from program_logic.data.population import manifest

log = logging.getLogger("fedlight")

_MOST_NAMES_SHOWN = 10
_NOT_A_CLIENT = re.compile(
    r"""
      \..* | .*~ | ~\$.* | \#.*\#                                      # Hidden files, and editors' leftovers.
    | thumbs\.db | desktop\.ini | icon\r | _success | _(committed|started)_\d+    # Left by file managers and Spark.
    | (read_?me[^.]*|licen[cs]e|copying|notice|changelog|authors|citation|makefile|manifest|(md5|sha\d+|check)sums?)
      (\.txt)?
    | .*\.(md|rst|pdf|html?|docx?|xlsx?|ods|json|ya?ml|toml|py|ipynb|sh|log|png|jpe?g
           |crc|md5|sha\d+|bak|orig|swp|tmp|zip|7z|tgz|tar(\.\w+)?
           |(query|group|weight|init|position|base_margin)(\.gz|\.bz2|\.xz)?)
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)

_TABLE = re.compile(r"(?is).*\.(csv|tsv)(\.gz|\.bz2|\.xz)?")


@attrs.frozen
class Client:
    """One file. `size` is in bytes as stored, and None when the file is out of sight."""

    id: str
    path: str
    site: str | None = None
    size: int | None = None


def stamp(clients: Sequence[Client]) -> str | None:
    """A hash that changes when a client's file or side file is touched. It opens none. None if out of sight."""
    if any(client.size is None for client in clients):
        return None
    stems = {(folder, name.partition(".")[0]) for folder, name in (os.path.split(client.path) for client in clients)}
    try:
        found = {
            entry.path: entry.stat()
            for folder in {folder for folder, _ in stems}
            for entry in os.scandir(folder or ".")
            if (folder, entry.name.partition(".")[0]) in stems and entry.is_file()
        }
    except OSError:
        return None
    versions = sorted((path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in found.items())
    return hashlib.sha256(repr((versions, sorted(client.path for client in clients))).encode()).hexdigest()


def list_clients(data: str | os.PathLike, local: bool = True, tables: bool = False) -> tuple[Client, ...]:
    """The clients that `data` names, sorted by id. Logs what it leaves out.

    Args:
      data: A folder with a file for each client, a glob, one file, or a manifest.
      local: False if `data` is a manifest of paths on other hosts. They are kept as written, and not checked.
      tables: Whether the clients are CSV or TSV files.

    Raises:
      UserError: If `data` names no client, or its manifest is malformed or names a missing file.
    """
    data = os.path.expanduser(data)
    if os.path.isfile(data) and manifest.is_manifest(data, tables):
        clients = _from_manifest(data, local)
    elif not local:
        raise errors.UserError(f"{data} is not a manifest: a CSV file with the columns client_id, path and site")
    elif os.path.isdir(data):
        clients = _from_files([os.path.join(data, name) for name in os.listdir(data)], data, tables)
    elif os.path.isfile(data):
        clients = [_local_client(os.path.basename(data), data)]
    elif os.path.exists(data):
        raise errors.UserError(f"{data} is a pipe or device; a client is read many times, so save it as a file")
    elif matches := glob.glob(data, recursive=True):
        clients = _from_files(matches, data, tables)
    else:
        raise errors.UserError(f"{data} {'matches no file' if glob.escape(data) != data else 'does not exist'}")
    if not clients:
        raise errors.UserError(f"{data} holds no clients")
    return tuple(sorted(clients, key=lambda client: client.id))


def clients_from_names(names: Iterable[str], site: str, tables: bool = False) -> tuple[Client, ...]:
    """The clients among the files that a site listed in one folder, by the rules and with the ids of a local one."""
    paths = _without_bystanders(list(names), folders=set(), source="the folder", tables=tables)
    return tuple(sorted((Client(os.path.basename(path), path, site) for path in paths), key=lambda client: client.id))


def is_named_as_table(path: str) -> bool:
    return bool(_TABLE.fullmatch(path))


def _from_files(paths: list[str], data: str, tables: bool) -> list[Client]:
    """An id is the path from the deepest folder that holds all the files, so it survives a move."""
    folders = {path for path in paths if not os.path.isfile(path) and os.path.exists(path)}
    files = {os.path.abspath(path) for path in _without_bystanders(paths, folders, data, tables)}
    if folders and not files:
        raise errors.UserError(f"{data} holds no clients, but folders such as {min(folders)}: name one, or use a glob")
    root = os.path.commonpath(list({os.path.dirname(path) for path in files})) if files else ""
    return [_local_client(path.removeprefix(root).lstrip(os.sep), path) for path in files]


def _without_bystanders(paths: list[str], folders: set[str], source: str, tables: bool) -> list[str]:
    left_out = folders | {path for path in paths if _NOT_A_CLIENT.fullmatch(os.path.basename(path))}
    held = {path for path in paths if path not in left_out and is_named_as_table(path)}
    manifests = {path for path in held if os.path.basename(path).lower().startswith(("manifest", "clients."))}
    others = set(paths) - left_out - held
    if tables:  # Tables may have any name, but beside files that are named as tables, the rest are something else.
        left_out |= manifests | (others if held - manifests else set())
    elif held - manifests and not others:
        raise errors.DataError(
            f"{source} holds CSV files. To train on them, name the label's header with `label_column`."
        )
    else:
        left_out |= held
    if left_out:
        names = sorted(os.path.basename(path.rstrip(os.sep)) + os.sep * (path in folders) for path in left_out)
        log.info("Left out of %s, as not clients: %s", source, _some(names))
    return [path for path in paths if path not in left_out]


def _from_manifest(path: str, local: bool) -> list[Client]:
    entries = manifest.read_manifest(path)
    if not local:
        return [Client(entry.client_id, entry.path, entry.site or None) for entry in entries]
    clients, missing = [], []
    for entry in entries:
        found = next(filter(os.path.isfile, _spellings(entry.path, os.path.dirname(path))), None)
        if found:
            clients.append(_local_client(entry.client_id, found, entry.site or None))
        else:
            missing.append(f"{path}:{entry.line}: there is no file {entry.path}")
    if missing:
        raise errors.DataError(_some(missing, "\n") + "\nA relative path starts at the manifest's folder.")
    return clients


def _spellings(written: str, folder: str) -> Iterator[str]:
    """The path as written, then allowing for Windows' backslashes and for the way macOS stores accents."""
    others = (unicodedata.normalize(form, written.replace("\\", "/")) for form in ("NFC", "NFD"))
    for spelling in itertools.chain([written], others):
        yield os.path.join(folder, os.path.expanduser(os.fsdecode(spelling.encode())))


def _local_client(client_id: str, path: str, site: str | None = None) -> Client:
    try:
        size = os.path.getsize(path)
    except OSError:  # A broken link is a bad client, which reading reports, and not an absent one.
        size = None
    return Client(client_id, os.path.abspath(path), site, size)


def _some(names: Sequence[str], separator: str = ", ") -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return separator.join([*names[:_MOST_NAMES_SHOWN], *([f"and {more} more"] if more > 0 else [])])
