import subprocess
import sys

import pytest

from program import __main__ as fedlight
from program import support


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "program", *arguments], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("name", fedlight.COMMANDS)
def test_each_listed_command_shows_its_own_flags(name):
    done = run(name, "--help")
    assert done.returncode == 0, done.stderr
    assert f"program.{fedlight.COMMANDS[name][0]}" in done.stdout


def test_an_unknown_command_gets_the_list():
    done = run("trian")
    assert done.returncode == 1
    assert done.stderr.startswith("error: 'trian' is not a command.")
    assert "partition" in done.stderr


@pytest.mark.parametrize(
    ("python", "machine", "tff", "cause"),
    [
        ((3, 12), "Linux x86_64", "", "needs Python 3.11, and this is 3.12"),
        ((3, 11), "Darwin arm64", "", "only on Linux x86_64, as TensorFlow Federated does, and this is Darwin arm64"),
        ((3, 11), "Linux x86_64", "0.86.0", "has 0.86.0"),
        ((3, 11), "Linux x86_64", "", "has none"),
    ],
)
def test_what_is_unsupported_is_named(python, machine, tff, cause):
    assert cause in support.obstacle(python, machine, tff)


def test_a_python_without_the_packages_gets_one_line():
    done = subprocess.run([sys.executable, "-S", "-m", "program", "train"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.startswith("error: fedlight needs tensorflow-federated 0.87.0")
    assert done.stderr.count("\n") == 1
