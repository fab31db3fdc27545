"""The steps of a job: the federated computations that a site builds for itself when it is told their names.

A step is a call of a `builder`, whose arguments are the job's own loader and model, JSON values, and `named`
functions. A computation that was made in any other way is the user's own, and a site's operator must approve it.
"""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import attrs

from program_logic import options
from program_logic.job import Job

if TYPE_CHECKING:
    from program_logic.processes import Processes

F = TypeVar("F", bound=Callable)

KINDS: dict[str, str] = {}  # For each step, which of a site policy's kinds of job it belongs to.
_BUILDERS: dict[str, Callable] = {}
_FUNCTIONS: dict[str, Callable] = {}
_NOT_CODE = {"feature_config"}
_COORDINATORS_PATHS = {"warm_start", "feature_names"}  # The settings that name a path which is not in `Job.paths`.


class Step(NamedTuple):
    """What a site needs to build a computation. `arguments` are JSON values."""

    job: Job
    name: str
    arguments: list[Any]


class _NotOfTheJob(Exception):
    pass


def builder(name: str, kind: str) -> Callable[[F], F]:
    """Marks a function that returns a federated computation, and whose first argument is a `ClientLoader`."""

    def mark(build: F) -> F:
        @functools.wraps(build)
        def marked(loader: Any, *arguments: Any) -> Any:
            if (built := loader.processes) is None:
                return build(loader, *arguments)
            if (name, *arguments) not in built.steps:  # A copy, since `build` may give other jobs the same object.
                built.steps[name, *arguments] = label(copy.copy(build(loader, *arguments)), built, name, *arguments)
            return built.steps[name, *arguments]

        KINDS[name], _BUILDERS[name] = kind, build
        return marked  # type: ignore[return-value]

    return mark


def named(function: F) -> F:
    """Marks a function that a builder may be given."""
    if _FUNCTIONS.setdefault(function.__name__, function) is not function:
        raise ValueError(f"Two functions are named {function.__name__}.")
    return function


def is_per_client(name: str, arguments: Sequence[Any]) -> bool:
    """Whether this step's result is a number for each client, and so no sum that secure aggregation could cover."""
    return name == "histograms" and arguments == [{"function": "count_sizes"}]


def label(computation: Any, built: "Processes", name: str, *arguments: Any) -> Any:
    """Records that the builder `name` makes `computation`, if `arguments` are such as a step may have."""
    with contextlib.suppress(_NotOfTheJob):
        computation.step = Step(built.job, name, [_encode(argument, built) for argument in arguments])
    return computation


def describe(computation: object) -> Step | None:
    """The step that `computation` is, or None if it is no step of a job."""
    return getattr(computation, "step", None)


def build(built: "Processes", name: str, arguments: Sequence[Any]) -> Any:
    """The inverse of `describe`. Raises `KeyError` or `TypeError` for what no step takes."""
    return _BUILDERS[name](built.loader, *(_decode(argument, built) for argument in arguments))


def code_of(job: Job) -> list[bytes]:
    """The contents of the files that building `job` runs."""
    return [content for name, content in job.files.items() if name not in _NOT_CODE]


def relocated(job: Job, folder: str) -> Job:
    """`job` with its files named after their settings in `folder`, and with no other path. Nothing is written."""
    settings = options.values(job) | dict.fromkeys(_COORDINATORS_PATHS)
    for name in job.paths:
        function = f":{job.model.model.rpartition(':')[2]}" if name == "model" else ""
        settings[name] = os.path.join(folder, name) + function
    groups = attrs.asdict(options.build(Job, settings), recurse=False)
    return attrs.evolve(
        job, **{field.name: groups[field.name] for field in attrs.fields(Job) if attrs.has(field.type or object)}
    )


def _encode(argument: Any, built: "Processes") -> Any:
    if argument is None or isinstance(argument, bool | int | float | str):
        return argument
    if _FUNCTIONS.get(name := getattr(argument, "__name__", "")) is argument:
        return {"function": name}
    if argument is vars(built).get("model"):  # Asking for it would build it.
        return {"job": "model"}
    raise _NotOfTheJob


def _decode(argument: Any, built: "Processes") -> Any:
    if not isinstance(argument, dict):
        return argument
    return built.model if argument == {"job": "model"} else _FUNCTIONS[argument["function"]]
