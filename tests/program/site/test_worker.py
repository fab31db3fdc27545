"""Whom a worker admits, what its engine can reach, and what is left when it ends."""

import os
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from program.certificates import make_certificates
from program.runtimes.workers import addresses, tls
from program.runtimes.workers.connection import ComputationFailed, Connection, Endpoint, SiteDown, SiteError

ROOT = Path(__file__).parents[3]


@tff.tensorflow.computation(np.str_)
def read(path):
    return tf.io.read_file(path)


@tff.tensorflow.computation(np.str_)
def write(path):
    with tf.control_dependencies([tf.io.write_file(path, "changed")]):
        return tf.identity(path)


def connect(worker, site="north", **credentials):
    credentials = grpc.ssl_channel_credentials(**credentials) if credentials else None
    return Connection(Endpoint(site, worker.address, 30, credentials, tls.host_name(site)), lambda *_: None)


def run(connection, computation, path):
    return connection.compute(
        connection.call(computation, connection.value(os.fsencode(path), tff.TensorType(np.str_)))
    )


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/inside").write_text("1 1:1")
    return tmp_path / "data"


@pytest.fixture
def north(start_worker, data, certificates):
    return start_worker(data, "--listen=127.0.0.1:0", f"--tls_dir={certificates}/sites/north")


def test_only_the_coordinator_is_admitted(north, certificates, tmp_path):
    ours = tls.coordinator_credentials(certificates / "coordinator")
    trusting = {"root_certificates": ours["root_certificates"]}
    make_certificates(tmp_path / "other", ["north"])
    callers = [
        {},  # No TLS.
        trusting,  # No certificate.
        tls.coordinator_credentials(tmp_path / "other/coordinator") | trusting,
        tls.coordinator_credentials(certificates / "sites/west"),
        tls.coordinator_credentials(certificates / "sites/north"),
    ]
    for credentials in callers:
        with pytest.raises(SiteDown):
            connect(north, **credentials)
    assert north.family() == [north.process]  # No engine was ever started for them.
    assert run(connect(north, **ours), read, "inside") == b"1 1:1"


def test_only_the_named_site_is_believed(north, start_worker, data, certificates, tmp_path):
    ours = tls.coordinator_credentials(certificates / "coordinator")
    with pytest.raises(SiteError, match="no valid certificate for site west"):
        connect(north, site="west", **ours)

    make_certificates(tmp_path / "other", ["north"])
    shutil.copy(certificates / "coordinator" / tls.AUTHORITY, tmp_path / "other/sites/north")  # It would admit us.
    stranger = start_worker(data, "--listen=127.0.0.1:0", f"--tls_dir={tmp_path}/other/sites/north")
    with pytest.raises(SiteError, match="no valid certificate for site north"):
        connect(stranger, **ours)


def test_the_engine_reads_its_folder_and_nothing_else(start_worker, data, tmp_path):
    (tmp_path / "outside").write_text("private")
    (data / "link").symlink_to(tmp_path / "outside")
    connection = connect(start_worker(data))

    assert run(connection, read, "inside") == run(connection, read, data / "inside") == b"1 1:1"
    for path in (tmp_path / "outside", "../outside", "link", __file__, tff.__file__):
        assert (data / path).read_bytes()
        with pytest.raises(ComputationFailed):
            run(connection, read, path)
    for path in ("inside", "new", "../new"):
        with pytest.raises(ComputationFailed):
            run(connection, write, path)
    assert (data / "inside").read_text() == "1 1:1"


def test_the_engine_has_no_network_but_its_own_loopback(start_worker, data):
    worker = start_worker(data)
    connection = connect(worker)
    engine = worker.family()[-1]
    assert engine.name() == "worker_binary"
    assert os.readlink(f"/proc/{engine.pid}/ns/net") != os.readlink("/proc/self/ns/net")
    devices = [line.split(":")[0].strip() for line in Path(f"/proc/{engine.pid}/net/dev").read_text().splitlines()[2:]]
    routes = Path(f"/proc/{engine.pid}/net/route").read_text().splitlines()[1:]
    assert "lo" in devices and not routes
    connection.close()


def test_without_certificates_there_is_only_a_private_socket(start_worker, data):
    worker = start_worker(data)
    path = Path(worker.address.removeprefix("unix:"))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert not worker.process.net_connections("inet")
    worker.process.terminate()
    assert worker.process.wait() == 0
    assert not path.parent.exists()


def test_an_engine_ends_with_its_connection(start_worker, data, all_end):
    worker = start_worker(data)
    connection = connect(worker)
    _, *sandbox = worker.family()
    assert len(sandbox) == 2
    connection.close()
    all_end(sandbox)


def test_a_killed_worker_leaves_no_process_or_port(north, certificates, all_end):
    connection = connect(north, **tls.coordinator_credentials(certificates / "coordinator"))
    family = north.family()
    assert len(family) == 3
    north.kill()
    all_end(family)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(addresses.host_and_port(north.address))
    connection.close()


def test_a_killed_program_leaves_nothing_of_its_local_worker(bubblewrap, all_end, eventually):
    script = """if True:
        import socket, sys
        from program.site import sandbox
        from program.site import server
        with server.serving_in_background(sandbox.Sandbox({})) as address:
            caller = socket.socket(socket.AF_UNIX)
            caller.connect(address.replace("unix-abstract:", "\\0"))
            caller.recv(1)  # The engine's greeting.
            print(address.partition(":")[2], flush=True)
            sys.stdin.read()
    """
    with psutil.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as program:
        name = program.stdout.readline().decode().strip()
        sandbox = program.children(recursive=True)
        assert [process.name() for process in sandbox] == ["bwrap", "worker_binary"]
        assert name in Path("/proc/net/unix").read_text()
        program.kill()
        all_end(sandbox)
    eventually(lambda: name not in Path("/proc/net/unix").read_text(), seconds=20)


def refusal(*flags, **options):
    command = [sys.executable, "-m", "program.worker", *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60, **options)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    return result.stderr


def test_a_socket_is_taken_over_only_from_a_dead_worker(start_worker, data, tmp_path_factory):
    flag = f"--socket={tmp_path_factory.mktemp('s')}/socket"
    worker = start_worker(data, flag)
    assert "is taken" in refusal(f"--data_dir={data}", flag)
    assert "is taken" in refusal(f"--data_dir={data}", f"--socket={data}/inside")
    worker.kill()
    worker.start()
    assert run(connect(worker), read, "inside") == b"1 1:1"


def test_unsafe_flags_are_refused(data, certificates):
    assert "only over mutual TLS" in refusal(f"--data_dir={data}", "--listen=127.0.0.1:0")
    assert "could read the key" in refusal(
        f"--data_dir={certificates}", "--listen=127.0.0.1:0", f"--tls_dir={certificates}/sites/north"
    )


def test_a_host_that_cannot_confine_says_why_and_stops(data, tmp_path):
    assert "Install bubblewrap" in refusal(f"--data_dir={data}", env={"PATH": str(tmp_path)})
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    message = refusal(f"--data_dir={data}", env={"PATH": str(tmp_path)})
    assert "cannot confine" in message and "No permissions to create new namespace" in message


def test_the_worker_starts_without_tensorflow():
    script = "import sys, program.worker; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
