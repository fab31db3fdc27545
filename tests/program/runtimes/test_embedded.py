import asyncio
import bz2
import gc
import os
import weakref

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import program_logic as fl
from program.runtimes.embedded import EmbeddedContext
from program_logic.computations.aggregation import averaging, row_steps
from program_logic.data import packing


def rows_of(source, loader):
    return asyncio.run(fl.collect_statistics(source, loader)).totals.rows


def test_a_changed_file_is_read_again(in_process, plain_loader, population_of):
    source = population_of("1 1:1\n0 2:1\n")
    path = source.clients[0].path
    assert rows_of(source, plain_loader) == 2
    before = os.stat(path)
    with open(path, "w") as file:
        file.write("1 1:1   2:1\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat(path).st_size == before.st_size
    assert rows_of(source, plain_loader) == 1


def test_archives_that_a_graph_cannot_unpack_are_read(in_process, plain_loader, tmp_path):
    (tmp_path / "a.svm.bz2").write_bytes(bz2.compress(b"1 1:1\n" * 3))
    assert rows_of(fl.SvmlightDataSource(tmp_path), plain_loader) == 3


def test_a_small_cache_keeps_its_budget_and_gives_the_same_model(plain_loader, population_of, as_svmlight):
    rng = np.random.default_rng(0)
    source = population_of(
        *(as_svmlight(rng.normal(size=(30, 9)).round(2), rng.integers(2, size=30)) for _ in range(20))
    )
    server = fl.ServerSettings(tff.learning.optimizers.build_sgdm(1.0))
    process = fl.build_fed_avg(
        fl.Model(fl.ModelSpec("binary", 9, (0, 1))), fl.ClientSettings(0.1), server, loader=plain_loader
    )

    def train(budget):
        context, cohorts, peak = EmbeddedContext(2, budget), source.iterator(), 0
        with tff.framework.get_context_stack().install(context):
            state = process.initialize()
            for _ in range(15):
                state = process.next(state, cohorts.select(8)).state
                peak = max(peak, context.cache.bytes)
        return state.weights.trainable[0], peak

    roomy, everything = train(2**30)
    cramped, peak = train(everything // 10)
    assert 0 < peak <= everything // 10
    np.testing.assert_array_equal(cramped, roomy)


def test_a_client_of_many_pieces_and_blocks_is_whole(in_process, plain_loader, population_of):
    rows = 150_000  # More text than one piece, and more entries than one block.
    assert rows * packing.CHUNK > packing._BLOCK
    source = population_of("".join(f"{row % 2} {row}:2 {rows + row % 3}:1\n" for row in range(rows)))
    found = asyncio.run(fl.collect_statistics(source, plain_loader))
    np.testing.assert_array_equal(found.columns.keys, np.arange(rows + 3))
    np.testing.assert_array_equal(found.columns.squares, [4] * rows + [rows / 3] * 3)


def test_a_round_frees_its_arrays_without_a_garbage_collection(in_process, plain_loader, population_of):
    """The commands collect seldom, and a wide round's arrays are hundreds of megabytes."""
    process = fl.build_fed_avg(
        fl.Model(fl.ModelSpec("binary", 3, (0, 1)), plain_loader.features),
        fl.ClientSettings(learning_rate=1.0),
        fl.ServerSettings(tff.learning.optimizers.build_sgdm(1.0)),
        loader=plain_loader,
        averaging=averaging.Averaging(row_steps.NoisyRows(1, 1, 1, 1, 1, True)),
        use_xla=False,
    )
    state, cohort = process.initialize(), population_of("1 1:1\n0 2:1\n").arrange([0])
    state = state._replace(averaging=state.averaging._replace(key=np.ones(4)))
    gc.disable()
    try:
        weights = weakref.ref(process.next(state, cohort).state.weights.trainable[0])
        assert weights() is None
    finally:
        gc.enable()


def test_branches_and_loops_run_inside_a_function(in_process):
    @tf.function(autograph=False)
    def pick(x):
        x = tf.switch_case(x, [lambda: x, lambda: 2 * x, lambda: 3 * x])
        x = tf.while_loop(lambda x: x < 7, lambda x: (x + 4,), (x,), parallel_iterations=1)[0]
        return tf.cond(x > 8, lambda: -x, lambda: x)

    assert list(map(tff.tensorflow.computation(lambda x: pick(x), np.int32), range(3))) == [8, -10, -10]
