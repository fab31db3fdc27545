"""What a site's operator allows. No TensorFlow."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from program_logic import errors
from program_logic.data import limits
from program_logic.data.features import bounded_yaml

STATISTICS, TRAINING, EVALUATION, CUSTOM = KINDS = "statistics", "training", "evaluation", "custom"


class Refused(errors.UserError):
    """A site will not answer a request. Both ends are shown the message, so it tells nothing of the data.

    Attributes:
      rule: A key of the policy, or the name of a rule that always holds.
    """

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(message)
        self.rule = rule


def _whole(least: int, default: int) -> Any:
    def check(_: object, field: attrs.Attribute, value: object) -> None:
        if type(value) is not int or value < least:
            raise errors.UserError(f"{field.name} must be a whole number, {least} or more, not {value!r}.")

    return attrs.field(default=default, validator=check)


def _switch(default: bool) -> Any:
    def check(_: object, field: attrs.Attribute, value: object) -> None:
        if type(value) is not bool:
            raise errors.UserError(f"{field.name} must be true or false, not {value!r}.")

    return attrs.field(default=default, validator=check)


def _number(least: float, most: float, default: float | None) -> Any:
    def check(_: object, field: attrs.Attribute, value: Any) -> None:
        if value is not default and (type(value) not in (int, float) or not least <= value <= most):
            raise errors.UserError(f"{field.name} must be a number from {least:g} to {most:g}, not {value!r}.")

    def convert(value: object) -> object:  # YAML takes 1e-5 for text.
        return float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE][-+]?\d+", value) else value

    return attrs.field(default=default, converter=convert, validator=check)


def _texts(default: Iterable[str], what: str, valid: Callable[[str], object] = bool) -> Any:
    def check(_: object, field: attrs.Attribute, value: object) -> None:
        for each in value if isinstance(value, tuple) else [None]:
            if not isinstance(each, str) or not valid(each):
                found = f"{each!r} is not one. Put a number in quotes" if each is not None else "write [] for none"
                raise errors.UserError(f"{field.name} must be a list of {what}: {found}.")

    def convert(value: object) -> object:
        return (value,) if isinstance(value, str) else tuple(value) if isinstance(value, list) else value

    return attrs.field(default=tuple(default), converter=convert, validator=check)


def _check_unit(_: object, __: attrs.Attribute, value: object) -> None:
    if value not in ("row", "query"):
        raise errors.UserError(f"unit must be row or query, not {value!r}.")


def _is_inside(folder: str) -> bool:
    return bool(folder) and not posixpath.isabs(folder) and posixpath.normpath(folder).split("/")[0] != ".."


@attrs.frozen
class Policy:
    """The keys of a policy file. docs/site.md describes each."""

    callers: tuple[str, ...] = _texts(["*"], "coordinators' names or certificates' fingerprints")
    folders: tuple[str, ...] = _texts(["."], "folders that start at --data_dir and stay in it", _is_inside)
    jobs: tuple[str, ...] = _texts(KINDS, f"kinds of job ({', '.join(KINDS)})", KINDS.__contains__)
    min_rows: int = _whole(0, default=10)
    max_weights: int = _whole(1, default=limits.MAX_MODEL_WEIGHTS)
    cache_mb: int = _whole(0, default=4096)
    site_metrics: bool = _switch(True)
    file_names: bool = _switch(True)
    secure_aggregation: bool = _switch(False)
    min_sites: int = _whole(1, default=1)
    peers: tuple[str, ...] = _texts(["*"], "other sites' certificates' fingerprints")
    approved: tuple[str, ...] = _texts([], "SHA-256 hashes", re.compile("[0-9a-f]{64}").fullmatch)
    max_epsilon: float | None = _number(0.01, 1e6, default=None)
    delta: float = _number(1e-12, 0.1, default=1e-5)
    share_noise: bool = _switch(False)
    unit: str = attrs.field(default="row", validator=_check_unit)
    exact_folders: tuple[str, ...] = _texts([], "folders that start at --data_dir and stay in it", _is_inside)

    @property
    def adds_all_noise(self) -> bool:
        """Whether the site's limit must hold whatever the other sites do."""
        return bool(self.max_epsilon) and not self.share_noise

    def check_caller(self, *names: str) -> None:
        if not {"*", *names} & set(self.callers):
            raise Refused("callers", f"the coordinator {' '.join(names)} may not ask")

    def check_job(self, kind: str, weights: int) -> None:
        if kind not in self.jobs:
            raise Refused("jobs", f"jobs of the kind {kind} are not allowed")
        if weights > self.max_weights:
            raise Refused("max_weights", f"a model may have {self.max_weights:,} weights, and this has {weights:,}")

    def check_unmasked(self, kind: str) -> None:
        """Judges a sum that the coordinator could read as this site's own."""
        needs = {"secure_aggregation": self.secure_aggregation, "min_sites": self.min_sites > 1}
        for rule, applies in (needs | {"site_metrics": kind == EVALUATION and not self.site_metrics}).items():
            if applies:
                raise Refused(rule, "this sum may leave only among other sites', with `secure_aggregation=on`")

    def check_peers(self, fingerprints: Iterable[str], fewest_sites: int) -> None:
        if fewest_sites < self.min_sites:
            raise Refused("min_sites", f"a sum must be over {self.min_sites} sites or more, and not {fewest_sites}")
        if "*" not in self.peers and (strangers := sorted(set(fingerprints) - set(self.peers))):
            raise Refused("peers", f"these sites may not share a sum with this one: {', '.join(strangers)}")

    def check_rows(self, rows: int) -> None:
        if 0 < rows < self.min_rows:
            raise Refused("min_rows", f"a sum must cover {self.min_rows} rows or more, and this one would not")


def load_policy(path: str | None) -> Policy:
    """The policy in a YAML file, or the defaults without one. Raises a `UserError` that names any mistake."""
    if path is None:
        return Policy()
    keys = bounded_yaml.load(path)
    with errors.prefixed(path):
        # An editor may empty a file for a moment as it saves, and that must not lift the rules.
        if not isinstance(keys, dict):
            raise errors.UserError("a policy is lines of KEY: VALUE, such as min_rows: 10. Write {} for the defaults.")
        for key in keys.keys() - attrs.fields_dict(Policy).keys():
            raise errors.UserError(f"{key!r} is not a rule. {errors.nearest(str(key), attrs.fields_dict(Policy))}")
        return Policy(**keys)


class PolicyFile:
    """A policy that follows its file, so that an operator need not restart the worker."""

    def __init__(self, path: str | None) -> None:
        self.path = path
        self._version, self._policy = self._stat(), load_policy(path)

    def current(self) -> Policy:
        """Raises `UserError` while the file is missing or wrong."""
        if (version := self._stat()) != self._version:
            self._policy = load_policy(self.path)
            self._version = version
        return self._policy

    def _stat(self) -> object:
        if self.path is None or not os.path.exists(self.path):
            return None
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_ctime_ns
