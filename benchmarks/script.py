"""What the benchmark scripts share: their flags, and Markdown tables."""

import argparse
import pathlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from benchmarks import measure, workloads

Row = Sequence[object]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    result.add_argument(
        "--cache",
        type=lambda text: pathlib.Path(text).resolve(),
        default=measure.ROOT / ".tools" / "benchmarks",
        help="the folder that keeps workloads and the peers' environments (default: %(default)s)",
    )
    return result


def add_subset(to: argparse.ArgumentParser, flag: str, names: Collection[str]) -> None:
    """Adds a flag that takes some of `names`, and by default all."""
    to.add_argument(flag, nargs="+", choices=names, default=list(names), metavar="NAME", help=", ".join(names))


def print_table(header: Row, rows: Iterable[Row]) -> None:
    """Prints each row as soon as it is measured."""
    print(f"\n| {' | '.join(map(str, header))} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(cell, row))} |", flush=True)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


class Setting(argparse.Namespace):
    """The flags of a script made of cases."""

    cache: pathlib.Path
    only: list[str]
    effort: float

    def workload(self, name: str) -> pathlib.Path:
        return workloads.cached(name, self.cache)

    def job(self, name: str, rounds: int, **flags: object) -> dict[str, object]:
        """The flags of `program.main` for a workload, with `flags` in place of the usual ones."""
        return {
            "train_data": self.workload(name) / "train",
            "test_data": self.workload(name) / "test",
            "clients_per_round": workloads.SHAPES[name].clients_per_round,
            "total_rounds": max(2, round(rounds * self.effort)),
            **flags,
        }


def run_cases(description: str | None, header: Row, cases: Mapping[str, Callable[[Setting], Iterable[Row]]]) -> None:
    """Prints one table from the cases that the command line chooses."""
    flags = parser(description)
    add_subset(flags, "--only", cases)
    flags.add_argument("--effort", type=float, default=1.0, help="multiplies the rounds, calls or rows that are timed")
    setting = flags.parse_args(namespace=Setting())
    print_table(header, (row for name in setting.only for row in cases[name](setting)))
