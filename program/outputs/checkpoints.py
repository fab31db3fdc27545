"""The program state manager."""

import asyncio
import pathlib
from collections.abc import Callable
from typing import Any

import tensorflow_federated as tff
import tree

from program.outputs import checkpoint_files, durable
from program_logic import errors


class CheckpointManager(tff.program.FileProgramStateManager):
    """A `FileProgramStateManager` for a local disk, whose saves are quick, durable and checksummed.

    Values come back with the types they had. `load_latest` sets a damaged checkpoint aside and takes the one before.

    Args:
      root_dir: The folder of the checkpoints, which only its owner may read.
      keep_total: How many checkpoints to keep; 0 keeps all.
      keep_every_k: Apart from the newest, only versions that are multiples of this are kept.
      record: Stored in every checkpoint, beside the state.
    """

    def __init__(self, root_dir: durable.StrPath, keep_total: int = 3, keep_every_k: int = 1, record: bytes = b""):
        if keep_total < 0 or keep_every_k < 1:
            raise ValueError("keep_total must be at least 0, and keep_every_k at least 1.")
        self._folder = pathlib.Path(root_dir)
        self._keep = (keep_total, keep_every_k)
        self._record = record
        durable.make_folder(self._folder, mode=0o700)
        durable.clear_leftovers(self._folder)
        super().__init__(self._folder, checkpoint_files.PREFIX, keep_total, False, keep_every_k)

    async def get_versions(self) -> list[int] | None:
        return checkpoint_files.versions(self._folder) or None

    async def load(self, version: int, structure: Any) -> Any:
        path = checkpoint_files.path_of(self._folder, version)
        if not path.exists():
            raise tff.program.ProgramStateNotFoundError(version)
        return self._rebuild(checkpoint_files.read(path).leaves, structure)

    async def load_latest(self, structure: Any) -> tuple[Any, int]:
        found = checkpoint_files.newest(self._folder)
        if found is None:
            return None, 0
        version, checkpoint = found
        program_state = self._rebuild(checkpoint.leaves, structure)
        checkpoint_files.prune(self._folder, *self._keep)  # A kill may have come between a save and its pruning.
        return program_state, version

    async def save(self, program_state: Any, version: int) -> None:
        await asyncio.to_thread(self.save_blocking, await tff.program.materialize_value(program_state), version)

    def save_blocking(self, program_state: Any, version: int) -> None:
        """`save` for a state that holds no references."""
        path = checkpoint_files.path_of(self._folder, version)
        if path.exists():
            raise tff.program.ProgramStateExistsError(version=version, path=str(self._folder))
        leaves = tree.flatten(_replace_iterators(program_state, lambda iterator: iterator.to_bytes()))
        checkpoint_files.write(path, leaves, self._record)
        checkpoint_files.prune(self._folder, *self._keep)

    async def remove_all(self) -> None:
        for version in checkpoint_files.versions(self._folder):
            durable.remove(checkpoint_files.path_of(self._folder, version))

    def _rebuild(self, leaves: list[Any], structure: Any) -> Any:
        structure = _replace_iterators(structure, lambda iterator: iterator.from_bytes)
        expected = tree.flatten(structure)
        if len(leaves) != len(expected):
            raise errors.UserError(
                f"the checkpoints in {self._folder} are of another training process: "
                f"they hold {len(leaves)} values, and this one has {len(expected)}."
            )
        values = [like(leaf) if callable(like) else leaf for like, leaf in zip(expected, leaves, strict=True)]
        return tree.unflatten_as(structure, values)


def _replace_iterators(structure: Any, replace: Callable[[Any], Any]) -> Any:
    """Stock `train_model` saves its iterator as an object, which `tree` may take for a structure."""
    kind = tff.program.FederatedDataSourceIterator
    return tree.traverse(lambda node: replace(node) if isinstance(node, kind) else None, structure)
