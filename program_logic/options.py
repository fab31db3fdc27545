"""Declares a setting once: its default, its check and its help. The commands make their flags from these fields.

Each function returns an `attrs.field`. A setting whose default is None also takes None.
"""

import csv
import math
import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from program_logic import errors


def integer(default: int | None, help: str, least: int | None = 1, most: int | None = 2**31 - 1) -> Any:
    """A whole number from `least` to `most`. None lifts a bound."""
    low, high = -math.inf if least is None else least, math.inf if most is None else most
    wanted = "a whole number" + (f" from {least}" if least is not None else "") + (f" to {most:,}" if most else "")
    return _field(default, help, int, wanted, lambda n: isinstance(n, numbers.Integral) and low <= int(n) <= high)


def number(default: float | None, help: str, zero: bool = False, below: float = math.inf) -> Any:
    """A finite number above 0, or from 0 if `zero`."""
    wanted = f"a number {'0 or more' if zero else 'above 0'}" + (f" and below {below:g}" if below < math.inf else "")
    return _field(
        default,
        help,
        float,
        wanted,
        lambda x: isinstance(x, numbers.Real) and (0 < float(x) < below or zero & (x == 0)),
    )


def text(default: str | None, help: str) -> Any:
    """Text. A list becomes its items with commas between."""
    return _field(default, help, str, "text", lambda value: isinstance(value, str | list | tuple | float), _joined)


def path(help: str) -> Any:
    """A path. A shell leaves the ~ in --flag=~/name alone, so it is expanded here."""
    return _field(None, help, str, "a path", lambda value: isinstance(value, str | os.PathLike), os.path.expanduser)


def paths(help: str) -> Any:
    """Paths, for a flag that may be repeated."""
    return _field((), help, list, "paths", lambda value: isinstance(value, list | tuple), _expanded)


def choice(values: Sequence[str], help: str) -> Any:
    """One of `values`, by default the first."""
    return _field(values[0], help, tuple(values), f"one of {', '.join(values)}", lambda value: value in values)


def switch(default: bool | None, help: str) -> Any:
    return _field(default, help, bool, "true or false", lambda value: isinstance(value, bool))


def split_list(text: str | None) -> tuple[str, ...]:
    """The items of a setting such as `ignore_columns`. One that holds a comma stands in quotation marks."""
    return tuple(filter(None, map(str.strip, next(csv.reader([text or ""], skipinitialspace=True), []))))


def fields(group: type) -> dict[str, attrs.Attribute]:
    """The settings of the class `group` by name, with those of the groups that it holds."""
    found: dict[str, Any] = {}
    for field in attrs.fields(group):
        found |= {field.name: field} if field.metadata else fields(field.type) if attrs.has(field.type) else {}
    return found


def values(settings: Any) -> dict[str, Any]:
    """The values of all the `fields` of an instance."""
    found: dict[str, Any] = {}
    for field in attrs.fields(type(settings)):
        value = getattr(settings, field.name)
        found |= {field.name: value} if field.metadata else values(value) if attrs.has(field.type) else {}
    return found


def build(group: Any, given: dict[str, Any]) -> Any:
    """The inverse of `values`. What `given` lacks takes its default, and a name that is no setting is an error."""
    for name in given.keys() - (known := fields(group)):
        raise errors.UserError(f"there is no setting {name!r}. {errors.nearest(name, known)}")
    inner = {
        field.name: build(field.type, {name: given[name] for name in fields(field.type).keys() & given})
        for field in attrs.fields(group)
        if attrs.has(field.type)
    }
    return group(**inner, **{f.name: given[f.name] for f in attrs.fields(group) if f.metadata and f.name in given})


def _field(default: Any, help: str, kind: Any, wanted: str, valid: Callable, convert: Callable | None = None) -> Any:
    def plain(value: Any) -> Any:
        return (convert or (kind if callable(kind) else str))(value) if valid(value) else value

    def check(_: object, field: attrs.Attribute, value: Any) -> None:
        if not (valid(value) or value is default):
            raise errors.UserError(f"`{field.name}` must be {wanted}, not {value!r}.")

    return attrs.field(default=default, converter=plain, validator=check, metadata={"help": help, "kind": kind})


def _expanded(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(os.path.expanduser, values))


def _joined(value: str | float | Sequence[object]) -> str:
    if isinstance(value, float):
        return str(value)
    return value if isinstance(value, str) else ",".join(map(str, value))
