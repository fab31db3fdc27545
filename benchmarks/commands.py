"""Times stats, partition and predict as commands, each on a tiny input and on a large one.

The tiny input's time is the command's start-up. The time a row is the difference, over the added rows.
"""

import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterator

from benchmarks import measure, script, workloads
from benchmarks.script import Row, Setting

_SCIKIT_LEARN = """
import sys
import numpy as np
from sklearn import datasets, linear_model

model = linear_model.LogisticRegression()
model.classes_, model.coef_, model.intercept_ = np.array([-1, 1]), np.ones((1, int(sys.argv[2]))), np.zeros(1)
model.predict_proba(datasets.load_svmlight_file(sys.argv[1], n_features=model.coef_.size, zero_based=False)[0])
"""

_Command = Callable[[pathlib.Path, pathlib.Path], measure.Process]  # (input, a free path for output)


def _row(title: str, workload: str, inputs: list[pathlib.Path], command: _Command) -> Row:
    def rows(path: pathlib.Path) -> int:
        return sum(file.read_bytes().count(b"\n") for file in (path.iterdir() if path.is_dir() else [path]))

    with tempfile.TemporaryDirectory() as out:
        tiny, large = (command(path, pathlib.Path(out, str(i))) for i, path in enumerate(inputs))
    few, many = map(rows, inputs)
    per_row = 1e6 * (large.seconds - tiny.seconds) / (many - few)
    return title, workload, f"{many:,}", tiny.seconds, large.seconds, per_row, large.peak_mb


def _on_files(setting: Setting, workload: str, commands: dict[str, _Command]) -> Iterator[Row]:
    """Runs the commands on one client, and on a file of 100 MB or so."""
    clients = setting.workload(workload)
    with tempfile.TemporaryDirectory() as folder:
        large = workloads.concatenate(clients, pathlib.Path(folder, "large.svm"), 100e6 * setting.effort)
        for title, command in commands.items():
            yield _row(title, workload, [clients / "train" / "client_00000.svm", large], command)


def stats(setting: Setting) -> Iterator[Row]:
    clients = setting.workload("text") / "train"
    inputs = [clients / "client_00000.svm", clients]
    yield _row("stats", "text", inputs, lambda data, _: measure.command("stats", data=data))
    private = {"dp_epsilon": 1, "dp_delta": 1e-5}
    yield _row("stats, private", "text", inputs, lambda data, _: measure.command("stats", data=data, **private))


def partition(setting: Setting) -> Iterator[Row]:
    def by(method: str) -> _Command:
        return lambda data, out: measure.command("partition", input=data, output_dir=out, num_clients=20, method=method)

    yield from _on_files(setting, "text", {f"partition, {method}": by(method) for method in ("random", "dirichlet")})


def predict(setting: Setting) -> Iterator[Row]:
    for workload in ("narrow", "text"):
        yield from _predict_beside_scikit_learn(setting, workload)


def _predict_beside_scikit_learn(setting: Setting, workload: str) -> Iterator[Row]:
    width = workloads.SHAPES[workload].features
    with tempfile.TemporaryDirectory() as run:
        measure.command("main", train_data=setting.workload(workload) / "test", output_dir=run, total_rounds=2)
        commands: dict[str, _Command] = {
            "predict": lambda data, out: measure.command("predict", model=f"{run}/model", data=data, output=out),
            "scikit-learn: load and predict, writing nothing": lambda data, _: measure.run(
                [sys.executable, "-c", _SCIKIT_LEARN, data, width]
            ),
        }
        yield from _on_files(setting, workload, commands)


if __name__ == "__main__":
    header = ("Command", "Workload", "Rows", "Tiny input, s", "Large input, s", "µs a row", "Peak MB")
    script.run_cases(__doc__, header, {case.__name__: case for case in (stats, partition, predict)})
