"""Completes a job's reading: a table's columns, the centres for missing values, and the names of indices."""

import pathlib
from collections.abc import Mapping
from typing import Any

import attrs

from program_logic import errors
from program_logic.computations import clients
from program_logic.computations.first_pass import agreement, labels
from program_logic.data.features import names
from program_logic.data.features.features import Features
from program_logic.data.source import SvmlightDataSource
from program_logic.data.tables import schema
from program_logic.job import Job, Reading
from program_logic.models.released import model_files
from program_logic.options import split_list


def declared_table(reading: Reading) -> schema.Table | None:
    if not reading.label_column:
        return None
    ignored, categorical = map(split_list, (reading.ignore_columns, reading.categorical_columns))
    return schema.Table(reading.label_column, reading.weight_column, reading.query_column, ignored, categorical)


def as_agreed(features: Features, agreed: Mapping[str, Any]) -> Features:
    """`features` with what `Job.agreed` holds."""
    if not agreed:
        return features
    table = schema.Table.from_json(agreed["table"]) if agreed.get("table") else features.table
    return attrs.evolve(features, table=table, centres=agreed.get("centres"), names=agreed.get("names", {}))


async def agree(
    job: Job, train: SvmlightDataSource, loader: clients.ClientLoader, discover: agreement.Discover | None = None
) -> Job:
    """`job` with the columns or centres of its warm start, or else those that the clients agree on.

    Args:
      job: What the user asked for.
      train: The training clients, in the current context.
      loader: The job's.
      discover: For a private job, `PrivateRun.discover`.

    Raises:
      UserError: If the clients do not agree, or do not fit the job.
    """
    features, reading = loader.features, job.reading
    if job.model.warm_start:
        features = _as_in_model(features, job.model.warm_start)
    if not features.agreed:
        ignore = reading.on_mismatch == "ignore"
        features = await agreement.agree(
            train, loader, job.model.label_names, reading.skip_bad_clients, ignore, discover
        )
    target = features.table and features.table.target
    if target and target.kind == schema.CATEGORY:
        if job.model.task in ("regression", "ranking") or reading.query_column:
            raise errors.UserError(f"The column {target.name} holds text, and regression and ranking need numbers.")
        if len(target.categories) == 1:
            raise errors.UserError(
                f"Every row has the label {target.categories[0]}, so there is nothing to tell apart."
            )
    return _with_agreed(job, features)


def without_asking(job: Job, features: Features) -> Job:
    """`job` with a reading that needs nothing from the clients. Of a table, it reads only the label."""
    if features.table:
        names = job.model.label_names
        target = schema.Column(features.table.label, schema.CATEGORY if names else schema.NUMBER, 0, names)
        features = attrs.evolve(features, table=attrs.evolve(features.table, target=target))
    elif not features.agreed:
        features = attrs.evolve(features, centres=())
    return _with_agreed(job, features)


def _with_agreed(job: Job, features: Features) -> Job:
    if not features.table and features.centres is None:
        return job
    return attrs.evolve(job, agreed={name: features.settings()[name] for name in ("table", "centres")})


def declared_labels(job: Job, features: Features) -> tuple[float, ...] | None:
    """For `summaries.Declared`. A few text labels are left to the first pass, which notices typos and spellings."""
    count = len(features.table.label_names) if features.table else 0
    listed = features.table and split_list(job.model.labels) == features.table.label_names  # They may be codes.
    known = job.model.label_names or listed or job.private or count > labels.MOST_GUESSED_CLASSES
    if count and known and job.model.task not in ("regression", "ranking") and not job.reading.query_column:
        return tuple(map(float, range(count)))
    if count and job.model.labels and not job.model.label_names:
        raise errors.UserError(f"`labels` lists numbers, and the column {job.reading.label_column} is read as text.")
    return None if count else job.model.label_values


async def check_test_tables(job: Job, test: SvmlightDataSource, loader: clients.ClientLoader) -> None:
    """Logs the test rows without a label, and the columns that test files lack."""
    if table := loader.features.table:
        from program_logic.data.tables.agreement import report_gaps  # It imports pandas.

        report_gaps(table, await agreement.table_counts(test, loader, job.reading.skip_bad_clients), "test data")


def with_names(job: Job, features: Features, width: int, uses_zero: bool) -> Job:
    """`job` with the names in its `feature_names`, for data of this `width` that has the index 0 or not."""
    if not (path := job.reading.feature_names):
        return job
    try:
        content = pathlib.Path(path).read_bytes()
    except OSError as error:
        raise errors.UserError(f"`feature_names`: cannot read {path}: {error.strerror}.") from None
    found = names.parse_names(content, width - 1 - features.offset, uses_zero)
    return attrs.evolve(job, agreed={**job.agreed, "names": found})


def _as_in_model(features: Features, directory: str) -> Features:
    stored = model_files.read_record(directory).features
    table, centres = stored.get("table"), stored.get("centres")
    if bool(table) != bool(features.table) or (not table and (centres is not None) != bool(features.missing_values)):
        setting = "label_column" if table or features.table else "missing_values"
        how = "with" if table or (centres is not None and not features.table) else "without"
        raise errors.UserError(f"`warm_start` cannot use {directory}: it was trained {how} `{setting}`.")
    if not (table and features.table):
        return attrs.evolve(features, centres=centres)
    trained = schema.Table.from_json(table)
    target = trained.target and attrs.evolve(trained.target, name=features.table.label)
    return attrs.evolve(features, table=attrs.evolve(features.table, target=target, columns=trained.columns))
