"""A coordinator and three sites, each in a network namespace of its own, joined by virtual cables."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from program import flags, program
from program.settings import Settings
from program_logic.models.released.model_files import read_model

ROOT = Path(__file__).parents[3]
SITES = ("north", "south [2]", "west")
FOLDER = "train [1]"

# As the discard rule, this holds the coordinator after each round until the test lets it go on.
PAUSE = """
def pause(output):
    import os
    if "PAUSE" in os.environ:
        print("paused", flush=True)
        input()
    return False
"""


@pytest.fixture
def hosts(require):
    """For the coordinator and for each site, the words that run a command on that host, and each site's address."""
    require(
        "network namespaces, unshare, nsenter and ip",
        ["unshare", "-rn", "sh", "-c", "ip link add name one type veth peer name two && command -v nsenter"],
    )
    with contextlib.ExitStack() as stack:

        def new_host(*unshare):
            """A namespace lasts as long as a process is in it: here, until its standard input is closed."""
            command = [*unshare, "sh", "-c", "echo; exec cat"]
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline()
            return holder.pid, ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

        def ip(host, *commands):
            subprocess.run([*host, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

        _, coordinator = new_host("unshare", "--map-root-user", "--net")
        sites = {}
        for n, site in enumerate(SITES):
            pid, host = new_host(*coordinator, "unshare", "--net")
            cable = f"link add name to{n} type veth peer name out netns {pid}"
            ip(coordinator, cable, f"address add 10.0.{n}.1/24 dev to{n}", f"link set to{n} up")
            ip(host, f"address add 10.0.{n}.2/24 dev out", "link set out up")
            sites[site] = host, f"10.0.{n}.2:7443"
        yield coordinator, sites


def train_here(*words):
    program.run(flags.parse(Settings, words), words)


def weights_in(output):
    return np.concatenate([np.ravel(part) for part in read_model(output / "model")[1].trainable])


def test_three_sites_through_a_kill_a_freeze_and_a_resume(
    tmp_path, hosts, deal_clients, certificates, start_worker, all_end
):
    coordinator, sites = hosts
    data = deal_clients(tmp_path / "data")
    (tmp_path / "pause.py").write_text(PAUSE)
    workers = {
        site: start_worker(data / site, f"--listen={address}", f"--tls_dir={certificates}/sites/{site}", prefix=host)
        for site, (host, address) in sites.items()
    }
    job = ["--total_rounds=8", "--clients_per_round=4", "--checkpoint_every_k_rounds=5"]
    job += ["--evaluate_every_n_rounds=4", f"--should_discard_round={tmp_path}/pause.py:pause"]
    local_data = [f"--train_data={data}/all", f"--test_data={data}/all"]
    # An empty file system covers all the data, for the coordinator alone.
    blind = [*coordinator, "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', data]
    command = [
        *(*blind, sys.executable, "-m", "program.main", *job, f"--output_dir={tmp_path}/remote"),
        *(f"--train_data={FOLDER}", f"--test_data={FOLDER}", "--runtime=remote"),
        "--workers=" + ",".join(f"{site}={worker.address}" for site, worker in workers.items()),
        *(f"--tls_dir={certificates}/coordinator", "--worker_deadline=5", "--max_worker_retries=2"),
    ]
    assert subprocess.check_output([*blind, "ls", data]) == b""

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(["env", "PAUSE=1", *command], cwd=ROOT, **pipes) as run:
        said = []

        def await_line(text):
            for line in run.stdout:
                said.append(line)
                if text in line:
                    return
            pytest.fail(f"The coordinator never said {text!r}:\n{''.join(said)}")

        def go_on():
            print(file=run.stdin, flush=True)

        try:
            await_line("paused")  # After round 1.
            killed = workers["north"].family()
            workers["north"].kill()
            all_end(killed)
            workers["north"].start()
            go_on()
            await_line("site north at")

            await_line("paused")
            frozen = workers["south [2]"].family()
            for process in frozen:
                process.suspend()
            go_on()
            await_line(f"site south [2] at {sites['south [2]'][1]} did not answer within 5 s")
            for process in frozen:
                with contextlib.suppress(psutil.NoSuchProcess):  # Once awake, the worker ends the abandoned engine.
                    process.resume()

            for _ in (3, 4, 5):
                await_line("paused")
                go_on()
            await_line("paused")
            workers["west"].kill()
            go_on()
            await_line("error: site west at")
            assert run.wait() == 1
        finally:
            run.kill()

    shutil.copytree(tmp_path / "remote", tmp_path / "moved")
    workers["west"].start()
    resumed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert resumed.returncode == 0, resumed.stderr
    assert "Round 1/8" not in resumed.stderr and "A round moves" in resumed.stderr
    all_end([process for worker in workers.values() for process in worker.family()[1:]])

    train_here(*job, *local_data, f"--output_dir={tmp_path}/embedded")
    train_here(*job, *local_data, f"--output_dir={tmp_path}/moved", "--runtime=tff")
    expected = weights_in(tmp_path / "embedded")
    scores = json.loads((tmp_path / "embedded/summary.json").read_text())["test"]
    assert np.abs(expected).max() > 0.01 and scores["loss"] < np.log(2)
    for output in (tmp_path / "remote", tmp_path / "moved"):
        np.testing.assert_allclose(weights_in(output), expected, rtol=0, atol=1e-5)
        assert json.loads((output / "summary.json").read_text())["test"] == pytest.approx(scores, abs=1e-4)
