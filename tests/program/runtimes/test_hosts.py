"""A coordinator and three sites, each in a network namespace of its own, joined by virtual cables.

North listens. The other two are behind firewalls that drop every inbound connection, and dial out.
"""

import contextlib
import csv
import itertools
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow_federated as tff

import program
from program.runtimes.workers import messages
from program.site import audit_log
from program_logic import processes
from program_logic.computations import steps
from program_logic.computations.first_pass import histograms, statistics
from program_logic.job import Job, Reading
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
FIREWALL = (
    "table inet wall { chain in { type filter hook input priority 0; policy drop; ct state established accept; }; }"
)

# A coordinator with a valid certificate, which sends north the requests on its standard input.
PROBE = """
import pickle, sys
from program.runtimes.workers import messages, remote_site, tls
link, _ = remote_site.call_site("north", "10.0.0.2:7443", tls.Credentials(sys.argv[1], tls.COORDINATOR))
for fields, tensors in pickle.load(sys.stdin.buffer):
    link.send(messages.encode({"id": 0, "computation": 0, "aggregation": 0, **fields}, tensors))
    print(messages.decode(link.receive(200)).fields.get("refused"))
"""


@pytest.fixture
def hosts(require):
    """For the coordinator and for each site, the words that run a command on that host, and each site's flag."""
    require(
        "network namespaces, unshare, nsenter, ip and nft",
        [
            "unshare",
            "-rn",
            "sh",
            "-c",
            "ip link add name one type veth peer name two && command -v nsenter && nft list ruleset",
        ],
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
            if n:
                subprocess.run([*host, "nft", "-f", "-"], input=FIREWALL, text=True, check=True)
            sites[site] = host, f"--connect=10.0.{n}.1:7443" if n else "--listen=10.0.0.2:7443"
        yield coordinator, sites


def weights_in(output):
    return np.concatenate([np.ravel(part) for part in read_model(output / "model")[1].trainable])


def forbidden_requests(tmp_path):
    """Each request, and the rule that must refuse it."""
    (tmp_path / "functions.py").write_text("def nothing(): pass\n")
    loader = processes.build_processes(Job()).loader
    counting = histograms.build_histograms(loader, statistics.count_sizes)
    job, step, arguments = steps.describe(counting)
    prepare = {"request": "prepare", "type": str(counting.type_signature), "step": step, "arguments": arguments}
    with_code = Job(Reading(preprocessing_fns=tmp_path / "functions.py")).with_files()
    reader = tff.framework.serialize_computation(loader.read).SerializeToString()
    hello = {"request": "hello", "version": messages.VERSION, "protocol": messages.PROTOCOL, "site": "north"}

    def total(path):
        return {"request": "sum"}, [np.array([path], object), np.array([1.0, 0, 0])]

    return [
        ((hello | {"since": 0, "cache_bytes": 0, "on_changed_file": "stop"}, ()), None),
        ((prepare, [np.frombuffer(reader, np.uint8)]), "approved"),
        ((prepare | {"job": with_code.to_json()}, ()), "approved"),
        ((prepare | {"job": job.to_json(), "step": "pack"}, ()), "sums"),
        ((prepare | {"job": job.to_json()}, ()), None),
        (total(b"../all/client [0] \xc3\xa9.svm"), "paths"),
        (total(b"one.svm"), "min_rows"),
    ]


@contextlib.contextmanager
def paused_run(command):
    """Gives `await_line(text)`, `go_on()` and the process of a coordinator that pauses after each round."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(["env", "PAUSE=1", *command], cwd=ROOT, **pipes) as run:
        said = []

        def await_line(text):
            for line in run.stdout:
                said.append(line)
                if text in line:
                    return
            pytest.fail(f"The coordinator never said {text!r}:\n{''.join(said)}")

        try:
            yield await_line, lambda rounds=1: print(end="\n" * rounds, file=run.stdin, flush=True), run
        finally:
            run.kill()


def test_three_sites_through_refusals_a_freeze_a_kill_and_a_resume(
    tmp_path, hosts, deal_clients, certificates, start_worker, all_end, as_svmlight
):
    coordinator, sites = hosts
    data = deal_clients(tmp_path / "data", fewest_rows=10)
    (data / "north/one.svm").write_text("1 1:1\n")
    (tmp_path / "pause.py").write_text(PAUSE)
    workers = {
        site: start_worker(
            data / site,
            flag,
            f"--tls_dir={certificates}/sites/{site}",
            f"--audit_log={tmp_path}/{site}.log",
            prefix=host,
        )
        for site, (host, flag) in sites.items()
    }
    requests, rules = zip(*forbidden_requests(tmp_path), strict=True)
    probe = [*coordinator, sys.executable, "-c", PROBE, certificates / "coordinator"]
    assert subprocess.check_output(probe, input=pickle.dumps(requests), cwd=ROOT).decode().split() == list(
        map(str, rules)
    )
    assert [json.loads(line)["rule"] for line in (tmp_path / "north.log").read_text().splitlines()] == list(rules)

    job = {"total_rounds": 8, "clients_per_round": 4, "checkpoint_every_k_rounds": 5, "evaluate_every_n_rounds": 4}
    job |= {"model": "linear", "server_optimizer": "sgd", "server_learning_rate": 1, "server_schedule": "constant"}
    job |= {
        "client_learning_rate": 0.3,
        "feature_scaling": "none",
        "should_discard_round": f"{tmp_path}/pause.py:pause",
    }
    # An empty file system covers all the data, for the coordinator alone.
    blind = [*coordinator, "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', data]
    remote = [
        *(*blind, sys.executable, "-m", "program.main", "--runtime=remote"),
        *("--workers=north=10.0.0.2:7443,south [2],west", "--listen=0.0.0.0:7443"),
        *(f"--tls_dir={certificates}/coordinator", "--max_worker_retries=1"),
    ]
    command = [*remote, *(f"--{name}={value}" for name, value in job.items())]
    command += [f"--train_data={FOLDER}", f"--test_data={FOLDER}", f"--output_dir={tmp_path}/remote"]
    assert subprocess.check_output([*blind, "ls", data]) == b""

    with paused_run(command) as (await_line, go_on, run):
        await_line("paused")  # After round 1.
        workers["south [2]"].process.suspend()
        go_on()
        await_line("Waiting for south [2]")
        await_line("Retry 1 of 1 in 1 s: site south [2]")
        workers["south [2]"].process.resume()
        for _ in (2, 3, 4, 5):
            await_line("paused")
            go_on()
        await_line("paused")
        killed = workers["north"].family()
        workers["north"].kill()
        all_end(killed)
        go_on()
        await_line("error: site north at")
        assert run.wait() == 1

    shutil.copytree(tmp_path / "remote", tmp_path / "moved")
    workers["north"].start()
    resumed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert resumed.returncode == 0, resumed.stderr
    assert "Round 1/8" not in resumed.stderr and "in 1 round trip." in resumed.stderr
    all_end([process for worker in workers.values() for process in worker.family()[1:]])

    local = job | {"train_data": data / "all", "test_data": data / "all"}
    scores = program.train(**local, output_dir=tmp_path / "embedded")["test"]
    program.train(**local, output_dir=tmp_path / "moved", runtime="tff")
    expected = weights_in(tmp_path / "embedded")
    assert np.abs(expected).max() > 0.01 and scores["loss"] < np.log(2)
    for output in (tmp_path / "remote", tmp_path / "moved"):
        np.testing.assert_allclose(weights_in(output), expected, rtol=0, atol=1e-5)
        assert json.loads((output / "summary.json").read_text())["test"] == pytest.approx(scores, abs=1e-4)

    for number, (site, part) in enumerate(itertools.product(sites, ("curved", "unseen"))):
        x = np.random.default_rng(number).normal(size=(800, 3)).round(3)
        for folder in (data / site / part, data / part):
            folder.mkdir(exist_ok=True)
            (folder / f"{site}.svm").write_text(as_svmlight(x, (x[:, 0] + x[:, 1] * x[:, 2] > 0) * 1))
    auto = ["--train_data=curved", "--test_data=unseen", "--total_rounds=60", f"--output_dir={tmp_path}/auto"]
    subprocess.run([*remote, *auto], cwd=ROOT, check=True, timeout=600)
    found = json.loads((tmp_path / "auto/summary.json").read_text())
    pooled = program.train(
        train_data=data / "curved", test_data=data / "unseen", total_rounds=60, output_dir=tmp_path / "auto here"
    )
    assert found["secure_aggregation"] and "network" in found["model"]["candidates"]
    assert 0.9 < found["test"]["accuracy"] == pytest.approx(pooled["test"]["accuracy"], abs=0.005)

    with paused_run([*command, "--min_sites=2", f"--output_dir={tmp_path}/fewer"]) as (await_line, go_on, run):
        await_line("paused")
        workers["west"].kill()
        go_on(rounds=20)
        await_line("Going on without west")
        await_line("Trained for 8 rounds")
        assert run.wait() == 0
    with open(tmp_path / "fewer/metrics/train.csv") as file:
        assert [row["sites/west"] + row["sites/north"] for row in csv.DictReader(file)] == ["11"] + ["01"] * 7
    for site in sites:
        assert any(job["allowed"]["round"] >= 8 for job in audit_log.summarise(tmp_path / f"{site}.log")["jobs"])
