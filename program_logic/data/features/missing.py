"""Missing values in svmlight files. A missing value is not zero: it becomes its index's centre, and sets a flag."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from program_logic.data.rows import Entries
from program_logic.data.svmlight import grammar
from program_logic.data.tables import cells, schema

MOST_CENTRES = 10_000


# An index, or with hashing a bucket; its mean where it is not missing; and whether it has a flag.
Centre = tuple[int, float, bool]


def as_centres(stored: Iterable[Sequence] | None) -> tuple[Centre, ...] | None:
    return None if stored is None else tuple(sorted((int(k), float(v), bool(f)) for k, v, f in stored))


def words(missing_values: Sequence[str]) -> tuple[str, ...]:
    """What the decoder is to read as `grammar.MISSING_VALUE`."""
    every = (*schema.MISSING, *missing_values) if missing_values else ()
    return tuple(word for word in every if word and not re.fullmatch(grammar.NUMBER, word))


def find(values: tf.Tensor, missing_values: Sequence[str]) -> tf.Tensor:
    marks = np.array([float(grammar.MISSING_VALUE), *cells.missing_numbers(missing_values)], np.float32)
    return tf.reduce_any(tf.equal(values[:, None], marks), axis=1)


def for_counting(given: Entries, keys: tf.Tensor, missing: tf.Tensor) -> Entries:
    """Rows from which the centres can be summed: column 2k has the values of key k, and 2k + 1 marks its gaps."""
    return Entries(2 * keys + tf.cast(missing, tf.int64), tf.where(missing, 1.0, given.values), given.lengths)


def fill(given: Entries, keys: tf.Tensor, missing: tf.Tensor, centres: Sequence[Centre]) -> tuple[Entries, Entries]:
    """`given` with centres for what is `missing`, and the flags, numbered from 0. A key without a centre gets 0."""
    known, values, flagged = (np.array(part) for part in zip(*centres, (2**63 - 1, 0.0, False), strict=True))
    at = tf.searchsorted(known, keys)
    at = tf.where(tf.equal(tf.gather(known, at), keys), at, len(centres))
    filled = given._replace(values=tf.where(missing, tf.gather(values.astype(np.float32), at), given.values))
    flags = Entries(tf.gather(np.cumsum(flagged) - 1, at), tf.ones_like(given.values), given.lengths)
    return filled.select(tf.not_equal(filled.values, 0)), flags.select(missing & tf.gather(flagged, at))
