"""What a run was started with, and how another command differs from it. No TensorFlow."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from program_logic import job, options
from program_logic.data.population import listing
from program_logic.data.population.listing import Client

Population = Mapping[str, int | None]  # Each client's size in bytes by its id; None where the file is out of sight.
_CLIENTS_NAMED = 3


def population(clients: Iterable[Client]) -> Population:
    """Paths and sites are left out: data may move."""
    return {client.id: client.size for client in clients}


@attrs.frozen
class RunRecord:
    """Stored in every checkpoint.

    Attributes:
      settings: `Job.identity()`.
      train: The training clients.
      test: The test clients.
      facts: The completed job as JSON, so that resuming need not repeat the first pass. Never compared.
      contents: What `first_pass.contents.check_all` gave.
    """

    settings: Mapping[str, Any]
    train: Population
    test: Population = attrs.field(factory=dict)
    facts: Mapping[str, Any] = attrs.field(factory=dict)
    contents: Mapping[str, Any] = attrs.field(factory=dict)

    def touched(self, **clients: Sequence[Client]) -> dict[str, Sequence[Client]]:
        """Those of the `clients`, by their role in `contents`, whose rows may no longer be as it records."""
        return {
            role: clients[role]
            for role, saved in self.contents.items()
            if not saved["stamp"] or saved["stamp"] != listing.stamp(clients[role])
        }

    def to_bytes(self) -> bytes:
        return zlib.compress(json.dumps(attrs.asdict(self, recurse=False)).encode(), level=1)

    @classmethod
    def from_bytes(cls, content: bytes) -> "RunRecord":
        return cls(**json.loads(zlib.decompress(content)))


def differences(saved: RunRecord, wanted: RunRecord) -> list[str]:
    """A line for each thing that keeps `wanted` from resuming the run of `saved`."""
    return [
        *_setting_differences(saved.settings, wanted.settings),
        *_population_differences("training", saved.train, wanted.train),
        *_population_differences("test", saved.test, wanted.test),
    ]


def _setting_differences(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    wanted = json.loads(json.dumps(wanted))  # As it would be stored: a tuple equals a list.
    # A setting that is newer than the checkpoint has its default, which is how runs behaved before it.
    saved = {**{name: field.default for name, field in options.fields(job.Job).items() if name in wanted}, **saved}
    for name in sorted(saved.keys() | wanted.keys()):
        if saved.get(name) != wanted.get(name):
            yield f"`{name}` was {_show(saved.get(name))}, and is now {_show(wanted.get(name))}"


def _show(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def _population_differences(role: str, saved: Population, wanted: Population) -> Iterator[str]:
    resized = (name for name, size in saved.items() if size is not None and wanted.get(name) not in (None, size))
    changes = {"missing": saved.keys() - wanted.keys(), "new": wanted.keys() - saved.keys(), "changed in size": resized}
    for change, clients in changes.items():
        if ids := sorted(clients):
            more = f" and {len(ids) - _CLIENTS_NAMED} more" if len(ids) > _CLIENTS_NAMED else ""
            yield f"{role} clients {change}: {', '.join(map(repr, ids[:_CLIENTS_NAMED]))}{more}"
