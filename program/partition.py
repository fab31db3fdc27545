"""Splits one svmlight or CSV file into clients, a file for each.

  python -m program.partition --input=FILE --output_dir=DIR --num_clients=100

With --test_fraction the clients go to DIR/train and DIR/test. DIR must be new or empty.
"""

import collections
import contextlib
import hashlib
import itertools
import os
import pathlib
import urllib.parse
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import attrs

from program import cli, flags
from program.outputs import durable
from program_logic import errors
from program_logic.data import limits
from program_logic.data.population import listing, manifest

if TYPE_CHECKING:
    from program_logic.data.population.partitioning import Dealt, Keyed

_BUFFER_BYTES = 32 * 2**20
_LONGEST_NAME = 100
_ALPHA = 0.5

_Place = tuple[bool, int | bytes]  # (held out, client)


class _Input(NamedTuple):
    batches: Iterator["Keyed"]
    method: str  # No longer "auto".
    header: bytes  # What each client's file begins with.
    ending: str  # Of its name.


@attrs.frozen
class Options:
    input: str | None = flags.path("An svmlight or CSV file: plain, gzip, bzip2 or xz, of any size.")
    output_dir: str | None = flags.path("A new or empty folder for the clients.")
    num_clients: int | None = flags.integer(
        None, "With --field, leave it out to get a client for each value.", most=limits.MAX_PARTITION_CLIENTS
    )
    method: str = flags.choice(
        ["auto", "random", "dirichlet", "query", "field"],
        "Evenly at random, with label skew, by whole queries, or by a --field. auto follows --field or --alpha, "
        "keeps queries whole if there are any, and is otherwise random.",
    )
    alpha: float | None = flags.number(None, f"The Dirichlet concentration, by default {_ALPHA}. Lower is more skewed.")
    field: str | None = flags.text(None, "The KEY of the `KEY = value` in each row's comment, or a CSV file's column.")
    label_column: str | None = flags.text(None, "A CSV file's column of labels, which dirichlet goes by.")
    query_column: str | None = flags.text(None, "A CSV file's column of query ids. Queries stay whole.")
    query_file: str | None = flags.path("A list of group sizes. INPUT.query or .group is found without this flag.")
    weighted_labels: bool = flags.switch(False, "Rows begin with LABEL:WEIGHT, as XGBoost writes them.")
    test_fraction: float = flags.number(
        0.0, "The share of rows, queries or --field values to hold out.", zero=True, below=1
    )
    seed: int = flags.integer(0, "The same seed and input give the same files.", None, None)


def partition(options: Options) -> None:
    """Writes the clients, all or none, and prints what it wrote."""
    if not (options.input and options.output_dir and (options.num_clients or options.field)):
        raise errors.UserError("give --input=FILE, --output_dir=DIR and --num_clients=N (or --field=KEY)")
    method, path, output = _method(options), options.input, pathlib.Path(options.output_dir)
    if not os.path.exists(path) or os.path.isdir(path):
        raise errors.UserError(f"--input: there is no file {path}")
    if os.path.lexists(output) and not (output.is_dir() and all(name[0] == "." for name in os.listdir(output))):
        raise errors.UserError(f"{output} is not an empty folder. Remove it, or name another --output_dir.")

    from program_logic.data.population import partitioning

    is_table = options.label_column or options.query_column or _is_table(path)
    with (
        (_table_rows if is_table else _svmlight_rows)(path, options, method) as rows_in,
        _whole_or_absent(output) as folder,
    ):
        method, alpha = rows_in.method, options.alpha or _ALPHA
        split = partitioning.Split(method, options.num_clients, alpha, options.test_fraction, options.seed)
        parts = {False: "train", True: "test"} if split.test_fraction else {False: ""}
        folders = {part: folder / name for part, name in parts.items()}
        rows = _write(partitioning.deal(rows_in.batches, split), folders, rows_in.header, rows_in.ending)
        if not rows:
            raise errors.DataError(f"{path}: the file has no rows")
        sizes = {name: [rows[place] for place in rows if place[0] == part] for part, name in parts.items()}
        if not all(sizes.values()):
            few = "has too few values of --field" if method == "field" else "is too small"
            raise errors.UserError(f"{path} {few} for --test_fraction={split.test_fraction}: a part is empty.")
    for name, counts in sizes.items():
        spread = f"{min(counts):,} to {max(counts):,} each"
        print(f"{output / name}: {sum(counts):,} rows in {len(counts):,} clients ({spread}), method {method}")
    if (made := len(sizes[parts[False]])) < (split.num_clients or 0):
        cli.log.warning("There was enough for only %d of the %d clients.", made, split.num_clients)


def _is_table(path: str) -> bool:
    from program_logic.data.svmlight import files

    if not (listing.is_named_as_table(path) and os.path.isfile(path)):
        return False
    with files.open_stream(path) as stream:
        return not manifest.looks_like_svmlight(stream.read(2**16).decode("utf-8-sig", "replace"))


