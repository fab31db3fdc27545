import gc
import itertools
import os
import re
import shlex
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # These two are as in the commands.
gc.set_threshold(200_000, 20, 100)


@pytest.fixture(scope="session")
def shared_context():
    from program.runtimes.embedded import EmbeddedContext

    return EmbeddedContext(sites=2)


@pytest.fixture
def in_process(shared_context):
    """Computations run on the embedded runtime, over two sites."""
    import tensorflow_federated as tff

    with tff.framework.get_context_stack().install(shared_context):
        yield shared_context


@pytest.fixture(scope="session")
def plain_loader():
    """Tracing the decoder takes half a second, so tests without a feature config share one loader."""
    from program_logic import ClientLoader

    return ClientLoader()


@pytest.fixture
def population_of(tmp_path):
    """Writes a client for each text, and gives their data source."""
    from program_logic import SvmlightDataSource

    def write(*texts, name="clients", sites=2, seed=0):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        for number, text in enumerate(texts):
            (folder / f"c{number:03d}.svm").write_text(text)
        return SvmlightDataSource(folder, seed=seed, sites=sites)

    return write


@pytest.fixture(scope="session")
def as_svmlight():
    """The text of dense rows `x` and labels `y`, which may be lists of labels. Column `i` is index `i`."""

    def text(x, y, qids=None):
        lines = []
        for number, (row, label) in enumerate(zip(x, y, strict=True)):
            words = [",".join(map(str, label)) if isinstance(label, list) else str(label)]
            words += [] if qids is None else [f"qid:{qids[number]}"]
            lines.append(" ".join([*words, *(f"{index}:{value}" for index, value in enumerate(row) if value)]) + "\n")
        return "".join(lines)

    return text


@pytest.fixture
def seeded_sites(monkeypatch):
    """Sites' noise follows from how many have drawn before, and not from a secret or the paths of a test's files."""
    from program_logic.computations.at_site import site_noise

    numbers, drawn = itertools.count(), site_noise.drawn
    monkeypatch.setattr(site_noise, "drawn", lambda _, request: drawn(next(numbers).to_bytes(16), request))


@pytest.fixture(scope="session")
def audited_epsilon():
    """A lower bound on epsilon, at 99.9%, from what an attack saw in as many trials `without` a row as `with_it`.

    It is the epsilon of a Gaussian mechanism whose means are as few deviations apart as the trials allow.
    """
    import numpy as np
    from scipy import optimize, stats

    def bound(without, with_it, delta):
        deviation = np.sqrt((np.var(without, ddof=1) + np.var(with_it, ddof=1)) / 2)
        seen = abs(np.mean(with_it) - np.mean(without)) / deviation
        apart = seen - stats.norm.ppf(0.999) * np.sqrt((2 + seen**2 / 4) / len(without))

        def excess(epsilon):
            tail = np.exp(epsilon + stats.norm.logcdf(-apart / 2 - epsilon / apart))
            return stats.norm.cdf(apart / 2 - epsilon / apart) - tail - delta

        return optimize.brentq(excess, 0, 1e6) if apart > 1e-3 else 0

    return bound


@pytest.fixture
def shown_commands(pytestconfig, tmp_path, monkeypatch):
    """The commands of a page's shell blocks, as argument lists for this Python, to be run in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    programs = {"python": [sys.executable], "./run": [sys.executable, "-m", "program"]}

    def find(page):
        blocks = re.findall(r"```sh\n(.*?)```", (pytestconfig.rootpath / page).read_text(), re.DOTALL)
        lines = (shlex.split(line, comments=True) for line in "".join(blocks).replace("\\\n", "").splitlines())
        return [[*programs[first], *rest] for first, *rest in lines if first in programs]

    return find


def pytest_unconfigure():
    """Drops TFF's own default context, which prints an error if it lives until the exit."""
    if tff := sys.modules.get("tensorflow_federated"):
        tff.test.set_no_default_context()
