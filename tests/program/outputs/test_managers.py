"""Real FedAvg runs that write an output folder, and the faults that they must survive."""

import asyncio
import collections
import contextlib
import errno
import itertools
import json
import os
import pathlib
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import urllib.request

import numpy as np
import pytest
import tensorflow_federated as tff

from program.outputs import durable
from program.outputs.folder import open_folder
from program.outputs.managers import open_managers
from program.outputs.record import RunRecord, population
from program.runtimes.embedded import EmbeddedContext
from program_logic.computations import client_update, fed_avg, server_update
from program_logic.data.source import SvmlightDataSource
from program_logic.models.model import Model, ModelSpec
from program_logic.training import train_model
from tools import run_contents


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Runs 7 rounds, with retries, and says whether there was anything to do."""
    data = tmp_path_factory.mktemp("clients")
    for client in range(6):
        (data / f"{client}.svm").write_text("".join(f"{row % 2} {row % 3}:{client + 1}\n" for row in range(client + 2)))
    source = SvmlightDataSource(data, sites=2)
    process = fed_avg.build_fed_avg(
        Model(ModelSpec("binary", 3, (0, 1))),
        client_update.ClientSettings(0.1, batch_size=2),
        server_update.ServerSettings(tff.learning.optimizers.build_adam(0.1), cosine_rounds=7),
    )
    record = RunRecord({}, population(source.clients))

    # The model's export takes a hundred times as long as the rest, and has tests of its own.
    def export(folder, weights):
        (folder / "variables").mkdir()
        np.save(folder / "variables" / "table.npy", weights.trainable[0])

    async def evaluate(weights):
        return {"accuracy": weights.trainable[0].sum(), "auc": np.float32("nan"), "confusion": np.eye(2)}

    def run(path, rounds=7, **overrides):
        with open_folder(path) as folder:
            folder.saved_facts(record, rounds)
            if folder.is_finished(rounds):
                return False
            with open_managers(
                folder,
                record,
                total_rounds=rounds,
                export=export,
                describe=lambda: {"task": "binary", "privacy": None},
                write_report=lambda path, result: path.write_bytes((folder.metrics / "test.csv").read_bytes()),
                keep_checkpoints=2,
            ) as managers:
                arguments = {
                    "train_process": process,
                    "train_data_source": source,
                    "train_per_round_clients": 2,
                    "train_total_rounds": rounds,
                    "begin_attempt": fed_avg.stamp_attempt,
                    "should_discard_round": lambda output: output.metrics["client_work"]["train"]["rows"] % 3 == 0,
                    "max_round_retries": 9,
                    "evaluate": evaluate,
                    "evaluation_periodicity": 2,
                    "checkpoint_every_k_rounds": 3,
                    "release_every_n_rounds": 4,
                }
                asyncio.run(train_model(**arguments | managers | overrides))
        return True

    with tff.framework.get_context_stack().install(EmbeddedContext(2)):
        yield run


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken")
    train(path)
    return path


class PowerCut(BaseException):
    pass


class Disk:
    """Fails the change to the file system that has the number `fatal` and, in a power cut, all later ones."""

    def __init__(self, root, fatal, power_cut):
        self.root, self.fatal, self.power_cut = root, fatal, power_cut
        self.count, self.failed = itertools.count(), None
        self.synced_sizes = collections.defaultdict(int)  # By inode.
        self.lock = threading.RLock()

    @contextlib.contextmanager
    def installed(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("fsync", "replace", "mkdir", "unlink", "rmdir", "truncate"):
                patch.setattr(os, name, self.guard(name, getattr(os, name)))
            patch.setattr(pathlib.Path, "open", self.guard("open", pathlib.Path.open))
            yield

    def guard(self, name, function):
        def guarded(target, *args, **kwargs):
            if name == "open" and (args or [kwargs.get("mode", "r")])[0].startswith("r"):
                return function(target, *args, **kwargs)
            with self.lock:
                if next(self.count) == self.fatal:
                    self.failed = name
                    raise PowerCut if self.power_cut else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                if self.failed and self.power_cut:
                    raise PowerCut
                if name == "fsync":
                    self.synced_sizes[os.fstat(target).st_ino] = os.fstat(target).st_size
                    return None  # Counted, which is all that matters here, and much quicker.
                if name == "unlink":  # The inode's number will be used again.
                    self.synced_sizes.pop(os.stat(target, **kwargs).st_ino, None)
                return function(target, *args, **kwargs)

        return guarded

    def lose_unsynced_bytes(self):
        generator = random.Random(self.fatal)
        for path in sorted(filter(pathlib.Path.is_file, self.root.rglob("*"))):
            os.truncate(path, generator.randint(self.synced_sizes[path.stat().st_ino], path.stat().st_size))


@pytest.mark.parametrize("power_cut", [True, False], ids=["power cut", "full disk"])
def test_a_fault_at_any_write_changes_nothing_in_the_end(train, unbroken, tmp_path, power_cut):
    expected = run_contents.read(unbroken)
    failed = collections.Counter()
    for fatal in itertools.count():
        path = tmp_path / str(fatal)
        disk = Disk(path, fatal, power_cut)
        with disk.installed():
            try:
                train(path)
            except (PowerCut, durable.WriteError) as error:
                assert power_cut or re.match(f"cannot write {path}.*: No space left on device", str(error))
            else:
                assert not disk.failed, "the failure went unnoticed"
                break
        failed[disk.failed] += 1
        disk.lose_unsynced_bytes()
        left = run_contents.read(path, skip=("metrics", "tensorboard"))
        visible = {name: content for name, content in left.items() if not re.search(r"(^|/)\.", name)}
        assert all(content == expected.get(name, content) for name, content in visible.items()), "a file is torn"
        train(path)
        assert not run_contents.differing(expected, run_contents.read(path)), f"after write {fatal}"
    assert failed.keys() == {"open", "fsync", "replace", "mkdir", "unlink"}


def test_what_a_run_writes(unbroken):
    contents = run_contents.read(unbroken)
    assert set(contents) == {
        "checkpoints/program_state_6",
        "checkpoints/program_state_7",
        "checkpoints/released.json",
        "metrics/test.csv",
        "metrics/train.csv",
        "model/variables/table.npy",
        "models/round_4/variables/table.npy",
        "report.html",
        "summary.json",
        "tensorboard/test/events.out.tfevents.fedlight",
        "tensorboard/train/events.out.tfevents.fedlight",
    }
    rounds = np.genfromtxt(unbroken / "metrics" / "train.csv", delimiter=",", names=True)
    assert rounds.dtype.names[:2] + rounds.dtype.names[-2:] == ("round", "loss", "retries", "seconds")
    assert rounds["round"].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert rounds["retries"].any()
    tests = np.genfromtxt(unbroken / "metrics" / "test.csv", delimiter=",", names=True)
    assert tests["round"].tolist() == [2, 4, 6, 7]
    test = {"accuracy": tests["accuracy"][-1], "auc": None}
    assert json.loads(contents["summary.json"]) == {"round": 7, "task": "binary", "privacy": None, "test": test}


def test_a_finished_run_is_left_alone_and_a_deleted_model_comes_back(train, unbroken, tmp_path):
    train(tmp_path)
    times = {path: path.stat().st_ctime_ns for path in (tmp_path, *tmp_path.rglob("*"))}
    assert not train(tmp_path)
    assert times == {path: path.stat().st_ctime_ns for path in (tmp_path, *tmp_path.rglob("*"))}
    durable.remove(tmp_path / "model")
    assert train(tmp_path)
    assert run_contents.read(tmp_path) == run_contents.read(unbroken)


@pytest.mark.parametrize(
    "name", ["model/variables/table.npy", "report.html", "summary.json", "checkpoints/released.json"]
)
def test_a_damaged_release_is_made_again(train, unbroken, tmp_path, name):
    path = shutil.copytree(unbroken, tmp_path / "run") / name
    path.write_bytes(path.read_bytes()[::-1])
    assert train(tmp_path / "run")
    assert run_contents.read(tmp_path / "run") == run_contents.read(unbroken)


def test_a_users_files_stay_when_models_are_released_again(train, tmp_path):
    train(tmp_path, rounds=4, checkpoint_every_k_rounds=0)
    notes = [tmp_path / name for name in ("model/NOTES.txt", "models/round_4/variables/NOTES.txt")]
    for path in notes:
        path.write_text("approved")
    assert not train(tmp_path, rounds=4)
    durable.remove(tmp_path / "checkpoints" / "program_state_4")  # So that round 4 is released again.
    assert train(tmp_path)
    assert [path.read_text() for path in notes] == ["approved", "approved"]


def test_a_finished_run_can_be_moved_and_given_more_rounds(train, unbroken, tmp_path):
    train(tmp_path / "here", rounds=4)
    train((tmp_path / "here").rename(tmp_path / "there"))
    assert run_contents.read(tmp_path / "there") == run_contents.read(unbroken)


def test_the_run_goes_on_from_the_checkpoint_before_a_damaged_one(train, unbroken, tmp_path):
    train(tmp_path)
    os.truncate(tmp_path / "checkpoints" / "program_state_7", 500)
    assert train(tmp_path)
    differing = run_contents.differing(run_contents.read(unbroken), run_contents.read(tmp_path))
    assert differing == ["checkpoints/damaged_program_state_7"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_round_and_says_how_to_go_on(train, unbroken, tmp_path, number, warnings_logged):
    def begin_attempt(state, round_number, attempt):
        if (round_number, attempt) == (5, 0):
            signal.raise_signal(number)
        return fed_avg.stamp_attempt(state, round_number, attempt)

    with pytest.raises(SystemExit) as raised:
        train(tmp_path, begin_attempt=begin_attempt)
    assert raised.value.code == 128 + number
    assert "Round 5 is saved: run the same command again" in warnings_logged[-1]
    train(tmp_path)
    expected, actual = (run_contents.read(path, skip=("checkpoints",)) for path in (unbroken, tmp_path))
    assert actual == expected


def test_tensorboard_shows_the_run(unbroken, tmp_path):
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={unbroken / 'tensorboard'}"]
    command += ["--host=127.0.0.1", "--port=0"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    log, points = tmp_path / "log", []
    with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as server:
        try:
            deadline = time.monotonic() + 90
            while len(points) < 7 and server.poll() is None and time.monotonic() < deadline:
                time.sleep(0.2)
                if address := re.search(r"TensorBoard \S+ at (http://127\.0\.0\.1:\d+/)", log.read_text()):
                    url = f"{address[1]}data/plugin/scalars/scalars?run=train&tag=loss"
                    with contextlib.suppress(OSError), opener.open(url, timeout=10) as response:
                        points = json.load(response)
        finally:
            server.terminate()
    rounds = np.genfromtxt(unbroken / "metrics" / "train.csv", delimiter=",", names=True)
    assert [step for _, step, _ in points] == [1, 2, 3, 4, 5, 6, 7], log.read_text()
    np.testing.assert_allclose([loss for _, _, loss in points], rounds["loss"], rtol=1e-6)
