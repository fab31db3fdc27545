"""Real workers, in their own processes or in this one, and a small job to run on them."""

import asyncio
import contextlib
import functools
import gc
import json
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
from program.runtimes.in_process import graphs
from program.runtimes.workers import tls
from program.runtimes.workers.remote_site import SiteRefused
from program.site import policy, service, session
from program.site.engine import relay, sandbox
from program_logic import SvmlightDataSource, options, processes
from program_logic.computations import client_update, clients, fed_avg, server_update
from program_logic.job import Job
from program_logic.models.model import Model, ModelSpec

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session", autouse=True)
def quick_tracing():
    """As in the commands. What has been imported by now lives to the end, so no collection need visit it."""
    gc.freeze()
    with graphs.without_stack_traces():
        yield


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
        """The worker, and a bubblewrap and an engine for each link that has computed."""
        return [self.process, *self.process.children(recursive=True)]

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()


@pytest.fixture
def start_worker(bubblewrap, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("sockets")))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    workers = []

    def start(*arguments, **options):
        workers.append(Worker(*arguments, **options))
        return workers[-1]

    yield start
    for worker in workers:
        worker.kill()


class _Unchecked(sandbox.Sandbox):
    async def check(self):
        """A worker starts an engine just to see that it can. The fixture `bubblewrap` has seen that."""


class Served:
    """A site's service in this process, which spares it the import of TensorFlow. Its engines are confined as ever."""

    def __init__(self, data_dir, state, tls_dir=None, connect=None, **rules):
        self.data_dir, self.state, self.rules, self.connect = data_dir, state, {"min_rows": 0, "approved": []}, connect
        self.credentials = tls_dir and tls.Credentials(tls_dir, tls.SITE)
        self.address = "127.0.0.1:0" if tls_dir else f"unix:{state}/socket"
        self.allow(**rules)
        self.start()

    def start(self):
        self._stack = stack = contextlib.ExitStack()
        confinement = _Unchecked({str(self.data_dir): str(self.data_dir)}, str(self.data_dir))
        engines = stack.enter_context(relay.serving_in_background(confinement))
        rules = policy.PolicyFile(str(self.state / "policy.yaml"))
        site = session.Site(
            str(self.data_dir), rules, self.state / "audit.jsonl", engines, confinement, self.credentials
        )
        if self.connect:
            stack.enter_context(service.dialling(site, self.connect))
        else:
            self.address = stack.enter_context(service.listening(site, self.address))

    def stop(self):
        self._stack.close()

    def allow(self, **rules):
        """Changes the policy file. None takes a rule out."""
        self.rules = {name: value for name, value in (self.rules | rules).items() if value is not None}
        (self.state / "draft").write_text(json.dumps(self.rules))
        (self.state / "draft").replace(self.state / "policy.yaml")

    def approve_what_waits(self):
        self.allow(approved=[*self.rules["approved"], *(path.stem for path in self.state.glob("unapproved/*.txt"))])

    def log(self):
        return [json.loads(line) for line in (self.state / "audit.jsonl").read_text().splitlines()]

    def charges(self):
        """The noise multipliers in its ledger."""
        lines = (self.state / "audit.privacy/ledger.jsonl").read_text().splitlines()
        return [json.loads(line)["noise_multiplier"] for line in lines]


def _serving(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def serve(data_dir, **options):
            site = Served(data_dir, tmp_path_factory.mktemp("site"), **options)
            stack.callback(site.stop)
            return site

        yield serve


@pytest.fixture
def serve(bubblewrap, tmp_path_factory):
    yield from _serving(tmp_path_factory)


@pytest.fixture(scope="module")
def serve_for_module(bubblewrap, tmp_path_factory):
    yield from _serving(tmp_path_factory)


@pytest.fixture(scope="session")
def approving():
    """Runs an action, and does as operators would whenever their sites refuse the user's own code."""

    def run(sites, action):
        for _ in range(10):
            try:
                return action()
            except SiteRefused as refusal:
                if refusal.rule != "approved":
                    raise
                for site in sites:
                    site.approve_what_waits()
        pytest.fail("Approval did not help.")

    return run


@pytest.fixture(scope="session")
def small_job(tmp_path_factory, deal_clients, shared_context):
    """The processes of a completed job for `deal_clients`, with any `settings`. Sites need approve nothing of it."""

    @functools.cache
    def build(**settings):
        job = options.build(Job, {"model": "linear", "feature_scaling": "max_abs", **settings})
        source = SvmlightDataSource(deal_clients(tmp_path_factory.mktemp("sample")) / "all", sites=2)
        with tff.framework.get_context_stack().install(shared_context):
            job, weights = asyncio.run(processes.complete_job(job.with_files(), source))
        return processes.build_processes(job, weights, use_xla=False)

    return build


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

    def deal(root, homes=("north",) * 5 + ("south [2]",) * 3 + ("west",), fewest_rows=1):
        random = np.random.default_rng(0)
        truth = random.normal(size=12)
        for number, site in enumerate(random.permutation(homes)):
            x = random.normal(size=(random.integers(fewest_rows, 40), 12)) * (random.random(12) < 0.7)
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


@pytest.fixture(scope="session")
def engines():
    """Lists the engines that this process has started."""
    return lambda: [child for child in psutil.Process().children(recursive=True) if child.name() == "worker_binary"]
