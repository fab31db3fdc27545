"""Checks that this Python, platform and TFF are ones that the program runs on.

It needs only the standard library, so that it can speak where nothing else would import.
"""

import platform
import sys

PYTHON = (3, 11)
PLATFORM = "Linux x86_64"
TFF = "0.87.0"


def check() -> None:
    """Exits with one message where the program cannot run."""
    try:
        from importlib import metadata  # An old Python has none.

        tff = metadata.version("tensorflow-federated")
    except ImportError:  # PackageNotFoundError is one.
        tff = ""
    cause = obstacle(sys.version_info[:2], f"{platform.system()} {platform.machine()}", tff)
    if cause:
        sys.exit(f"error: {cause}")


def obstacle(python: "tuple[int, int]", machine: str, tff: str) -> str:
    """Why the program cannot run there, or "" if it can. `tff` is "" where it is not installed."""
    advice = "In a checkout, `./run setup` makes a .venv that has it; docs/install.md gives other ways."
    if machine != PLATFORM:
        return f"fedlight runs only on {PLATFORM}, as TensorFlow Federated does, and this is {machine}."
    if python != PYTHON:
        return f"fedlight needs Python {PYTHON[0]}.{PYTHON[1]}, and this is {python[0]}.{python[1]}. {advice}"
    if tff != TFF:
        return f"fedlight needs tensorflow-federated {TFF}, and {sys.executable} has {tff or 'none'}. {advice}"
    return ""
