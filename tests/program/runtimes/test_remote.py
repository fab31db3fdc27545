"""The runtimes on TFF's workers, against the embedded one."""

import contextlib
import gc
import gzip
import os
import traceback

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from program.runtimes import remote
from program.runtimes.embedded import EmbeddedContext
from program.runtimes.workers import addresses
from program.runtimes.workers.connection import ComputationFailed, SiteError
from program_logic.computations import clients
from program_logic.data.population.listing import list_clients
from program_logic.data.source import SvmlightDataSource
from program_logic.errors import DataError, UserError

SITES = ("north", "south [2]", "west")
FOLDER = "train [1]"


def cohorts(clients, sites, rounds=4, size=4):
    iterator = SvmlightDataSource(clients, seed=1, sites=sites).iterator()
    return [iterator.select(size) for _ in range(rounds)]


def engines(process):
    return [child for child in process.children(recursive=True) if child.name() == "worker_binary"]


@pytest.fixture(scope="module")
def embedded():
    return EmbeddedContext(sites=2)


@pytest.fixture
def root(tmp_path, deal_clients):
    return deal_clients(tmp_path)


@pytest.fixture
def workers(root, start_worker, tmp_path_factory):
    return {site: start_worker(root / site, f"--socket={tmp_path_factory.mktemp('s')}/socket") for site in SITES}


@pytest.fixture
def runtime_on(workers):
    with contextlib.ExitStack() as stack:
        where = {site: worker.address for site, worker in workers.items()}
        yield lambda **options: stack.enter_context(remote.remote_workers(where, **options))


@pytest.fixture
def expected(root, embedded, build_process, train):
    return train(embedded, build_process(), cohorts(root / "all", 2))[0]


def test_sites_list_the_clients_that_one_local_folder_would(root, runtime_on, caplog):
    for bystander in ("README.md", ".hidden"):
        (root / "north" / FOLDER / bystander).touch()
    (root / "north" / FOLDER / "a folder").mkdir()
    runtime = runtime_on()
    listed = runtime.list_clients(FOLDER)
    assert [client.id for client in listed] == [client.id for client in list_clients(root / "all")]
    assert all((root / client.site / client.path).is_file() for client in listed)

    (root / "west/test").mkdir()
    (root / "west/test/data").touch()
    assert [(client.id, client.site) for client in runtime.list_clients("test/")] == [("data", "west")]
    (root / "north/test").mkdir()
    (root / "north/test/data").touch()
    assert [client.id for client in runtime.list_clients("test")] == [c.id for c in list_clients(f"{root}/*/test/*")]

    with pytest.raises(UserError, match="neither a manifest here nor a folder"):
        runtime.list_clients("absent")
    with pytest.raises(UserError, match="holds only folders"):
        runtime.list_clients(".")


def test_a_manifest_routes_clients(root, runtime_on, build_process, train, expected):
    rows = [f"{path.name},{FOLDER}/{path.name},{site}\n" for site in SITES for path in (root / site / FOLDER).iterdir()]
    manifest, runtime = root / "clients.csv", runtime_on()
    manifest.write_text("client_id,path,site\n" + "".join(rows))
    selected = cohorts(runtime.list_clients(str(manifest)), runtime.sites)
    assert any(not len(paths) for cohort in selected for paths in cohort)  # A site with no sampled client.
    np.testing.assert_allclose(train(runtime.context, build_process(), selected)[0], expected, atol=1e-6)
    assert np.abs(expected).max() > 0.1

    for text, message in (("a,b,nort", "Did you mean 'north'"), ("a,b,", "gives no site")):
        manifest.write_text(f"client_id,path,site\n{text}\n")
        with pytest.raises(UserError, match=message):
            runtime.list_clients(str(manifest))


def test_a_worker_that_comes_back_changes_nothing(workers, runtime_on, build_process, train, monkeypatch):
    pauses = []
    monkeypatch.setattr(remote, "sleep", pauses.append)
    runtime = runtime_on()
    selected = cohorts(runtime.list_clients(FOLDER), runtime.sites)
    unbroken, _ = train(runtime.context, build_process(), selected)

    def with_mishaps():
        yield selected[0]
        engines(workers["north"].process)[0].kill()
        yield selected[1]
        workers["west"].kill()
        workers["west"].start()
        yield from selected[2:]

    np.testing.assert_array_equal(train(runtime.context, build_process(), with_mishaps())[0], unbroken)
    assert len(pauses) == 2


def test_a_dead_site_is_named_after_growing_pauses(workers, runtime_on, monkeypatch):
    pauses = []
    monkeypatch.setattr(remote, "sleep", pauses.append)
    workers["south [2]"].kill()
    with pytest.raises(SiteError, match=r"site south \[2\] at .* is down.*Gave up after 7 retries"):
        runtime_on(max_retries=7).list_clients(FOLDER)
    assert pauses == [1, 2, 4, 8, 16, 30, 30]


def test_a_frozen_site_is_named_at_the_deadline(workers, runtime_on):
    workers["north"].process.suspend()
    with pytest.raises(SiteError, match=r"site north at .* did not answer within 0\.5 s"):
        runtime_on(deadline_seconds=0.5, max_retries=0).list_clients(FOLDER)


