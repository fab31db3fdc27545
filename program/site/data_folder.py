"""The files that a site serves, and the names by which a coordinator knows them. No TensorFlow."""

import logging
import os
import posixpath
from collections.abc import Iterable

from program.site.policy import Policy, Refused
from program_logic import errors
from program_logic.data.population import listing

log = logging.getLogger("fedlight")


class DataFolder:
    """One link's view of `--data_dir`. A coordinator's path starts there, or is absolute and inside it."""

    def __init__(self, path: str) -> None:
        self._root = os.path.realpath(path)
        self._aliases: dict[tuple[str, bool], dict[str, str]] = {}

    def list_clients(self, folder: str, policy: Policy, tables: bool = False) -> list[str]:
        """The names of the clients in `folder`: none if it is missing, and numbers if the policy hides names."""
        real = self._inside(folder, policy)
        return self._files(real, tables) if policy.file_names else list(self._numbered(real, tables))

    def locate(self, path: str, policy: Policy) -> tuple[str, str]:
        """The file that a coordinator's `path` stands for, and the same with links resolved.

        Raises:
          Refused: Unless it lies where the policy allows.
        """
        if not policy.file_names:
            folder, alias = posixpath.split(path)
            if (name := self._numbered(self._inside(folder, policy), alias.startswith("table")).get(alias)) is None:
                raise Refused("file_names", "clients are known only by the numbers that listing their folder gives")
            path = posixpath.join(folder, name)
        return os.path.join(self._root, path), self._inside(path, policy)

    def first_names(self, paths: Iterable[str], policy: Policy) -> list[str]:
        """For each of `paths`, the first of them that leads to the same file."""
        firsts: dict[object, str] = {}

        def first(path: str) -> str:
            real = self.locate(path, policy)[1]
            found = os.stat(real) if os.path.exists(real) else None
            return firsts.setdefault((found.st_dev, found.st_ino) if found else real, path)

        return list(map(first, paths))

    def check_readable(self, paths: Iterable[str], policy: Policy) -> None:
        """Raises `Refused` unless each file is missing, or an ordinary one where the policy allows."""
        for path in paths:
            if os.path.exists(real := self._inside(path, policy)) and not os.path.isfile(real):
                raise Refused("paths", "a client must be an ordinary file")

    def _inside(self, path: str, policy: Policy) -> str:
        if "\0" in path or len(path) > 4096:
            raise Refused("paths", "a path is not one that a file can have")
        real = os.path.realpath(os.path.join(self._root, path))
        if not _holds(self._root, real):
            log.warning("%r leads out of the data folder.", path)
            raise Refused("paths", "a path, or a link, leads out of the worker's --data_dir")
        if not any(_holds(os.path.realpath(os.path.join(self._root, each)), real) for each in policy.folders):
            raise Refused("folders", f"only these folders may be read: {', '.join(policy.folders)}")
        return real

    def _numbered(self, folder: str, tables: bool) -> dict[str, str]:
        if (folder, tables) not in self._aliases:
            kind, names = "table" if tables else "client", self._files(folder, tables)
            self._aliases[folder, tables] = {f"{kind}-{n:07d}": name for n, name in enumerate(names, 1)}
        return self._aliases[folder, tables]

    def _files(self, folder: str, tables: bool) -> list[str]:
        try:
            entries = list(os.scandir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise errors.DataError(f"the folder cannot be listed ({error.strerror})") from None
        files = [entry.name for entry in entries if not entry.is_dir()]
        clients = [client.id for client in listing.clients_from_names(files, "this", tables)]
        if not clients and len(files) < len(entries):
            raise errors.DataError("the folder holds only folders: name one of them")
        return clients


def _holds(folder: str, path: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
