"""Real workers in their own processes, and a small job to run on them."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow_federated as tff

from program.certificates import make_certificates
from program_logic.computations import client_update, clients, fed_avg, server_update
from program_logic.models.model import Model, ModelSpec

ROOT = Path(__file__).parents[2]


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
def running_sites(request, tmp_path_factory):
    """A block within which a worker serves each site's folder. It gives their addresses."""

    @contextlib.contextmanager
    def run(folders):
        request.getfixturevalue("bubblewrap")
        with contextlib.ExitStack() as stack:
            workers = {s: Worker(folders[s], f"--socket={tmp_path_factory.mktemp('s')}/socket") for s in folders}
            for worker in workers.values():
                stack.callback(worker.kill)
            yield {site: worker.address for site, worker in workers.items()}

    return run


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


@pytest.fixture(scope="session")
def deal_clients():
    """Writes the same clients as ROOT/SITE/train [1]/NAME and as ROOT/all/NAME. The sites are uneven."""

    def deal(root, homes=("north",) * 5 + ("south [2]",) * 3 + ("west",)):
        random = np.random.default_rng(0)
        truth = random.normal(size=12)
        for number, site in enumerate(random.permutation(homes)):
            x = random.normal(size=(random.integers(1, 40), 12)) * (random.random(12) < 0.7)
            pairs = (" ".join(f"{i + 1}:{value:.4f}" for i, value in enumerate(row) if value) for row in x)
            text = "".join(f"{int(row @ truth > 0)} {line}\n" for row, line in zip(x, pairs, strict=True))
            for folder in (root / "all", root / site / "train [1]"):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"client [{number}] é.svm").write_text(text)
        return root

    return deal


@pytest.fixture(scope="session")
def build_process():
    """FedAvg on `deal_clients`, with shuffles and a server optimizer that has state."""
    loader = functools.cache(clients.ClientLoader)

    @functools.cache
    def build(averaging=None, width=13):
        return fed_avg.build_fed_avg(
            Model(ModelSpec("binary", width, labels=(0.0, 1.0))),
            client_update.ClientSettings(learning_rate=0.3, batch_size=8),
            server_update.ServerSettings(tff.learning.optimizers.build_sgdm(1.0, momentum=0.9)),
            loader=loader(),
            averaging=averaging,
        )

    return build


@pytest.fixture(scope="session")
def train():
    """The trainable weights as one vector, and the last metrics, after a round on each cohort."""

    def run(context, process, cohorts):
        with tff.framework.get_context_stack().install(context):
            state = process.initialize()
            for cohort in cohorts:
                state, metrics = process.next(state, cohort)
        return np.concatenate([np.ravel(part) for part in state.weights.trainable]), metrics

    return run
