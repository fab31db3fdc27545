"""The commands that docs/runtimes.md and docs/site.md show."""

import json
import pathlib
import re
import shutil
import socket
import subprocess
import textwrap

import pytest

from program.certificates import sign_request
from program.runtimes import remote
from program.site.policy import Policy, load_policy


@pytest.fixture
def start(bubblewrap, request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def run(command):
        worker = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        request.addfinalizer(worker.communicate)
        request.addfinalizer(worker.terminate)
        return worker.stdout.readline().split()[-1]

    return run


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def with_words(command, replacements):
    for shown, here in replacements.items():
        command = [word.replace(shown, here) for word in command]
    return command


def write_clients(folder, text):
    for part in "train", "test":
        pathlib.Path(folder, part).mkdir(parents=True)
        pathlib.Path(folder, part, f"{pathlib.Path(folder).name}.svm").write_text(text * 20)


def test_the_commands_shown_train_across_two_sites(shown_commands, start, port):
    certify, north, south, train = shown_commands("docs/runtimes.md")
    subprocess.run(certify, check=True)
    write_clients("north", "1 1:1\n")
    write_clients("south", "-1 2:1\n")
    address = start(with_words(north, {"/srv/clients": "north", "0.0.0.0:7443": "127.0.0.1:0"}))
    start(with_words(south, {"/srv/clients": "south", "coordinator.example.org:7443": port}))
    train = with_words(train, {"north.example.org:7443": address, "0.0.0.0:7443": port})
    subprocess.run([*train, "--total_rounds=5"], check=True)
    assert json.loads(pathlib.Path("run/summary.json").read_text())["test"]["accuracy"] == 1


def test_the_operators_page_leads_to_a_running_site(shown_commands, start, port, tmp_path, pytestconfig):
    here = {top: f"{tmp_path}{top}" for top in ("/etc/fedlight", "/srv/clients", "/var/lib/fedlight")}
    here["coordinator.example.org:7443"] = port
    request, check, serve, audit = (with_words(command, here) for command in shown_commands("docs/site.md"))
    page = (pytestconfig.rootpath / "docs/site.md").read_text()
    rules, flags, _ = with_words(
        map(textwrap.dedent, re.findall(r"```(?:yaml|text)\n(.*?) *```", page, re.DOTALL)), here
    )
    write_clients("srv/clients", "1 1:1\n")
    subprocess.run(request, check=True)
    sign_request(tmp_path / "authority", "north", tmp_path / "etc/fedlight/tls/request.pem")
    shutil.copytree(tmp_path / "authority/sites/north", "etc/fedlight/tls", dirs_exist_ok=True)
    pathlib.Path("etc/fedlight/policy.yaml").write_text(rules)
    pathlib.Path("etc/fedlight/worker.flags").write_text(flags)
    subprocess.run(check, check=True)
    start(serve)
    with remote.remote_workers({"north": None}, "authority/coordinator", listen=port) as runtime:
        assert len(runtime.list_clients("train")) == 1
    assert json.loads(subprocess.check_output(audit))["lines"] == 2
    assert all(re.search(rf"(?m)^\| [^|]*`{rule}`", page) for rule in Policy.__annotations__)
    assert load_policy("etc/fedlight/policy.yaml").min_rows == 20
