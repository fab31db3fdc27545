"""What every runtime must do in the same way."""

import asyncio
import bz2
import collections
import contextlib
import lzma
import os

import numpy as np
import pytest
import tensorflow_federated as tff

import program_logic as fl
from program import settings
from program.runtimes import remote, selection
from program.runtimes.embedded import EmbeddedContext
from program_logic import processes

SITES = ("north", "south [2]", "west")
FOLDER = "train [1]"


@pytest.fixture(scope="module")
def root(tmp_path_factory, deal_clients):
    return deal_clients(tmp_path_factory.mktemp("clients"))


RUNTIMES = ["embedded", "tff", "remote", "remote, masked"]


@contextlib.contextmanager
def open_over(root, runtime, serve, **options):
    """A context, the source of `root`'s clients in it, and the sites that serve them."""
    listed, sites = fl.list_clients(root / "all"), {}
    with contextlib.ExitStack() as stack:
        if runtime == "embedded":
            context = EmbeddedContext(sites=3, **options)
        elif runtime == "tff":
            context = stack.enter_context(remote.local_worker(listed, sites=3, **options))
        else:
            sites = {name: serve(root / name) for name in SITES}
            options["secure_aggregation"] = "off" if runtime == "remote" else "on"
            context = stack.enter_context(remote.remote_workers({n: s.address for n, s in sites.items()}, **options))
            listed = context.list_clients(FOLDER)
        yield context, fl.SvmlightDataSource(listed, seed=1, sites=context.sites), sites.values()


@pytest.fixture(scope="module", params=RUNTIMES)
def opened(request, root, serve_for_module):
    with open_over(root, request.param, serve_for_module, on_changed_file="stop") as found:
        yield found


@pytest.fixture
def context(opened):
    with tff.framework.get_context_stack().install(opened[0]):
        yield opened[0]


@pytest.fixture
def own(opened, approving):
    """Runs an action with computations that are no job's."""
    return lambda action: approving(opened[2], action)


@pytest.fixture
def source(opened):
    return opened[1]


def cohorts(source):
    iterator = source.iterator()
    return [iterator.select(4) for _ in range(3)]


def test_training_gives_the_model_of_one_site(opened, root, shared_context, small_job, train):
    alone = fl.SvmlightDataSource(root / "all", seed=1, sites=1)
    expected, metrics = train(shared_context, small_job().training, cohorts(alone))
    weights, found = train(opened[0], small_job().training, cohorts(opened[1]))
    np.testing.assert_allclose(weights, expected, rtol=1e-5, atol=1e-6)
    assert found["client_work"]["train"] == pytest.approx(metrics["client_work"]["train"])
    assert np.abs(expected).max() > 0.1


def test_evaluation_counts_every_row_inside_a_running_event_loop(context, source, root, small_job):
    scores = asyncio.run(small_job().evaluator(source)(small_job().model.initial_weights(spread=0)))
    assert scores["rows"] == sum(path.read_text().count("\n") for path in (root / "all").iterdir())
    assert scores["loss"] == pytest.approx(np.log(2))


@pytest.fixture(scope="module")
def compiled_process(small_job):
    return processes.build_processes(small_job(client_batch_size=8).job, use_xla=True).training


def test_xla_runs_or_is_refused_by_name(context, source, compiled_process):
    process = compiled_process
    with contextlib.nullcontext() if context.supports_xla else pytest.raises(fl.UserError, match="`use_xla`"):
        assert process.next(process.initialize(), cohorts(source)[0]).state.weights.trainable[0].any()


def test_a_layout_that_would_send_paths_to_the_wrong_site_is_refused(context, source):
    other = fl.SvmlightDataSource(source.clients, sites=3)
    with pytest.raises(fl.UserError, match="`sites`") if context.site_names else contextlib.nullcontext():
        assert len(other.iterator().select(4)) == 3


