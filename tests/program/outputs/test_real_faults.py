"""Real processes, real signals and a real full disk."""

import pathlib
import re
import shlex
import subprocess
import sys
import time

import pytest

from tools import soak

ROOT = pathlib.Path(__file__).parents[3]


@pytest.fixture
def command(tmp_path):
    small = ["--release_every_n_rounds=0", "--validation_fraction=0"]
    return [sys.executable, "-m", "program.main", *soak.write_job(tmp_path), *small]


def run(words):
    return subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=300)


def rounds_in(path):
    return [int(line.partition(",")[0]) for line in path.read_text().splitlines()[1:]]


def test_killed_runs_end_like_an_unbroken_one():
    done = run([sys.executable, "-m", "tools.soak", "--kills=3"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"3 kills in \d+ runs; 0 runs differ", done.stdout)


def test_a_second_process_is_refused_and_sigterm_saves(command, tmp_path):
    command.append("--total_rounds=100000000")
    log, metrics = tmp_path / "log", tmp_path / "output" / "metrics" / "train.csv"
    with log.open("w") as stream, subprocess.Popen(command, cwd=ROOT, stderr=stream) as first:
        try:
            deadline = time.monotonic() + 200
            while not metrics.exists() and first.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
            second = run(command)
            first.terminate()
            first.wait(60)
        finally:
            first.kill()
    assert (second.returncode, "is in use by another run" in second.stderr) == (1, True), second.stderr
    assert first.returncode == 143, log.read_text()
    saved = int(re.search(r"Round (\d+) is saved: run the same command again", log.read_text())[1])
    assert rounds_in(metrics) == list(range(1, saved + 1))


def test_a_read_only_or_full_disk_gets_a_message_and_the_run_goes_on_with_more_room(command, tmp_path):
    (tmp_path / "output").mkdir()
    private_mounts = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    disk, train = shlex.quote(str(tmp_path / "output")), f'{shlex.join(command)}; echo "status $?"'
    if run([*private_mounts, f"mount -t tmpfs none {disk}"]).returncode:
        pytest.skip("needs a mount namespace of its own, for a small disk")
    script = f"""
        exec 2>&1
        mount -t tmpfs -o ro,size=100k none {disk}; {train}
        mount -o remount,rw {disk}; {train}
        mount -o remount,size=20m {disk}; {train}
        cp {disk}/metrics/train.csv {shlex.quote(str(tmp_path))}
    """
    output = run([*private_mounts, script]).stdout
    read_only, full, roomy, _ = re.split(r"status \d+", output)
    assert re.findall(r"status (\d+)", output) == ["1", "1", "0"], output
    assert "Traceback" not in output
    assert "Read-only file system" in read_only
    assert re.search(r"cannot write .*model: No space left on device.* Round 45 is saved", full)
    assert "Resuming from round 45" in roomy
    assert rounds_in(tmp_path / "train.csv") == list(range(1, 46))
