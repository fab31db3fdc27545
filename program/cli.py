"""What every command shares: flag parsing, quiet start-up, and one message for a user's mistake."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn, TypeVar

from absl import flags as absl_flags

from program import flags
from program_logic import errors

log = logging.getLogger("fedlight")
T = TypeVar("T")


def run(options: type[T], command: Callable[[T], None], usage: str) -> NoReturn:
    """Parses `sys.argv` into the class `options`, whose fields are flags, gives that to `command` and exits.

    Commands import TensorFlow inside `command`, so that `--help` and flag errors answer at once.
    """
    flag_values = flags.define(options)
    if {"-h", "-help", "--help"} & set(sys.argv[1:]):
        print(usage.strip(), *(_describe(flag_values[name]) for name in flag_values), sep="\n\n")
        sys.exit(0)
    _quieten()
    # Importing and tracing make a million objects that live to the end, and each collection would visit them all.
    gc.set_threshold(200_000, 20, 100)
    try:
        _parse(flag_values)
        command(flags.read(options, flag_values))
    except (errors.UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    finally:
        gc.freeze()
    sys.exit(0)


def _parse(flag_values: absl_flags.FlagValues) -> None:
    try:
        _, *unused = flag_values(sys.argv)
    except absl_flags.Error as error:
        raise errors.UserError(f"{error} (--help lists the flags)") from None
    if unused:
        raise errors.UserError(f"{unused[0]!r} is not a flag. Write --name=value, and put a glob in quotes.")


def _describe(flag: absl_flags.Flag) -> str:
    default = "" if flag.default in (None, []) else f" (default: {flag.default_as_str})"
    return f"  --{flag.name}{default}\n" + absl_flags.text_wrap(flag.help, length=100, indent=" " * 6)


def _quieten() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN speeds up none of our ops, and its allocator holds on to memory.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    warnings.simplefilter("ignore")
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
