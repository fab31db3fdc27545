"""Reads a client's table at its site, into arrays that `encoding` makes rows of inside the graph."""

import io
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import pandas as pd

from program_logic.data import limits
from program_logic.data.svmlight import files
from program_logic.data.tables import cells, counting, csv_file, encoding, schema, values
from program_logic.data.tables.csv_file import Chunk, TableFault, refuse


@attrs.frozen
class TableReader:
    """Reads tables with pandas.

    Attributes:
      table: Until its columns are agreed, a client gives only the counts that settle them, and rows without features.
      missing_values: What else stands for a missing cell.
      fields: The columns that a feature config reads, each with whether it takes them as numbers.
      fewest_rows: How many of a site's rows must hold a value for it to leave the site.
    """

    table: schema.Table
    missing_values: Sequence[str] = ()
    fields: Sequence[tuple[str, bool]] = ()
    fewest_rows: int = 1

    def __call__(self, path: str) -> files.Texts:
        """The client as `packing.pack_client` takes it. A bad file never raises: it gives a fault."""
        texts = files.read_client(path)
        try:
            arrays = encoding.Arrays() if texts.cause else self._read(texts.contents)
        except TableFault as fault:
            arrays, texts = encoding.Arrays(fault_line=[fault.line]), texts._replace(cause=fault.cause.encode())
        return texts._replace(contents=arrays.to_bytes())

    def text_keys(self) -> set[str]:
        """The columns that pandas must not take for numbers."""
        table = self.table
        names = [column.name for column in (table.target, *table.columns) if column and column.kind == schema.CATEGORY]
        return {schema.key(name) for name in (*names, *table.categorical, table.query, *dict(self.fields)) if name}

    def features(self, reader: values.Values, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """float32[rows, columns] as `values.Values.of` gives them, and string[rows, fields], "" where missing."""
        matrix = np.empty((len(self.table.columns), len(chunk.lines)), np.float32)
        for at, column in enumerate(self.table.columns):
            matrix[at] = reader.of(chunk, column)
        texts = np.full((len(chunk.lines), len(self.fields)), "", object)
        for at, (name, numeric) in enumerate(self.fields):
            if schema.key(name) in chunk.columns:
                each = values.distinct(chunk.columns[schema.key(name)])
                texts[:, at] = each.spread(
                    np.where(reader.missing(values.apply(cells.keys, each.texts)), "", each.texts), ""
                )
                if numeric:  # Whole numbers stay as they are, since float64 cannot hold all that int64 can.
                    numbers = reader.of(chunk, schema.Column(name))
                    whole = each.spread(np.array([text.lstrip("-").isdigit() for text in each.texts], bool), False)
                    texts[:, at] = np.where(np.isnan(numbers), "", np.where(whole, texts[:, at], numbers.astype(str)))
        return matrix.T, texts

    def _read(self, contents: bytes) -> encoding.Arrays:
        table = self.table
        header, rows = csv_file.read_header(io.BytesIO(contents), [table.label])
        if self.fewest_rows > 1 and cells.missing_numbers([table.label.strip()]):
            # In a file without a header, that would pass its first row off as the names.
            raise TableFault(0, "a site does not take a number for the name of the label's column")
        for name in table.weight, table.query:
            if name and schema.key(name) not in header.keys:
                raise TableFault(header.last_line, f"the header has no column named {name}")
        if table.columns and not {schema.key(column.name) for column in table.columns} & set(header.keys):
            raise TableFault(header.last_line, "the header has none of the model's columns")
        reader = values.Values(header, self.missing_values)
        (whole,) = csv_file.read_chunks(header, rows, self.text_keys())
        if len(whole.lines) * max(len(table.columns), len(header.names)) > limits.MAX_TABLE_CELLS:
            raise TableFault(0, limits.TABLE_TOO_LARGE)
        chunk = whole.where(_present(reader, whole.columns[schema.key(table.label)]))
        counts = counting.count_file(header.names, len(chunk.lines), len(whole.lines) - len(chunk.lines))
        if table.target is None:
            counts += self._count_columns(reader, chunk)
        matrix, texts = self.features(reader, chunk)
        return encoding.Arrays(
            matrix=matrix,
            labels=reader.of(chunk, table.target) if table.target else np.zeros(len(chunk.lines)),
            weights=self._weights(reader, chunk),
            queries=self._queries(chunk),
            lines=chunk.lines,
            fields="".join(text.replace("\0", "") + "\0" for text in texts.flat).encode(),
            counts=counting.as_text(counts, self.fewest_rows),
        )

    def _count_columns(self, reader: values.Values, chunk: Chunk) -> Iterator[counting.Count]:
        table = self.table
        unread = {schema.key(name) for name in (table.weight, table.query, *table.ignored, *dict(self.fields)) if name}
        categorical, label = set(map(schema.key, table.categorical)), schema.key(table.label)
        for name, key in zip(reader.header.names, reader.header.keys, strict=True):
            if key:
                yield ["name", key, name], 1, None
                if key == label or key not in unread:
                    yield from counting.count_column(reader, chunk, name, key in categorical, key == label)

    def _weights(self, reader: values.Values, chunk: Chunk) -> np.ndarray:
        if not (name := self.table.weight):
            return np.ones(len(chunk.lines))
        weights = reader.of(chunk, schema.Column(name))
        refuse(~(weights >= 0), chunk.lines, f"the column {name} is not a weight of 0 or more here")
        return weights

    def _queries(self, chunk: Chunk) -> np.ndarray:
        if not (name := self.table.query):
            return np.full(len(chunk.lines), -1)
        each = values.distinct(chunk.columns[schema.key(name)])
        refuse(each.codes < 0, chunk.lines, f"the column {name} is empty here, and every row needs a query")
        return pd.factorize(np.array([text.strip() for text in each.texts], object))[0][each.codes]


def _present(reader: values.Values, series: pd.Series) -> np.ndarray:
    if series.dtype.kind in "iuf":
        return ~np.isnan(reader.without_missing(series.to_numpy(np.float64)))
    each = values.distinct(series)
    return each.spread(~reader.missing(values.apply(cells.keys, each.texts)), False)
