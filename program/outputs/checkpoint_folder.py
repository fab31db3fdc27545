"""A folder of checkpoint files: which there are, the newest that can be read, and which to keep. No TensorFlow."""

import itertools
import logging
import pathlib
import re

from program.outputs import checkpoint_file, durable
from program_logic import errors

log = logging.getLogger("fedlight")

PREFIX = "program_state_"
_DAMAGED = "damaged_"


def path_of(folder: pathlib.Path, version: int) -> pathlib.Path:
    return folder / f"{PREFIX}{version}"


def versions(folder: pathlib.Path) -> list[int]:
    """Oldest first."""
    matches = (re.fullmatch(f"{PREFIX}(0|[1-9][0-9]*)", path.name) for path in folder.glob(f"{PREFIX}*"))
    return sorted(int(match[1]) for match in matches if match)


def newest(folder: pathlib.Path) -> tuple[int, checkpoint_file.Checkpoint] | None:
    """The newest checkpoint that can be read, after setting newer ones aside; None if there never was one."""
    damaged: dict[pathlib.Path, Exception] = {}
    for version in reversed(versions(folder)):
        try:
            checkpoint = checkpoint_file.read(path_of(folder, version))
        except checkpoint_file.DamagedCheckpointError as error:
            damaged[path_of(folder, version)] = error
            continue
        for path, cause in damaged.items():
            log.warning("Warning: %s. It is set aside as %s; going on from round %d.", cause, _set_aside(path), version)
        return version, checkpoint
    if damaged or any(folder.glob(f"{_DAMAGED}{PREFIX}*")):
        causes = "".join(f"\n  {cause}" for cause in damaged.values())
        raise errors.UserError(
            f"no checkpoint in {folder} can be read. Restore one from a backup, or start again in a new folder.{causes}"
        )
    return None


def prune(folder: pathlib.Path, keep_total: int, keep_every_k: int) -> None:
    """TFF's rule: of the newest version and the multiples of `keep_every_k`, keep the last `keep_total` (0: all)."""
    present = versions(folder)
    eligible = [version for version in present if version % keep_every_k == 0 or version == present[-1]]
    for version in sorted(set(present) - set(eligible[-keep_total:])):
        durable.remove(path_of(folder, version))


def _set_aside(path: pathlib.Path) -> str:
    names = (f"{_DAMAGED}{path.name}{f'.{copy}' if copy else ''}" for copy in itertools.count())
    name = next(name for name in names if not path.with_name(name).exists())
    durable.rename(path, path.with_name(name))
    return name
