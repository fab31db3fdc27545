"""Makes absl flags of the fields of settings classes, so that each setting is declared once."""

import math
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import attrs
from absl import flags

from program_logic import errors

T = TypeVar("T")


def integer(default: int | None, help: str, least: int | None = 1, most: int | None = 2**31 - 1) -> Any:
    return _field(default, help, flags.DEFINE_integer, lower_bound=least, upper_bound=most)


def number(default: float | None, help: str, zero: bool = False, below: float = math.inf) -> Any:
    """A finite number above 0, or from 0 if `zero`."""

    def check(_: object, field: attrs.Attribute, value: float | None) -> None:
        if value is not None and not (0 < value < below or (zero and value == 0)):
            bounds = ("0 or more" if zero else "above 0") + (f" and below {below:g}" if below < math.inf else "")
            raise errors.UserError(f"`{field.name}` must be a number {bounds}, not {value:g}.")

    return _field(default, help, flags.DEFINE_float, check)


def text(default: str | None, help: str) -> Any:
    return _field(default, help, flags.DEFINE_string)


def path(help: str) -> Any:
    """A shell leaves the ~ in --flag=~/name alone, so it is expanded here."""
    return _field(None, help, flags.DEFINE_string, converter=attrs.converters.optional(os.path.expanduser))


def choice(values: Sequence[str], help: str) -> Any:
    """The first value is the default."""
    return _field(values[0], help, flags.DEFINE_enum, enum_values=values)


def switch(default: bool, help: str) -> Any:
    return _field(default, help, flags.DEFINE_boolean)


def define(group: type) -> flags.FlagValues:
    """A flag for each field of the class. A field that is itself such a class gives its own."""
    values = flags.FlagValues()

    def add(group: type) -> None:
        for field in attrs.fields(group):
            if "define" in field.metadata:
                field.metadata["define"](field.name, values)
            else:
                add(field.type)

    add(group)
    return values


def parse(group: type[T], arguments: Sequence[str]) -> T:
    """The instance of `group` that a command's arguments give."""
    values = define(group)
    try:
        _, *unused = values(["", *arguments])
    except flags.Error as error:
        raise errors.UserError(f"{error} (--help lists the flags)") from None
    if unused:
        raise errors.UserError(f"{unused[0]!r} is not a flag. Write --name=value, and put a glob in quotes.")
    return _read(group, values)


def _read(group: type[T], values: flags.FlagValues) -> T:
    fields = attrs.fields(group)  # type: ignore[arg-type]
    return group(**{f.name: values[f.name].value if f.metadata else _read(f.type, values) for f in fields})


def words(settings: Any) -> list[str]:
    """The flags that give `settings`."""
    found = []
    for field in attrs.fields(type(settings)):
        value = getattr(settings, field.name)
        if not field.metadata:
            found += words(value)
        elif value != field.default:
            found.append(f"--{'' if value else 'no'}{field.name}" if type(value) is bool else f"--{field.name}={value}")
    return found


def _field(
    default: object, help: str, definer: Any, validator: Any = None, converter: Any = None, **options: Any
) -> Any:
    def define_in(name: str, values: flags.FlagValues) -> None:
        definer(name, default, help=help, flag_values=values, **options)

    return attrs.field(default=default, validator=validator, converter=converter, metadata={"define": define_in})
