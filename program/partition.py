"""Splits one svmlight file into clients, a file for each.

  python -m program.partition --input=FILE --output_dir=DIR --num_clients=100

With --test_fraction the clients go to DIR/train and DIR/test. DIR must be new or empty.
"""

import collections
import contextlib
import hashlib
import itertools
import math
import os
import pathlib
import urllib.parse
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from absl import flags

from program import cli
from program.outputs import durable
from program_logic import errors
from program_logic.data import limits

if TYPE_CHECKING:
    from program_logic.data.partitioning import Dealt

FLAGS = flags.FlagValues()
flags.DEFINE_string("input", None, "The svmlight file: plain, gzip, bzip2 or xz, of any size.", flag_values=FLAGS)
flags.DEFINE_string("output_dir", None, "A new or empty folder for the clients.", flag_values=FLAGS)
flags.DEFINE_integer(
    "num_clients",
    None,
    "How many clients to make. With --field, leave it out to get one for each value.",
    lower_bound=1,
    upper_bound=limits.MAX_PARTITION_CLIENTS,
    flag_values=FLAGS,
)
flags.DEFINE_enum(
    "method",
    "auto",
    ["auto", "random", "dirichlet", "query", "field"],
    "Evenly at random, with label skew, by whole queries, or by a comment field. auto follows --field or --alpha, "
    "keeps queries whole if there are any, and is otherwise random.",
    flag_values=FLAGS,
)
flags.DEFINE_float("alpha", 0.5, "The Dirichlet concentration: lower is more skewed.", flag_values=FLAGS)
flags.DEFINE_string("field", None, "The KEY of the `KEY = value` in each row's comment.", flag_values=FLAGS)
flags.DEFINE_string(
    "query_file", None, "LightGBM's list of group sizes. INPUT.query is found without this flag.", flag_values=FLAGS
)
flags.DEFINE_float("test_fraction", 0, "The share of rows, or of queries, to hold out.", flag_values=FLAGS)
flags.DEFINE_integer("seed", 0, "The same seed and input give the same files.", flag_values=FLAGS)

_BUFFER_BYTES = 32 * 2**20
_LONGEST_NAME = 100

_Place = tuple[bool, int | bytes]  # (held out, client)


def _partition() -> None:
    method = _checked_method()
    path, output = os.path.expanduser(FLAGS.input), pathlib.Path(FLAGS.output_dir).expanduser()
    if not os.path.exists(path) or os.path.isdir(path):
        raise errors.UserError(f"--input: there is no file {path}")
    if os.path.lexists(output) and not (output.is_dir() and all(name[0] == "." for name in os.listdir(output))):
        raise errors.UserError(f"{output} is not an empty folder. Remove it, or name another --output_dir.")

    from program_logic.data import partition_input, partitioning

    batches = partition_input.read_keyed(path, FLAGS.field)
    first = next(batches, None)
    if first is None:
        raise errors.DataError(f"{path}: the file has no rows")
    batches = itertools.chain([first], batches)
    query_file = FLAGS.query_file and os.path.expanduser(FLAGS.query_file)
    if not (query_file or first.qids[0]) and method in ("auto", "query") and os.path.isfile(f"{path}.query"):
        query_file = f"{path}.query"
    if query_file:
        if not os.path.isfile(query_file):
            raise errors.UserError(f"--query_file: there is no file {query_file}")
        cli.log.info("Each row gains a qid from the groups in %s.", query_file)
        batches = partition_input.with_queries(batches, query_file)
    if method == "auto":
        method = "query" if query_file or first.qids[0] else "random"

    split = partitioning.Split(method, FLAGS.num_clients, FLAGS.alpha, FLAGS.test_fraction, FLAGS.seed)
    parts = {False: "train", True: "test"} if split.test_fraction else {False: ""}
    with _whole_or_absent(output) as folder:
        rows = _write(partitioning.deal(batches, split), {part: folder / name for part, name in parts.items()})
        sizes = {name: [rows[place] for place in rows if place[0] == part] for part, name in parts.items()}
        if not all(sizes.values()):
            raise errors.UserError(f"{path} is too small for --test_fraction={split.test_fraction}: a part is empty.")
    for name, counts in sizes.items():
        spread = f"{min(counts):,} to {max(counts):,} each"
        print(f"{output / name}: {sum(counts):,} rows in {len(counts):,} clients ({spread}), method {method}")
    if (made := len(sizes[parts[False]])) < (split.num_clients or 0):
        cli.log.warning("There was enough for only %d of the %d clients.", made, split.num_clients)


def _checked_method() -> str:
    """The method, as far as the flags settle it."""
    if not (FLAGS.input and FLAGS.output_dir and (FLAGS.num_clients or FLAGS.field)):
        raise errors.UserError("give --input=FILE, --output_dir=DIR and --num_clients=N (or --field=KEY)")
    if not 0 <= FLAGS.test_fraction < 1:
        raise errors.UserError("--test_fraction must be at least 0 and below 1")
    if not 0 < FLAGS.alpha < math.inf:
        raise errors.UserError("--alpha must be a finite number above 0")
    if FLAGS.method == "field" and not FLAGS.field:
        raise errors.UserError("--method=field needs --field=KEY")
    wishes = {FLAGS.method: f"--method={FLAGS.method}"} if FLAGS.method != "auto" else {}
    wishes |= {"field": "--field"} if FLAGS.field else {}
    wishes |= {"dirichlet": "--alpha"} if FLAGS["alpha"].present else {}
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


def _write(dealt: Iterable["Dealt"], folders: dict[bool, pathlib.Path]) -> collections.Counter[_Place]:
    """Appends rows to their clients' files, with one file open at a time, and counts them."""
    rows: collections.Counter[_Place] = collections.Counter()
    waiting: dict[_Place, list[bytes]] = collections.defaultdict(list)

    def flush() -> None:
        rows.update({place: len(lines) for place, lines in waiting.items()})
        if len(rows) > limits.MAX_PARTITION_CLIENTS * len(folders):
            raise errors.UserError(f"--field has over {limits.MAX_PARTITION_CLIENTS:,} values; give --num_clients")
        for (part, client), lines in waiting.items():
            with open(folders[part] / _file_name(client), "ab") as file:
                file.write(b"".join(lines))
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
    return f"client_{name}.svm"


def main() -> None:
    cli.run(_partition, FLAGS, __doc__)


if __name__ == "__main__":
    main()
