"""The peers' own Python environments: their dependencies conflict with TFF's and with each other's."""

import pathlib
import subprocess
import sys

PEERS = pathlib.Path(__file__).resolve().parent / "peers"


def python(name: str, cache: pathlib.Path) -> pathlib.Path:
    """The Python that has peers/requirements-NAME.txt, set up under `cache` on first use."""
    requirements = PEERS / f"requirements-{name}.txt"
    folder = cache / "environments" / name
    installed, executable = folder / "installed.txt", folder / "bin" / "python"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"Setting up {folder} ...", file=sys.stderr)
        run = PEERS.parents[1] / "run"
        subprocess.run([run, "uv", "venv", "-q", "--clear", "--seed", "--python", sys.executable, folder], check=True)
        # pip rather than uv, since pip's settings are where a machine names its CPU build of PyTorch.
        subprocess.run([executable, "-m", "pip", "install", "-q", "-r", requirements], check=True, stdout=sys.stderr)
        installed.write_text(requirements.read_text())
    return executable
