"""What a site refuses a coordinator whose certificate is valid."""

import asyncio
import contextlib
import hashlib
import itertools
import os
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import program_logic as fl
from program.runtimes import remote
from program.runtimes.workers import links, messages, tls
from program.runtimes.workers.remote_site import SiteRefused
from program.site import audit_log
from program_logic import errors, options, processes
from program_logic.computations import clients, evaluation, steps
from program_logic.computations.first_pass import histograms, statistics
from program_logic.data.population.listing import Client
from program_logic.job import Job

HELLO = {"version": messages.VERSION, "protocol": messages.PROTOCOL, "site": "north", "since": 0}
HELLO |= {"cache_bytes": 2**20, "on_changed_file": "stop"}


@pytest.fixture
def data(tmp_path):
    for name, rows in {"train/a.svm": 12, "train/b.svm": 6, "train/one.svm": 1, "other/c.svm": 10}.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(f"1 {rows}:0.987654\n" * rows)
    (tmp_path / "outside.svm").write_text("1 1:1\n" * 20)
    return tmp_path / "data"


@pytest.fixture
def site(serve, data, certificates):
    return serve(data, tls_dir=certificates / "sites/north", min_rows=None)


@pytest.fixture
def runtime(site, certificates):
    with (
        remote.remote_workers({"north": site.address}, certificates / "coordinator") as context,
        tff.framework.get_context_stack().install(context),
    ):
        yield context


@pytest.fixture
def ask(site, certificates):
    """Sends any request at all, and gives the answer."""
    credentials = tls.Credentials(certificates / "coordinator", tls.COORDINATOR)
    link, numbers = (
        links.dial(site.address, (credentials, links.identify(site.address, credentials))),
        itertools.count(),
    )

    def send(request, tensors=(), **fields):
        is_raw = isinstance(request, bytes)
        link.send(request if is_raw else messages.encode({"request": request, "id": next(numbers), **fields}, tensors))
        return messages.decode(link.receive(120))

    yield send
    link.close()


@pytest.fixture
def counting():
    """The `prepare` request of a job's first pass."""
    computation = histograms.build_histograms(processes.build_processes(Job()).loader, statistics.count_sizes)
    job, step, arguments = steps.describe(computation)
    return {
        "computation": 0,
        "type": str(computation.type_signature),
        "job": job.to_json(),
        "step": step,
        "arguments": arguments,
    }


@contextlib.contextmanager
def refused(site, rule):
    with pytest.raises(SiteRefused, match=f"site north refused, by its rule {rule}: ") as caught:
        yield caught
    assert (site.log()[-1]["decision"], site.log()[-1]["rule"]) == ("refused", rule)


def rows_in(*paths, **settings):
    source = fl.SvmlightDataSource([Client(str(n), path, "north") for n, path in enumerate(paths)], sites=["north"])
    loader = processes.build_processes(options.build(Job, settings).with_files()).loader
    return asyncio.run(fl.collect_statistics(source, loader)).totals.rows


def test_a_graph_that_reads_a_file_runs_only_once_it_is_approved(site, runtime, caplog):
    @tff.federated_computation(clients.PATHS_AT_CLIENTS)
    def length(paths):
        measure = tff.tensorflow.computation(lambda paths: tf.strings.length(tf.io.read_file(paths[0])))
        return tff.federated_sum(tff.federated_map(measure, paths))

    with refused(site, "approved") as caught:
        length([[b"train/one.svm"]])
    (waiting,) = site.state.glob("unapproved/*")
    assert f"approved: [{waiting.stem}]" in str(caught.value) and str(waiting) in caplog.text
    assert 'op: "ReadFile"' in waiting.read_text()
    site.approve_what_waits()
    assert length([[b"train/one.svm"]]) == len("1 1:0.987654\n")
    with refused(site, "paths"):
        length([[b"../outside.svm"]])
    site.allow(approved=[])
    with refused(site, "approved"):
        length([[b"train/one.svm"]])


def test_a_users_function_is_not_even_loaded_until_it_is_approved(site, runtime, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'a').write(__file__ + '\\n')\n"
    (tmp_path / "functions.py").write_text(code)
    settings = {"preprocessing_fns": str(tmp_path / "functions.py")}
    with refused(site, "approved"):
        rows_in("train/a.svm", **settings)
    assert (tmp_path / "ran").read_text().split() == [str(tmp_path / "functions.py")]  # By the coordinator.
    assert (site.state / "unapproved" / f"{hashlib.sha256(code.encode()).hexdigest()}.txt").read_text() == code
    site.approve_what_waits()
    assert rows_in("train/a.svm", **settings) == 12
    assert len(set((tmp_path / "ran").read_text().split())) == 2  # And by the site, from a copy of its own.
    (tmp_path / "functions.py").write_text(code + "\n")
    with refused(site, "approved"):
        rows_in("train/a.svm", **settings)


