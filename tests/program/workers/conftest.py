"""Real workers, in their own processes."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from program.certificates import make_certificates

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="session")
def require():
    """Skips with the reason where a machine cannot run `command`. Continuous integration must be able to."""

    def check(what, command):
        if not shutil.which(command[0]):
            reason = f"{command[0]} is not installed"
        elif (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            reason = result.stderr.strip()
        else:
            return
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This test needs {what}: {reason}")

    return check


@pytest.fixture(scope="session")
def bubblewrap(require):
    require("bubblewrap and user namespaces", ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"])


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    make_certificates(folder, ["north", "south [2]", "west"])
    return folder


class Worker:
    def __init__(self, data_dir, *flags, prefix=()):
        self.command = [*prefix, sys.executable, "-m", "program.worker", f"--data_dir={data_dir}", *flags]
        self.start()

    def start(self):
        self.process = psutil.Popen(self.command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        with self.process.stdout:
            self.address = self.process.stdout.readline().split()[-1]

    def family(self):
        """The worker, and a bubblewrap and an engine for each connection."""
        return [self.process, *self.process.children(recursive=True)]

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()


@pytest.fixture
def start_worker(bubblewrap, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("sockets")))
    workers = []

    def start(*arguments, **options):
        workers.append(Worker(*arguments, **options))
        return workers[-1]

    yield start
    for worker in workers:
        worker.kill()


@pytest.fixture(scope="session")
def eventually():
    def wait(condition, seconds=120):
        end = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < end, "The condition never came true."
            time.sleep(0.02)

    return wait


@pytest.fixture(scope="session")
def all_end(eventually):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return lambda processes: eventually(lambda: all(map(ended, processes)), seconds=20)
