"""What every runtime must do in the same way."""

import asyncio
import collections
import contextlib

import numpy as np
import pytest
import tensorflow_federated as tff

import program_logic as fl
from program import settings
from program.runtimes import remote, selection
from program.runtimes.embedded import EmbeddedContext

SITES = ("north", "south [2]", "west")
FOLDER = "train [1]"


@pytest.fixture(scope="module")
def root(tmp_path_factory, deal_clients):
    return deal_clients(tmp_path_factory.mktemp("clients"))


@pytest.fixture(scope="module", params=["embedded", "tff", "remote"])
def opened(request, root, running_sites):
    """A context, and the source of `root`'s clients in it."""
    listed = fl.list_clients(root / "all")
    with contextlib.ExitStack() as stack:
        if request.param == "embedded":
            context = EmbeddedContext(sites=3)
        elif request.param == "tff":
            request.getfixturevalue("bubblewrap")
            context = stack.enter_context(remote.local_worker(listed, sites=3))
        else:
            addresses = stack.enter_context(running_sites({site: root / site for site in SITES}))
            context = stack.enter_context(remote.remote_workers(addresses))
            listed = context.list_clients(FOLDER)
        yield context, fl.SvmlightDataSource(listed, seed=1, sites=context.sites)


@pytest.fixture
def context(opened):
    with tff.framework.get_context_stack().install(opened[0]):
        yield opened[0]


@pytest.fixture
def source(opened):
    return opened[1]


def cohorts(source):
    iterator = source.iterator()
    return [iterator.select(4) for _ in range(3)]


def test_training_gives_the_model_of_one_site(opened, root, shared_context, build_process, train):
    alone = fl.SvmlightDataSource(root / "all", seed=1, sites=1)
    expected, metrics = train(shared_context, build_process(), cohorts(alone))
    weights, found = train(opened[0], build_process(), cohorts(opened[1]))
    np.testing.assert_allclose(weights, expected, atol=1e-6)
    assert found["client_work"]["train"] == pytest.approx(metrics["client_work"]["train"])
    assert np.abs(expected).max() > 0.1


def test_evaluation_counts_every_row_inside_a_running_event_loop(context, source, root):
    model = fl.Model(fl.ModelSpec("binary", 13, (0.0, 1.0)))
    scores = asyncio.run(fl.Evaluator(model, source)(model.initial_weights(spread=0)))
    assert scores["rows"] == sum(path.read_text().count("\n") for path in (root / "all").iterdir())
    assert scores["loss"] == pytest.approx(np.log(2))


def test_xla_runs_or_is_refused_by_name(context, source):
    model, server = fl.Model(fl.ModelSpec("binary", 13, (0.0, 1.0))), tff.learning.optimizers.build_sgdm(1.0)
    process = fl.build_fed_avg(model, fl.ClientSettings(0.1), fl.ServerSettings(server), use_xla=True)
    with contextlib.nullcontext() if context.supports_xla else pytest.raises(fl.UserError, match="`use_xla`"):
        assert process.next(process.initialize(), cohorts(source)[0]).state.weights.trainable[0].any()


def test_a_layout_that_would_send_paths_to_the_wrong_site_is_refused(context, source):
    other = fl.SvmlightDataSource(source.clients, sites=3)
    with pytest.raises(fl.UserError, match="`sites`") if context.site_names else contextlib.nullcontext():
        assert len(other.iterator().select(4)) == 3


def test_runs_other_federated_computations(context):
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

    assert summarise(10, [1, 2, 6], [1, 0, 3]) == {"sum": 39, "mean": 3, "weighted": 4.75, "count": 3}
    with pytest.raises(ValueError, match="number of clients"):
        summarise(0, [1, 2], [1])


@pytest.mark.parametrize("name", ["embedded", "tff"])
def test_a_runtime_opens_inside_an_event_loop_and_restores_the_context(name, root, bubblewrap):
    async def use():
        before = tff.framework.get_context_stack().current
        with selection.open_runtime(settings.Runtime(name)) as runtime:
            runtime.source(runtime.list_clients(str(root / "all")))
            assert tff.framework.get_context_stack().current is runtime.context is not before
        assert tff.framework.get_context_stack().current is before

    asyncio.run(use())
