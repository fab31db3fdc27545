"""LightGBM's and XGBoost's side files: the sizes of a file's queries, and its weights, one number a line."""

from typing import NamedTuple

import tensorflow as tf

from program_logic import errors
from program_logic.data import segments
from program_logic.data.faults import Fault, fault_where, first_fault
from program_logic.data.svmlight import files, grammar

_GROUPS, _WEIGHTS = "its .query or .group file", "its .weight file"


class SideFiles(NamedTuple):
    """What lies beside one svmlight file. A vector is empty if its file is absent."""

    query_ends: tf.Tensor  # int64[queries]: how many rows there are up to the end of each query.
    weights: tf.Tensor  # float32[rows], or float32[queries] as XGBoost has it for ranking.
    fault: Fault

    def queries_of(self, rows: tf.Tensor) -> tf.Tensor:
        """The query of each of `rows`, int64[n]. Both count from 0."""
        return tf.searchsorted(self.query_ends, rows, side="right")

    def weights_of(self, rows: tf.Tensor) -> tf.Tensor:
        """The weight of each of `rows`, int64[n]: 1 where there is none."""
        at = tf.where(self._weighs_queries(), self.queries_of(rows), tf.cast(rows, tf.int32))
        return tf.gather(tf.concat([self.weights, [1.0]], 0), tf.minimum(at, tf.size(self.weights)))

    def check(self, row_count: tf.Tensor | int) -> Fault:
        """The first fault in the side files of a file with that many rows."""
        rows, weights = tf.cast(row_count, tf.int64), tf.size(self.weights, tf.int64)
        grouped = tf.reduce_sum(self.query_ends[-1:])
        checks = {
            f"the groups in {_GROUPS} add up to more rows than the data has": grouped > rows,
            f"the groups in {_GROUPS} end before the rows do": (grouped < rows) & (tf.size(self.query_ends) > 0),
            f"{_WEIGHTS} needs one line for each row, or for each group of {_GROUPS}": (weights > 0)
            & tf.not_equal(weights, rows)
            & ~self._weighs_queries(),
        }
        return first_fault(self.fault, fault_where(list(checks.values()), tf.zeros([1], tf.int64), list(checks)))

    def require_fit(self, path: str, row_count: int) -> None:
        """`check`, eagerly: raises `DataError` for the data file at `path`."""
        if cause := self.check(row_count).cause.numpy():
            raise errors.DataError(f"{path}: {cause.decode()}")

    def _weighs_queries(self) -> tf.Tensor:
        return tf.equal(tf.size(self.weights), tf.size(self.query_ends))


def decode(groups: tf.Tensor | bytes, weights: tf.Tensor | bytes) -> SideFiles:
    """Decodes the texts of the two files, each string[] and "" if absent."""
    sizes, group_fault = _numbers(groups, r"\+?\d{1,9}(?:\.0*)?|\d\.\d+e\+0\d", _GROUPS, "one whole number")
    amounts, weight_fault = _numbers(weights, grammar.NUMBER, _WEIGHTS, "one number of 0 or more")
    ends = tf.cumsum(tf.cast(tf.round(sizes), tf.int64))
    return SideFiles(ends, tf.cast(amounts, tf.float32), first_fault(group_fault, weight_fault))


def load(groups_path: str | None, weights_path: str | None) -> SideFiles:
    """Reads and decodes side files in this process. Raises `DataError` for one that cannot be opened."""
    texts = [files.read_in_process(path) if path else (b"", "") for path in (groups_path, weights_path)]
    for path, (_, cause) in zip((groups_path, weights_path), texts, strict=True):
        if cause:
            raise errors.DataError(f"{path}: {cause}")
    return decode(texts[0][0], texts[1][0])


def _numbers(text: tf.Tensor | bytes, pattern: str, name: str, expected: str) -> tuple[tf.Tensor, Fault]:
    replace, matches = tf.strings.regex_replace, tf.strings.regex_full_match
    text = replace(replace(tf.reshape(text, [1]), "\r\n?", "\n"), grammar.SURPLUS_DECIMALS, r"\1")
    lines = tf.raw_ops.StringSplit(input=text, delimiter="\n", skip_empty=False).values
    words = tf.strings.strip(replace(lines, rf"#\C*|{grammar.SPACE}", " "))
    at = segments.positions(tf.not_equal(words, ""))
    words = tf.gather(words, at)
    valid = matches(words, pattern) & ~matches(words, grammar.HAS_LONG_NUMBER)
    numbers = tf.strings.to_number(tf.where(valid, words, "-1"), tf.float64)
    line, cause = fault_where((numbers < 0) | (numbers > tf.float32.max), at + 1, f" of {name} is not {expected}")
    return numbers, Fault(0 * line, tf.where(line > 0, "line " + tf.strings.as_string(line) + cause, ""))