def test_runs_other_federated_computations(context, own):
    floats = tff.FederatedType(np.float32, tff.CLIENTS)

    @tff.federated_computation(tff.FederatedType(np.float32, tff.SERVER), floats, floats)
    def summarise(offset, values, weights):
        shifted = tff.federated_map(
            tff.tensorflow.computation(lambda a, b: a + b), (values, tff.federated_broadcast(offset))
        )
        return collections.OrderedDict(
            sum=tff.federated_sum(shifted),
            mean=tff.federated_mean(values),
            weighted=tff.federated_mean(values, weights),
            count=tff.federated_sum(tff.federated_value(1, tff.CLIENTS)),
        )

    if context.secure_aggregation:
        with pytest.raises(fl.UserError, match="can only add"):
            own(lambda: summarise(10, [1, 2, 6], [1, 0, 3]))
        return
    assert own(lambda: summarise(10, [1, 2, 6], [1, 0, 3])) == {"sum": 39, "mean": 3, "weighted": 4.75, "count": 3}
    with pytest.raises(ValueError, match="number of clients"):
        summarise(0, [1, 2], [1])


def test_the_secure_sums_add_up_in_the_clear(context, own):
    @tff.federated_computation(tff.FederatedType((np.int32, np.int64), tff.CLIENTS))
    def add(pairs):
        return (
            tff.federated_secure_sum(pairs[0], 7),
            tff.federated_secure_sum_bitwidth(pairs, 3),
            tff.backends.mapreduce.federated_secure_modular_sum(pairs[0], 5),
        )

    assert own(lambda: add([(7, 1), (2, 0), (3, 4)])) == (12, (12, 5), 2)
    with (
        contextlib.nullcontext() if context.secure_aggregation else pytest.raises(ValueError, match=r"outside \[0, 7\]")
    ):
        add([(8, 1), (2, 0), (3, 4)])


@pytest.mark.parametrize("runtime", RUNTIMES[:3])
def test_packed_files_and_side_files_are_read_and_a_change_is_noticed(tmp_path, runtime, serve, small_job):
    texts = {"a.svm.bz2": bz2.compress(b"1 1:1\n" * 3), "b.svm.xz": lzma.compress(b"0 2:1\n" * 2), "c.svm": b"1 3:1\n"}
    for site, (name, text) in zip(SITES, texts.items(), strict=True):
        for folder in (tmp_path / "all", tmp_path / site / FOLDER):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)
    path = (tmp_path / "west" / FOLDER if "remote" in runtime else tmp_path / "all") / "c.svm"

    def labels(context, source):
        with tff.framework.get_context_stack().install(context):
            return asyncio.run(fl.collect_statistics(source, small_job().loader)).labels.sums.tolist()

    with (
        open_over(tmp_path, runtime, serve, on_changed_file="stop") as (strict, source, _),
        open_over(tmp_path, runtime, serve, on_changed_file="reread") as (lenient, _, _),
    ):
        assert labels(strict, source) == labels(lenient, source) == [2, 4]
        path.write_bytes(texts["c.svm"])  # Written again, as a nightly export would, and no different.
        assert labels(strict, source) == [2, 4]
        before = path.stat()
        for changed, text in (path, "0 3:1\n"), (path.with_name("c.svm.weight"), "2\n"):
            changed.write_text(text)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            with pytest.raises(fl.UserError, match=r"c\.svm has changed during the run.*`on_changed_file=reread`"):
                labels(strict, source)
            if changed == path:
                assert labels(lenient, source) == [3, 3]
            path.write_bytes(texts["c.svm"])


@pytest.mark.parametrize("name", ["embedded", "tff"])
def test_a_runtime_opens_inside_an_event_loop_and_restores_the_context(name, root, bubblewrap):
    async def use():
        before = tff.framework.get_context_stack().current
        with selection.open_runtime(settings.Runtime(name)) as runtime:
            runtime.source(runtime.list_clients(str(root / "all")))
            assert tff.framework.get_context_stack().current is runtime.context is not before
        assert tff.framework.get_context_stack().current is before

    asyncio.run(use())