def test_the_local_worker_follows_links_and_leaves_nothing(root, bubblewrap, build_process, train, expected):
    (root / "links").mkdir()
    for path in (root / "all").iterdir():
        (root / "links" / path.name).symlink_to(path)
    before = psutil.Process().children(recursive=True), psutil.Process().net_connections("inet")
    listed = list_clients(root / "links")
    with remote.local_worker(listed) as runtime:
        weights, _ = train(runtime.context, build_process(), cohorts(listed, runtime.sites))
        assert len(engines(psutil.Process())) == 1
    np.testing.assert_allclose(weights, expected, atol=1e-6)
    assert (psutil.Process().children(recursive=True), psutil.Process().net_connections("inet")) == before


@pytest.mark.parametrize("budget", [0, 30_000, 10**9])
def test_the_cache_keeps_to_its_budget_and_sees_changes(
    tmp_path, deal_clients, bubblewrap, embedded, build_process, train, budget
):
    listed = list_clients(deal_clients(tmp_path, ["north"] * 40) / "all")  # More than are joined at a time.
    with remote.local_worker(listed, cache_bytes=budget, sites=1) as runtime:

        def agree(size):
            selected = cohorts(listed, 1, rounds=2, size=size)
            weights = [train(each, build_process(), selected)[0] for each in (runtime.context, embedded)]
            np.testing.assert_allclose(*weights, atol=1e-6)
            return weights[0]

        agree(size=5)
        before = agree(size=40)
        (worker,) = runtime.context.workers
        assert budget >= worker.cached_bytes >= min(budget / 2, 40 * 4096)

        with open(listed[3].path, "r+") as file:  # Of the same length: one label flips.
            label = int(file.read(1))
            file.seek(0)
            file.write(str(1 - label))
        with open(listed[35].path, "wb") as file:
            file.write(gzip.compress(b"1 2:3\n" * 9))
        assert np.abs(agree(size=40) - before).max() > 1e-3


def test_only_sums_leave_a_site_and_nothing_is_sent_twice(root, bubblewrap, build_process, train):
    path = next((root / "all").iterdir())
    path.write_text(path.read_text() * 300)
    listed, process = list_clients(root / "all"), build_process()
    with remote.local_worker(listed, sites=1) as runtime:
        train(runtime.context, process, cohorts(listed, 1, rounds=1, size=9))
        first = runtime.context.traffic_of(process.next)
        train(runtime.context, process, cohorts(listed, 1, rounds=2, size=9))
        later = runtime.context.traffic_of(process.next)
    assert later.received < first.received < 1000 < path.stat().st_size / 10
    assert later.sent < 5000 < first.sent / 10


def test_the_workers_memory_stays_flat(root, bubblewrap, build_process, train, request):
    gc.disable()  # The commands collect rarely, and the collector cannot see what a handle holds on the worker.
    request.addfinalizer(gc.enable)
    listed, process = list_clients(root / "all"), build_process(width=500_000)
    with remote.local_worker(listed, sites=2) as runtime:

        def megabytes_after(rounds):
            train(runtime.context, process, cohorts(listed, 2, rounds))
            return engines(psutil.Process())[0].memory_info().rss / 1e6

        warm = megabytes_after(20)
        assert megabytes_after(50) - warm < 100  # Kept, the model and the sums of these rounds would take 300.
        assert runtime.context.traffic_of(process.next).sent < 2.1e6  # The two sites share one copy of the model.


def test_errors_quote_no_data(root, bubblewrap, build_process, train):
    @tff.tensorflow.computation(clients.PATHS)
    def careless(paths):
        return tf.strings.to_number(tf.io.read_file(paths[0]))  # TensorFlow's message quotes the text.

    @tff.federated_computation(clients.PATHS_AT_CLIENTS)
    def total(paths):
        return tff.federated_sum(tff.federated_map(careless, paths))

    listed = list_clients(root / "all")
    with open(listed[0].path, "w") as file:
        file.write("1 1:1\n0 2:diagnosis\n")
    cohort = [np.array([os.fsencode(listed[0].path)], object)]
    with remote.local_worker(listed) as runtime:
        with pytest.raises(DataError) as ours:
            train(runtime.context, build_process(), [cohort])
        with pytest.raises(ComputationFailed, match="site local") as tensorflows:
            runtime.context.invoke(total, cohort)
    assert str(ours.value).startswith(f"{listed[0].path}:2: ")
    assert not any("diagnosis" in "".join(traceback.format_exception(each.value)) for each in (ours, tensorflows))


def test_addresses():
    entries = ["a=host.example:1", " b c = [::1]:2", "d=unix:a=b"]
    assert addresses.parse_workers(entries) == {"a": "host.example:1", "b c": "[::1]:2", "d": "unix:a=b"}
    for entries in (["host:1"], ["a=host"], ["a=host:65536"], ["a=dns:///host:1"], ["a=h:1", "a=h:2"]):
        with pytest.raises(UserError):
            addresses.parse_workers(entries)
    with pytest.raises(UserError, match="only with `tls_dir`"), remote.remote_workers({"a": "127.0.0.1:1"}):
        pass