def test_a_job_cannot_name_code_by_its_path(ask, counting, tmp_path):
    (tmp_path / "local.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    counting["job"]["settings"]["preprocessing_fns"] = str(tmp_path / "local.py")
    ask("hello", **HELLO)
    assert ask("prepare", **counting).fields["refused"] == "job"
    assert not (tmp_path / "ran").exists()


def test_paths_stay_in_the_folders_that_are_allowed(site, runtime, data, tmp_path):
    assert rows_in("train/a.svm", str(data / "other/c.svm")) == 22
    (data / "train/link.svm").symlink_to(tmp_path / "outside.svm")
    (data / "other/c.svm.weight").symlink_to(tmp_path / "outside.svm")
    os.mkfifo(data / "train/pipe.svm")
    for path in ("../outside.svm", str(tmp_path / "outside.svm"), "train/link.svm", "other/c.svm", "train/pipe.svm"):
        with refused(site, "paths"):
            rows_in(path)
    with refused(site, "paths"):
        runtime.list_clients("..")
    site.allow(folders=["other"])
    for action in (
        lambda: rows_in("train/a.svm"),
        lambda: rows_in("other/../train/a.svm"),
        lambda: runtime.list_clients("train"),
    ):
        with refused(site, "folders"):
            action()


def test_a_sum_over_too_few_rows_does_not_leave(site, runtime):
    for paths in (["train/one.svm"], ["train/b.svm", "train/one.svm"]):
        with refused(site, "min_rows"):
            rows_in(*paths)
    assert site.log()[-1]["rows"] == 7
    with refused(site, "paths"):
        rows_in("train/b.svm", "./train/b.svm")
    assert rows_in("train/a.svm", "train/one.svm") == site.log()[-1]["rows"] == 13
    site.allow(min_rows=1)
    assert rows_in("train/one.svm") == 1


def test_in_a_private_job_no_client_switches_another_on(site, runtime, caplog):
    private = {"dp_epsilon": 1.0, "dp_delta": 1e-6}
    assert rows_in("train/b.svm", "train/one.svm", **private) == 0
    assert rows_in("train/b.svm", "train/a.svm", "train/one.svm", "other/c.svm", **private) == 12 + 10
    assert "site north leaves any client of under 10 rows out" in caplog.text


def test_kinds_of_job_models_sizes_and_scores_are_the_policys_to_allow(site, runtime, small_job):
    built, source = small_job(), fl.SvmlightDataSource(runtime.list_clients("other"), sites=runtime.sites)
    state, (cohort,) = built.training.initialize(), source.everyone()
    weights = built.training.get_model_weights(state)
    built.training.next(state, cohort)
    assert asyncio.run(built.evaluator(source)(weights))["rows"] == 10
    site.allow(jobs=["statistics", "evaluation"], site_metrics=False)
    with refused(site, "jobs"):
        built.training.next(state, cohort)
    with refused(site, "site_metrics"):
        asyncio.run(built.evaluator(source)(weights))
    site.allow(jobs=None, max_weights=13)
    with refused(site, "max_weights"):
        built.training.next(state, cohort)
    site.allow(max_weights=14)
    built.training.next(state, cohort)


def test_local_epochs_are_compiled_in_a_sandbox_and_give_the_rounds_of_one_process(
    site, runtime, data, small_job, train, shared_context, all_end
):
    built, others = small_job(client_batch_size=8), set(psutil.Process().children(recursive=True))
    (data / "other/second.svm").write_text("0 1:2 12:-1\n1 3:1\n" * 300)
    (data / "other/bad.svm").write_text("1 1:1\n" * 20 + "1 secret\n")
    names = [client.path for client in runtime.list_clients("other") if "bad" not in client.path]
    cohorts = [names, names, names[-1:], names[:1], names]  # The engine keeps a cohort, and then takes a shorter one.
    weights, metrics = train(runtime, built.training, [[cohort] for cohort in cohorts])
    expected = train(shared_context, built.training, [[[str(data / name) for name in each]] for each in cohorts])
    np.testing.assert_allclose(weights, expected[0], atol=1e-5)
    assert weights.any() and metrics["client_work"]["train"]["rows"] == expected[1]["client_work"]["train"]["rows"]
    with pytest.raises(fl.DataError, match=r"bad.svm:21: ") as raised:
        train(runtime, built.training, [[["other/bad.svm", *names]]])
    assert "secret" not in str(raised.value)

    started = set(psutil.Process().children(recursive=True)) - others
    (engine,) = (each for each in started if each.name() != "bwrap")
    root = Path(f"/proc/{engine.pid}/root")
    assert engine.cmdline()[-1].endswith("xla_engine")
    assert os.readlink(f"/proc/{engine.pid}/ns/net") != os.readlink("/proc/self/ns/net")
    assert Path(f"{root}{np.__file__}").exists()
    assert not any(Path(f"{root}{path}").exists() for path in (data, site.state, __file__))
    site.stop()
    all_end(started)


def test_file_names_can_stay_at_the_site(site, runtime, data, caplog):
    (data / "train/b.svm").write_text("1 1:x\n")
    site.allow(file_names=False)
    source = fl.SvmlightDataSource(runtime.list_clients("train"), sites=runtime.sites)
    found = asyncio.run(fl.collect_statistics(source, processes.build_processes(Job()).loader))
    assert found.totals.rows == 13 and found.faults[0][0].startswith("site north: train/client-0000002:1: ")
    assert ".svm" not in repr(found) + repr(source.clients) and f"{data}/train/b.svm:1: " in caplog.text
    with refused(site, "file_names"):
        rows_in("train/a.svm")


def test_only_a_prepared_aggregation_with_fitting_arguments_is_answered(site, ask, counting):
    def rule(*tensors, computation=0, aggregation=0):
        return ask("sum", tensors, computation=computation, aggregation=aggregation).fields.get("refused")

    assert ask("list", folder="train").fields["refused"] == "protocol"
    assert ask("hello", **HELLO | {"version": "0.0.1"}).fields["refused"] == "version"
    assert ask("hello", **HELLO).fields["min_rows"] == 10
    for change, expected in [
        ({"step": "pack"}, "sums"),  # The parsed rows, on their way to a sum.
        ({"arguments": [{"function": "count_labels"}]}, "job"),
        ({"job": counting["job"] | {"format": 99}}, "job"),
        ({"type": "( -> int32)"}, "version"),
    ]:
        assert ask("prepare", **counting | change).fields["refused"] == expected
    assert "refused" not in ask("prepare", **counting).fields

    paths, kinds = np.array([b"train/a.svm"], object), np.array([1.0, 0, 0])
    assert rule(paths, kinds) is None
    assert rule(aggregation=1) == rule(paths, kinds, aggregation=-1) == rule(paths, kinds, aggregation=5) == "sums"
    assert (
        rule(paths, kinds, computation=1)
        == ask(b"\xff" * 30).fields["refused"]
        == ask("fetch").fields["refused"]
        == "protocol"
    )
    for tensors in (
        [paths],
        [paths, kinds, kinds],
        [paths, kinds[None]],
        [paths, kinds.astype(int)],
        [paths, kinds * np.nan],
    ):
        assert rule(*tensors) == "arguments"
    assert rule(paths, kinds) is None
    assert [line["decision"] for line in site.log()].count("refused") == 17


def test_only_the_clients_sizes_pass_beside_secure_aggregation(site, ask, counting, small_job):
    site.allow(secure_aggregation=True)
    ask("hello", **HELLO)
    ask("prepare", **counting)
    paths = np.array([b"train/a.svm"], object)
    assert ask("sum", [paths, np.array([1.0, 0, 0])], computation=0, aggregation=0).tensors[1].tolist() == [16]
    scores = evaluation.build_scoring(small_job().loader, small_job().model, True)
    job, step, arguments = steps.describe(scores)
    disguised = {"job": job.to_json(), "step": step, "arguments": [arguments[0], *counting["arguments"], 1]}
    assert "refused" not in ask("prepare", computation=1, type=str(scores.type_signature), **disguised).fields
    assert ask("sum", [paths], computation=1, aggregation=0).fields["refused"] == "secure_aggregation"


def test_tffs_executor_service_is_not_there(site, certificates):
    credentials = tls.Credentials(certificates / "coordinator", tls.COORDINATOR).for_calling()
    with (
        grpc.secure_channel(
            site.address, credentials, [("grpc.ssl_target_name_override", tls.host_name("north"))]
        ) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        channel.unary_unary("/tensorflow_federated.v0.ExecutorGroup/GetExecutor")(b"")
    assert "upgrade fedlight" in str(errors.data_error_in(caught.value.details()))
    assert site.log()[-1]["rule"] == "version"


def test_the_log_has_every_request_and_no_data_and_without_it_nothing_leaves(site, runtime):
    assert rows_in("train/a.svm") == 12
    received = runtime.workers[0].traffic.received
    hello, prepare, total = site.log()
    assert [line["step"] for line in site.log()] == ["hello", "prepare", "count_statistics"]
    assert (total["rows"], total["job"], hello["bytes"] > 0) == (12, prepare["job"], True)
    assert prepare["bytes"] + total["bytes"] == received and total["caller"].startswith("coordinator ")
    log = site.state / "audit.jsonl"
    assert not any(text in log.read_text() for text in (".svm", "0.987"))
    assert audit_log.summarise(log)["jobs"][1]["fewest_rows"] == 12

    log.unlink()
    log.mkdir()
    with pytest.raises(SiteRefused, match="audit_log"):
        rows_in("train/a.svm")


def test_a_faulty_policy_allows_nothing(site, runtime, caplog):
    site.allow(min_row=1)
    with refused(site, "policy"):
        runtime.list_clients("train")
    assert "Did you mean 'min_rows'" in caplog.text
    (site.state / "policy.yaml").unlink()
    with refused(site, "policy"):
        runtime.list_clients("train")
