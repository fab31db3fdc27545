"""Makes absl flags of the settings that `program_logic.options` declares."""

from collections.abc import Sequence
from typing import Any, TypeVar

from absl import flags

from program_logic import errors, options
from program_logic.options import choice, integer, number, path, switch, text

__all__ = ["choice", "define", "integer", "number", "parse", "path", "switch", "text", "words"]

T = TypeVar("T")
_DEFINERS = {int: flags.DEFINE_integer, float: flags.DEFINE_float, str: flags.DEFINE_string, bool: flags.DEFINE_boolean}


def define(group: type) -> flags.FlagValues:
    """A flag for each setting of the class `group`."""
    values = flags.FlagValues()
    for name, field in options.fields(group).items():
        kind, help = field.metadata["kind"], field.metadata["help"]
        if isinstance(kind, tuple):
            flags.DEFINE_enum(name, field.default, kind, help, values)
        elif kind is list:
            flags.DEFINE_multi_string(name, [], help, values)
        else:
            _DEFINERS[kind](name, field.default, help, flag_values=values)  # type: ignore[operator]
    return values


def parse(group: type[T], arguments: Sequence[str]) -> T:
    """The instance of `group` that a command's `arguments` give. Raises `UserError` for a mistake in them."""
    values = define(group)
    try:
        _, *unused = values(["", *arguments])
    except flags.Error as error:
        raise errors.UserError(f"{error} (--help lists the flags)") from None
    if unused:
        raise errors.UserError(f"{unused[0]!r} is not a flag. Write --name=value, and put a glob in quotes.")
    return options.build(group, values.flag_values_dict())


def words(settings: Any) -> list[str]:
    """The arguments that `parse` turns into `settings`."""
    fields = options.fields(type(settings))
    return [
        f"--{'' if value else 'no'}{name}" if type(value) is bool else f"--{name}={each}"
        for name, value in options.values(settings).items()
        if value != fields[name].default
        for each in (value if fields[name].metadata["kind"] is list else [value])
    ]
