"""Times the library's calls and the released model's signatures, on small and large inputs and on one core."""

import os
import warnings

# TensorFlow and the embedded runtime size their pools of threads by this.
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
warnings.simplefilter("ignore")

import asyncio
import functools
import pathlib
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator

import tensorflow as tf
import tensorflow_federated as tff
from sklearn import datasets

import program_logic as fedlight
from benchmarks import script, workloads
from benchmarks.script import Row, Setting
from program.outputs.checkpoints import CheckpointManager
from program.runtimes.embedded import EmbeddedContext

_WIDTH = workloads.SHAPES["text"].features
_BATCHES = (1, 1000)


def _ms(setting: Setting, call: Callable[[], object]) -> float:
    """The median over about a second of calls, after one that traces and warms up."""
    call()
    times = [timeit.timeit(call, number=1)]
    while sum(times) < setting.effort:
        times.append(timeit.timeit(call, number=1))
    return 1000 * statistics.median(times)


def _lines(setting: Setting, count: int) -> list[bytes]:
    clients = sorted((setting.workload("text") / "test").iterdir())
    return b"".join(client.read_bytes() for client in clients).splitlines()[:count]


def _model() -> "fedlight.Model":
    return fedlight.Model(fedlight.ModelSpec("binary", _WIDTH + 1, labels=(-1, 1)))


def read(setting: Setting) -> Iterator[Row]:
    for name in (*workloads.MAIN, "dense"):
        for size in (1, 20e6 * setting.effort):  # One client, and many.
            with tempfile.TemporaryDirectory() as folder:
                path = workloads.concatenate(setting.workload(name), pathlib.Path(folder, "rows.svm"), size)
                ours = _ms(setting, functools.partial(fedlight.read_svmlight, path, workloads.SHAPES[name].features))
                theirs = _ms(setting, functools.partial(datasets.load_svmlight_file, str(path)))
                megabytes = path.stat().st_size / 1e6
            speeds = f"{1000 * megabytes / ours:.3g} MB/s; {theirs / ours:.2f} x as fast as scikit-learn's loader"
            yield "`read_svmlight`", f"{name}, {megabytes:.3g} MB", ours, speeds


def decode(setting: Setting) -> Iterator[Row]:
    for count in _BATCHES:
        call = functools.partial(fedlight.decode_libsvm, tf.constant(_lines(setting, count)), _WIDTH)
        yield "`decode_libsvm`, eagerly", f"lines of text: {count:,}", _ms(setting, call), ""


def _example(line: bytes) -> bytes:
    example = tf.train.Example()
    for index, value in (pair.split(b":") for pair in line.split()[1:]):
        example.features.feature["indices"].int64_list.value.append(int(index))
        example.features.feature["values"].float_list.value.append(float(value))
    return example.SerializeToString()


def signatures(setting: Setting) -> Iterator[Row]:
    model = _model()
    with tempfile.TemporaryDirectory() as folder:
        export = functools.partial(fedlight.export_model, folder, model, model.initial_weights())
        yield "`export_model`", f"{_WIDTH:,} features", _ms(setting, export), ""
        served = tf.saved_model.load(folder)
    for count in _BATCHES:
        lines = _lines(setting, count)
        inputs = {"serving_default": ("lines", lines), "serving_tfrecord": ("protos", list(map(_example, lines)))}
        for name, (argument, batch) in inputs.items():
            call = functools.partial(served.signatures[name], **{argument: tf.constant(batch)})
            yield f"`{name}`", f"rows of text: {count:,}", _ms(setting, call), ""


def source(setting: Setting) -> Iterator[Row]:
    for name in ("text", "crowd"):
        build = functools.partial(fedlight.SvmlightDataSource, str(setting.workload(name) / "train"), sites=2)
        clients = f"{workloads.SHAPES[name].clients:,} clients"
        yield "`SvmlightDataSource(folder)`", clients, _ms(setting, build), ""
        yield "`select(100)`", clients, _ms(setting, functools.partial(build().iterator().select, 100)), ""
    view = fedlight.SvmlightDataSource(str(setting.workload("text") / "test")).client_data(_WIDTH)
    ms = _ms(setting, lambda: list(view.create_tf_dataset_for_client(view.client_ids[0]).batch(32)))
    yield "`client_data`: one client's batches", "text", ms, ""


class _Clock(tff.program.ReleaseManager):
    """Notes the time of each release."""

    def __init__(self) -> None:
        self.times: list[float] = []

    async def release(self, value: object, key: object) -> None:
        self.times.append(time.perf_counter())


def training(setting: Setting) -> Iterator[Row]:
    model, clock, half = _model(), _Clock(), max(1, round(100 * setting.effort))
    clients = fedlight.SvmlightDataSource(str(setting.workload("text") / "test"), sites=1)
    loader, server = (
        fedlight.ClientLoader(model.features),
        fedlight.ServerSettings(tff.learning.optimizers.build_sgdm(1.0)),
    )
    with tempfile.TemporaryDirectory() as folder, tff.framework.get_context_stack().install(EmbeddedContext()):
        run = fedlight.train_model(
            train_process=fedlight.build_fed_avg(
                model, fedlight.ClientSettings(0.5), server, loader=loader, use_xla=True
            ),
            train_data_source=clients,
            train_per_round_clients=len(clients.clients),
            train_total_rounds=2 * half,
            program_state_manager=CheckpointManager(folder),
            model_output_manager=tff.program.MemoryReleaseManager(),
            train_metrics_manager=clock,
        )
        weights = asyncio.run(run).weights
        size = f"{len(clients.clients)} clients of text"
        yield "`train_model`: a round", size, 1000 * (clock.times[-1] - clock.times[half - 1]) / half, ""
        evaluate = fedlight.Evaluator(model, clients, loader=loader)
        yield "`Evaluator`", size, _ms(setting, lambda: asyncio.run(evaluate(weights))), ""


if __name__ == "__main__":
    cases = (read, decode, signatures, source, training)
    script.run_cases(__doc__, ("Call", "Input", "ms", "Note"), {case.__name__: case for case in cases})