@contextlib.contextmanager
def _table_rows(path: str, options: Options, method: str) -> Iterator[_Input]:
    from program_logic.data.population import table_rows
    from program_logic.data.svmlight import files

    if method == "dirichlet" and not options.label_column:
        raise errors.UserError("--method=dirichlet needs --label_column for a CSV file.")
    if method == "query" and not options.query_column:
        raise errors.UserError("--method=query needs --query_column for a CSV file.")
    if side := options.query_file or next(filter(None, files.side_files(path)), None):
        raise errors.UserError(f"{side} cannot be split along with a CSV file. Make it a column, and remove it.")
    with table_rows.open_table(path, options.label_column, options.query_column, options.field) as (header, batches):
        method = method if method != "auto" else "query" if options.query_column else "random"
        yield _Input(batches, method, header.text, ".tsv" if header.delimiter == "\t" else ".csv")


@contextlib.contextmanager
def _svmlight_rows(path: str, options: Options, method: str) -> Iterator[_Input]:
    from program_logic.data.population import partitioning
    from program_logic.data.svmlight import files, grammar, side_files

    batches = partitioning.read_keyed(path, options.field, options.weighted_labels)
    first = next(batches, None)
    if first is None:
        raise errors.DataError(f"{path}: the file has no rows")
    batches = itertools.chain([first], batches)
    groups, weights = files.side_files(path)
    groups = options.query_file or (None if first.qids[0] else groups)
    if (groups or weights or method == "dirichlet") and not first.labelled.any():
        raise errors.DataError(f"{path}:{first.numbers[0]}: the row has no label; {grammar.MAY_BE_WEIGHTED}")
    if groups or weights:
        sides = side_files.load(groups, weights)
        if sides.fault.cause.numpy():
            sides.require_fit(path, 0)
        cli.log.info("Each row gains what %s says of it.", " and ".join(filter(None, [groups, weights])))
        batches = partitioning.with_side_files(batches, sides)
    yield _Input(batches, method if method != "auto" else "query" if groups or first.qids[0] else "random", b"", ".svm")


def _method(options: Options) -> str:
    """The method, as far as the flags settle it."""
    if options.method == "field" and not options.field:
        raise errors.UserError("--method=field needs --field=KEY")
    wishes = {options.method: f"--method={options.method}"} if options.method != "auto" else {}
    wishes |= {"field": "--field"} if options.field else {}
    wishes |= {"dirichlet": "--alpha"} if options.alpha else {}
    if len(wishes) > 1:
        raise errors.UserError(f"{' and '.join(wishes.values())} ask for different methods; give one of them")
    return next(iter(wishes), "auto")


@contextlib.contextmanager
def _whole_or_absent(output: pathlib.Path) -> Iterator[pathlib.Path]:
    """A hidden folder whose entries appear in `output` if the block ends well."""
    # A folder that is there may be a mount point or the working directory, so it is filled and not replaced.
    target = output / f".clients-{os.getpid()}" if output.exists() else output
    durable.make_folder(target.parent)
    with durable.replacing_folder(target) as folder:
        yield folder
    if target != output:
        for entry in list(target.iterdir()):
            entry.rename(output / entry.name)
        target.rmdir()


def _write(
    dealt: Iterable["Dealt"], folders: dict[bool, pathlib.Path], header: bytes, ending: str
) -> collections.Counter[_Place]:
    """Appends rows to their clients' files, with one file open at a time, and counts them."""
    rows: collections.Counter[_Place] = collections.Counter()
    waiting: dict[_Place, list[bytes]] = collections.defaultdict(list)

    def flush() -> None:
        rows.update({place: len(lines) for place, lines in waiting.items()})
        if len(rows) > limits.MAX_PARTITION_CLIENTS * len(folders):
            raise errors.UserError(f"--field has over {limits.MAX_PARTITION_CLIENTS:,} values; give --num_clients")
        for (part, client), lines in waiting.items():
            with open(folders[part] / (_file_name(client) + ending), "ab") as file:
                file.write(header * (not file.tell()) + b"".join(lines))
        waiting.clear()

    for folder in folders.values():
        folder.mkdir(exist_ok=True)
    size = 0
    for batch in dealt:
        for line, place in zip(batch.lines, zip(batch.held_out, batch.clients, strict=True), strict=True):
            waiting[place].append(line)
        size += sum(map(len, batch.lines))
        if size > _BUFFER_BYTES:
            flush()
            size = 0
    flush()
    return rows


def _file_name(client: int | bytes) -> str:
    """A name of its own for each client, which is never a path, hidden, or too long, whatever a field holds."""
    name = f"{client:05d}" if isinstance(client, int) else urllib.parse.quote(client, safe="")
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
    return f"client_{name}"


def main() -> None:
    cli.run(Options, partition, __doc__)


if __name__ == "__main__":
    main()
