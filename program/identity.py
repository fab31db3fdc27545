"""The settings that shape a run's result: a command may resume a run only if it has the same. No TensorFlow."""

import hashlib
import os
import pathlib
from typing import Any

import attrs

from program.settings import Settings
from program_logic import errors

# These decide only when a run stops or goes on, and a user needs to change them to get past a stop.
_FREE = {"total_rounds", "max_round_retries", "should_discard_round", "on_bad_client"}


def shaping_settings(settings: Settings) -> dict[str, Any]:
    """By flag, as JSON values. A user's file counts by its content, not by where it lies."""
    groups = settings.reading, settings.model, settings.tuning, settings.rounds, settings.privacy
    found = {name: value for group in groups for name, value in attrs.asdict(group).items() if name not in _FREE}
    found["labels"] = settings.model.label_values
    for name in ("feature_config", "preprocessing_fns"):
        found[name] = found[name] and _content(name, found[name])
    if settings.model.architecture == "custom":
        path, _, function = settings.model.model.rpartition(":")
        found["model"] = f"{function} in {_content('model', path)}"
    found["warm_start"] = found["warm_start"] and os.path.realpath(found["warm_start"])
    return found


def _content(flag: str, path: str) -> str:
    try:
        with pathlib.Path(path).expanduser().open("rb") as file:
            return f"a file with SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
    except OSError as error:
        raise errors.UserError(f"--{flag}: cannot read {path}: {error.strerror}.") from None
