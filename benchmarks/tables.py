"""Times reading a CSV client against `pandas.read_csv`, at two sizes.

    ./run benchmark tables [ROWS]

Each figure is the best of three, in a process of its own, so that its peak memory is that of the one step.
"""

import asyncio
import concurrent.futures
import multiprocessing
import pathlib
import resource
import sys
import tempfile
import timeit

import numpy as np
import pandas as pd

STEPS = "pandas.read_csv", "counting its columns", "reading its rows", "reading and packing"


def write_table(path: pathlib.Path, rows: int) -> None:
    """An id, twelve measurements with gaps, four categories, a date and a text label."""
    rng = np.random.default_rng(0)
    table = {"id": np.char.add("R", np.arange(rows).astype(str))}
    table |= {f"x{n}": np.where(rng.random(rows) < 0.05, np.nan, rng.normal(50, 9, rows).round(2)) for n in range(12)}
    table |= {f"c{n}": rng.choice([f"kind {k}" for k in range(5 * n + 3)], rows) for n in range(4)}
    table |= {"day": np.datetime64("2020-01-01") + rng.integers(1500, size=rows), "y": rng.choice(["in", "out"], rows)}
    pd.DataFrame(table).to_csv(path, index=False)


def measure(step: str, small: str, path: str) -> tuple[float, float]:
    """The seconds, and how many MiB the process's peak grew by."""
    import tensorflow_federated as tff

    from program.runtimes.embedded import EmbeddedContext
    from program.runtimes.in_process import graphs
    from program_logic import ClientLoader, Features, SvmlightDataSource, list_clients
    from program_logic.computations.first_pass import agreement
    from program_logic.data.tables import schema

    declared = Features(table=schema.Table("y"))
    with tff.framework.get_context_stack().install(EmbeddedContext(1)):
        source = SvmlightDataSource(list_clients(small, tables=True), sites=1)
        agreed = asyncio.run(agreement.agree(source, ClientLoader(declared)))
    pack, read = graphs.Graph(ClientLoader(agreed).pack.to_building_block()), agreed.table_reader()
    steps = pd.read_csv, declared.table_reader(), read, lambda at: pack(tuple(np.array([x], object) for x in read(at)))
    run = steps[STEPS.index(step)]
    run(small)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = min(timeit.repeat(lambda: run(path), number=1, repeat=3))
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    rows = int(sys.argv[1]) if sys.argv[1:] else 100_000
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        small, path = pathlib.Path(folder, "small.csv"), pathlib.Path(folder, "large.csv")
        write_table(small, 2000)
        print("| Rows | MiB of text | Step | Seconds | Over pandas | MiB of memory |\n|---|---|---|---|---|---|")
        for count in rows, 10 * rows:
            pool.submit(write_table, path, count).result()
            results = [pool.submit(measure, step, str(small), str(path)).result() for step in STEPS]
            for step, (seconds, memory) in zip(STEPS, results, strict=True):
                size, ratio = path.stat().st_size / 2**20, seconds / results[0][0]
                print(f"| {count:,} | {size:.0f} | {step} | {seconds:.2f} | {ratio:.1f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
