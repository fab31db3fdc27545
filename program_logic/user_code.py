"""Loads functions from a user's Python file."""

import hashlib
import inspect
import pathlib
import sys
import traceback
import types
from collections.abc import Callable

from program_logic import errors


def load_function(spec: str) -> Callable:
    """The function that `spec`, written as `FILE.py:FN`, names."""
    path, _, name = spec.rpartition(":")
    if not path or not name.isidentifier():
        raise errors.UserError(f"{spec!r} does not name a function. Write FILE.py:FN.")
    functions = _callables(path)
    if name not in functions:
        raise errors.UserError(f"{path} has no function {name!r}. {errors.nearest(name, functions)}")
    return functions[name]


def load_functions(path: str) -> dict[str, Callable]:
    """The functions of a file by name, but for those whose name starts with an underscore."""
    found = _callables(path).items()
    return {name: value for name, value in found if not name.startswith("_") and not inspect.isclass(value)}


def _callables(path: str) -> dict[str, Callable]:
    file = pathlib.Path(path).expanduser().resolve()
    try:
        source = file.read_bytes()
    except OSError as error:
        raise errors.UserError(f"{path}: {error.strerror}") from None
    # A name of its own, so that a file called `random.py` replaces no other module.
    module = types.ModuleType(f"fedlight_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # As a script can, it may import its neighbours.
    try:
        exec(compile(source, file, "exec"), vars(module))
    except SyntaxError as error:
        raise errors.UserError(f"{error.filename}:{error.lineno or 1}: not valid Python: {error.msg}") from None
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        raise errors.UserError(f"{path}:{lines[-1] if lines else 1}: {type(error).__name__}: {error}") from None
    return {name: value for name, value in vars(module).items() if callable(value)}
