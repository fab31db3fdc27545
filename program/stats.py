"""Describes a population as JSON, without collecting its rows.

    python -m program.stats --data=DATA
    python -m program.stats --data=DATA --dp_epsilon=1 --dp_delta=1e-6 --histogram=labels

DATA is a folder (one client a file), a glob, one file, or a manifest CSV. With --label_column the clients are CSV
files, and it describes each column. With --dp_epsilon it prints one private
histogram and nothing else about the clients' data. Each such command spends its epsilon anew.
"""

import asyncio
import json
import sys
from typing import TYPE_CHECKING, Any

import attrs

from program import cli, flags, settings
from program.runtimes.selection import open_runtime
from program_logic import errors, job
from program_logic.privacy import histograms

if TYPE_CHECKING:
    from program_logic.data.source import SvmlightDataSource

_DEFAULT_BOUND = 16
_MOST_DECLARED_COLUMNS = 2**22  # A closed domain prints a line for each.


@attrs.frozen
class Histogram:
    dp_epsilon: float | None = flags.number(None, "Print a histogram with this client-level guarantee.")
    dp_delta: float | None = flags.number(None, "Without it, the keys must be declared.", zero=True, below=1)
    histogram: str = flags.choice(
        ["auto", "labels", "features", "feature_values"],
        "Rows by label, rows by feature, or values summed by feature. auto is features if only they are declared.",
    )
    labels: str | None = flags.text(None, "Declares the labels to report, with commas between.")
    max_keys_per_client: int | None = flags.integer(None, f"By default {_DEFAULT_BOUND}, or all declared if fewer.")
    max_count_per_key: float | None = flags.number(None, f"The most a client adds; by default {_DEFAULT_BOUND}.")

    def __attrs_post_init__(self) -> None:
        given = [field.name for field in attrs.fields(Histogram) if getattr(self, field.name) != field.default]
        if given and self.dp_epsilon is None:
            raise errors.UserError(f"--{given[0]} is for a private histogram, which needs --dp_epsilon.")


@attrs.frozen
class Options:
    data: str | None = flags.path("The clients: a folder, a glob, one file or a manifest CSV.")
    top: int = flags.integer(20, "How many of the commonest features to list, without privacy.", 0)
    private: Histogram = attrs.field(factory=Histogram)
    reading: job.Reading = attrs.field(factory=job.Reading)
    runtime: settings.Runtime = attrs.field(factory=settings.Runtime)


def describe(options: Options) -> dict[str, Any]:
    """What the command prints."""
    if not options.data:
        raise errors.UserError("--data is missing.")
    with open_runtime(options.runtime) as runtime:
        clients = runtime.list_clients(options.data, bool(options.reading.label_column))
        private = options.private.dp_epsilon is not None
        # Sites are told that the job is private. Its figures do not shape what they compute.
        privacy = (
            job.Privacy(options.private.dp_epsilon, options.private.dp_delta or sys.float_info.min)
            if private
            else job.Privacy()
        )
        asked, source = job.Job(options.reading, privacy=privacy).with_files(), runtime.source(clients)
        return asyncio.run(_private(options, source, asked) if private else _plain(options, source, asked))


async def _plain(options: Options, source: "SvmlightDataSource", asked: job.Job) -> dict[str, Any]:
    from program_logic import processes, reading_agreement  # These import TensorFlow.
    from program_logic.computations.first_pass import agreement, checks, counts, statistics
    from program_logic.data import limits

    undecided = processes.build_processes(asked).loader
    asked = await reading_agreement.agree(asked, source, undecided)
    loader = processes.build_processes(asked).loader
    found = await statistics.collect_statistics(source, loader, peaks=False)
    unlabelled = not len(found.labels.keys)  # Then the labels were misread, and those faults say how.
    found.report_faults((True, unlabelled, False), options.reading.skip_bad_clients)
    if options.reading.on_mismatch == "stop":
        await checks.Checks(source, loader, counts.ANY_TASK, found).against_each_other()
    columns, labels = found.columns, found.labels
    asked = reading_agreement.with_names(asked, loader.features, found.width, loader.features.offset in columns.keys)
    features = processes.build_processes(asked).loader.features
    if features.table:
        from program_logic.data.tables.agreement import describe

        cells = await agreement.table_counts(source, undecided, options.reading.skip_bad_clients)
        own = {"rows_without_label": int(cells.total("unlabelled")), "columns": describe(features.table, cells)}
    else:
        commonest = (-columns.counts).argsort(kind="stable")[: options.top]
        indexed = found.width > features.offset and not features.hash_buckets
        own = {
            "non_zeros": int(columns.counts.sum()),
            "highest_index": found.width - 1 - features.offset if indexed else None,
            "features_used": len(columns.keys),
            "commonest_features": {features.column_name(columns.keys[at]): int(columns.counts[at]) for at in commonest},
        }
    return {
        "clients": int(found.totals.clients),
        "skipped_clients": len(source.clients) - int(found.totals.clients),
        "rows": int(found.totals.rows),
        "label_counts": {features.label_name(label): int(count) for label, count in zip(*labels, strict=True)}
        if len(labels.keys) <= limits.MAX_CLASSES
        else None,
        **own,
    }


async def _private(options: Options, source: "SvmlightDataSource", whole: job.Job) -> dict[str, Any]:
    from program_logic import processes, reading_agreement
    from program_logic.privacy import bounds

    asked = options.private
    whole = reading_agreement.without_asking(
        attrs.evolve(whole, model=job.Model(labels=asked.labels)), processes.build_processes(whole).loader.features
    )
    if options.reading.label_column and asked.histogram not in ("auto", "labels"):
        raise errors.UserError("For CSV files, a private histogram is of the labels.")
    loader = processes.build_processes(whole).loader
    width, labels = loader.features.width, reading_agreement.declared_labels(whole, loader.features)
    if options.reading.feature_names:
        whole = reading_agreement.with_names(whole, loader.features, width or 0, uses_zero=False)
        loader = processes.build_processes(whole).loader
    of = asked.histogram if asked.histogram != "auto" else "features" if width and not labels else "labels"
    domain: Any = labels if of == "labels" else width and range(width)
    if domain and len(domain) > _MOST_DECLARED_COLUMNS:
        raise errors.UserError(
            f"A histogram of {len(domain):,} declared features is past the limit of {_MOST_DECLARED_COLUMNS:,}. "
            "Use fewer --hash_buckets, or leave the features to be discovered, with --dp_delta."
        )
    keys = asked.max_keys_per_client or min(_DEFAULT_BOUND, len(domain) if domain else _DEFAULT_BOUND)
    limit = histograms.Bounds(keys, asked.max_count_per_key or _DEFAULT_BOUND)
    histogram = histograms.PrivateHistogram(asked.dp_epsilon or 0, asked.dp_delta or 0.0, limit, closed=bool(domain))
    released = histogram.release(await bounds.clamped_sums(source, loader, of, limit, labels), domain or ())
    name: Any = loader.features.label_name if of == "labels" else loader.features.column_name
    counts = {name(key): count for key, count in released["counts"].items()}
    return {"clients": len(source.clients), "histogram": of, **released, "counts": counts}


def main() -> None:
    cli.run(Options, lambda options: print(json.dumps(describe(options), indent=2)), __doc__)


if __name__ == "__main__":
    main()
