"""What every command shares: flag parsing, quiet start-up, and one message for a user's mistake."""

import gc
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn, TypeVar

from absl import flags as absl_flags

from program import deferred_imports, flags, settings
from program_logic import errors
from program_logic.options import fields

log = logging.getLogger("fedlight")
T = TypeVar("T")


def run(options: type[T], command: Callable[[T], None], usage: str) -> NoReturn:
    """Parses `sys.argv` into the class `options`, whose fields are flags, gives that to `command` and exits.

    Commands import TensorFlow inside `command`, so that `--help` and flag errors answer at once.
    """
    if {"-h", "-help", "--help"} & set(sys.argv[1:]):
        flag_values = flags.define(options)
        print(usage.strip(), *(_describe(flag_values[name]) for name in flag_values), sep="\n\n")
        sys.exit(0)
    _quieten(options)
    try:
        command(flags.parse(options, sys.argv[1:]))
    except (errors.UserError, OSError) as error:
        sys.exit(f"error: {with_flags(str(error), options)}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    finally:
        # TFF's default context prints an error if it lives to the end.
        if tff := sys.modules.get("tensorflow_federated"):
            tff.test.set_no_default_context()
        gc.freeze()
    sys.exit(0)


def with_flags(message: str, options: type = settings.Settings) -> str:
    """Words a library's message for the command line: `task=ranking`, in backticks, becomes --task=ranking."""
    names = "|".join(fields(options) | fields(settings.Settings))
    return re.sub(f"`((?:{names})(?:=[^`]*)?)`", r"--\1", message)


def _describe(flag: absl_flags.Flag) -> str:
    default = "" if flag.default in (None, []) else f" (default: {flag.default_as_str})"
    return f"  --{flag.name}{default}\n" + absl_flags.text_wrap(flag.help, length=100, indent=" " * 6)


def configure_tensorflow() -> None:
    """Has no effect once TensorFlow is imported."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN speeds up none of our ops, and its allocator holds on to memory.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # Sites already run on every core, and splitting their small matrix products costs more than it gains.
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def start_quickly() -> None:
    """For a process of fedlight's own, before it imports TensorFlow."""
    configure_tensorflow()
    deferred_imports.install()
    # Importing and tracing make a million objects that live to the end, and each collection would visit them all.
    gc.set_threshold(200_000, 20, 100)


def _quieten(options: type) -> None:
    start_quickly()
    warnings.simplefilter("ignore")
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)

    def reword(record: logging.LogRecord) -> bool:
        record.msg, record.args = with_flags(record.getMessage(), options), ()
        return True

    log.addFilter(reword)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
