"""Puts off the libraries that TensorFlow and TFF import for features which a command seldom uses.

Importing TFF also imports Keras, JAX, TensorFlow Privacy, pandas and more, which doubles the wait. The packages named
here gather their modules' names in an `__init__.py`. Each such name is imported when it is first used.
"""

import ast
import importlib
import importlib.machinery
import pkgutil
import re
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_PACKAGES = re.compile(
    r"tensorflow_federated\.python\.(aggregators|analytics|learning(\.\w+)?|simulation|core\.environments\.jax)"
    r"|tensorflow\.(_api|compat)\..*\.lite|tensorflow\.python\.keras"
    r"|keras(\.src)?(\.optimizers)?"
    r"|dp_accounting(\.pld)?"
)


def install() -> None:
    """For a command's own process, before it imports TensorFlow."""
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if _PACKAGES.fullmatch(name) else None
        if spec and spec.origin and spec.submodule_search_locations:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, package: ModuleType) -> None:
        not_yet_run, lock = [super().exec_module], threading.RLock()
        modules = {module.name for module in pkgutil.iter_modules(package.__path__)}
        statements = ast.parse(self.get_data(self.path)).body
        imports = [each for each in statements if isinstance(each, ast.ImportFrom) and not each.level]
        origins = {name.name: str(each.module) for each in imports for name in each.names if not name.asname}

        def first_use(name: str) -> Any:
            if origins.get(name, package.__name__) != package.__name__:
                setattr(package, name, getattr(__import__(origins[name], fromlist=[name]), name))
            elif name in modules:
                return importlib.import_module(f"{package.__name__}.{name}")
            else:  # `__init__.py` defines it, if anything does.
                with lock:
                    while not_yet_run:
                        not_yet_run.pop()(package)
            return object.__getattribute__(package, name)

        package.__getattr__ = first_use  # type: ignore[method-assign]
