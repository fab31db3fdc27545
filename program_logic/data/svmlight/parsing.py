"""From lines to `Rows`. Every line is validated first, since TensorFlow's conversion errors quote the data."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from program_logic.data import limits, segments
from program_logic.data.faults import Fault, fault_where, first_fault, no_fault
from program_logic.data.rows import Rows
from program_logic.data.svmlight import grammar

_REPEATED = "an index is repeated in the row; say what that means with `repeated_indices=sum` or last"
_LARGEST = float(tf.float32.max)


class _Checked(NamedTuple):
    """The lines before the first invalid one, taken apart."""

    numbers: tf.Tensor  # string[rows]: labels and pairs, each short enough to convert.
    qids: tf.Tensor
    comments: tf.Tensor
    lines: tf.Tensor
    weights: tf.Tensor


def parse(lines: tf.Tensor, line_numbers: tf.Tensor, max_index: int | None) -> tuple[Rows, Fault]:
    """The rows before the first malformed line, with their numbers as written, and what is wrong with that line."""
    short = tf.strings.length(lines) <= limits.MAX_LINE_BYTES

    def as_they_are() -> tuple[_Checked, Fault]:
        absent = tf.fill(tf.shape(lines), "")
        return _Checked(lines, absent, absent, line_numbers, tf.ones_like(line_numbers, tf.float32)), no_fault()

    checked, fault = tf.cond(
        tf.reduce_all(short & tf.strings.regex_full_match(lines, grammar.PLAIN_LINE)),
        as_they_are,
        lambda: _take_apart(lines, line_numbers, short, max_index),
    )
    return _convert(checked, wide=max_index is None), fault


def _take_apart(
    lines: tf.Tensor, line_numbers: tf.Tensor, short: tf.Tensor, max_index: int | None
) -> tuple[_Checked, Fault]:
    """Handles all that `grammar.PLAIN_LINE` leaves out. Patterns capture little: RE2 is slow at that."""
    replace, length = tf.strings.regex_replace, tf.strings.length
    words = replace(lines, r"#\C*", "")
    comments = tf.strings.strip(tf.strings.substr(lines + " ", length(words) + 1, _all(lines, -1)))
    written = words
    words, weights = tf.cond(
        tf.reduce_any(tf.strings.regex_full_match(words, r"\C*(?:cost|sid):\C*")),
        lambda: _take_weights(words),
        lambda: (words, tf.ones_like(line_numbers, tf.float32)),
    )
    numbers = replace(words, grammar.QID, "", replace_global=False)
    qid_lengths = tf.maximum(length(words) - length(numbers) - len("qid:"), 0)
    qids = tf.strings.substr(replace(words, "^[^q:]*(?:qid:)?", "", replace_global=False), _all(lines, 0), qid_lengths)
    qids = tf.strings.strip(qids)

    # Only unusual lines pay for the remaining passes.
    unusual = tf.where(~(short & tf.strings.regex_full_match(words, grammar.PLAIN_BUT_FOR_QID)))
    spaced = replace(tf.strings.strip(tf.gather_nd(words, unusual)), grammar.SPACED_COLON, ":") + " "
    mended = replace(
        replace(tf.gather_nd(numbers, unusual), grammar.SPACED_COLON, ":"), grammar.SURPLUS_DECIMALS, r"\1"
    )
    numbers = tf.tensor_scatter_nd_update(numbers, unusual, mended)
    valid = tf.strings.regex_full_match(spaced, f"{grammar.SPACE}*|{grammar.valid_words(max_index)}")
    valid &= tf.gather_nd(short, unusual) & ~tf.strings.regex_full_match(mended, grammar.HAS_LONG_NUMBER)

    first = tf.where(~valid)[:1]
    bad = tf.gather_nd(unusual, first)
    cause = _diagnose(tf.gather(written, bad), tf.gather_nd(spaced, first), max_index)
    cause = tf.where(tf.gather_nd(short, bad), cause, limits.LINE_TOO_LONG)
    fault = Fault(tf.reduce_sum(tf.gather(line_numbers, bad)), tf.strings.reduce_join(cause))

    count = tf.minimum(tf.shape(lines, tf.int64), tf.reduce_min(bad))
    start = tf.zeros_like(count)
    return _Checked(*(tf.slice(part, start, count) for part in (numbers, qids, comments, line_numbers, weights))), fault


def _take_weights(words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Lines without `cost:` and `sid:`, and each one's cost: 1 if it has none, and -1 if that is no number."""
    replace, matches = tf.strings.regex_replace, tf.strings.regex_full_match
    any_cost = grammar.COST + r"\C*"
    cost = tf.where(matches(words, any_cost), replace(words, any_cost, r"\2"), "1")
    cost = replace(cost, grammar.SURPLUS_DECIMALS, r"\1")
    valid = matches(cost, grammar.NUMBER) & ~matches(cost, grammar.HAS_LONG_NUMBER)
    for pattern in grammar.COST, grammar.SLACK_ID:
        words = replace(words, pattern, r"\1", replace_global=False)
    return words, tf.strings.to_number(tf.where(valid, cost, "-1"))


def _all(lines: tf.Tensor, value: int) -> tf.Tensor:
    return tf.fill(tf.shape(lines), value)


def _diagnose(written: tf.Tensor, invalid: tf.Tensor, max_index: int | None) -> tf.Tensor:
    rest = tf.strings.regex_replace(invalid, f"^{grammar.valid_words(max_index)}", "#", replace_global=False)
    rules = [(tf.reshape(written, [-1]), *rule) for rule in grammar.OTHER_FORMATS]
    rules += [(rest, *rule) for rule in grammar.diagnoses(max_index)]
    matches = tf.stack([tf.strings.regex_full_match(text, pattern) for text, pattern, _ in rules], axis=-1)
    return tf.gather([cause for *_, cause in rules], tf.argmax(matches, axis=-1))


def _convert(checked: _Checked, wide: bool) -> Rows:
    """Finds the numbers by their byte offsets, which is faster than splitting strings."""
    text = tf.strings.join([" ", tf.strings.reduce_join(checked.numbers, separator=" "), " "])
    line_bounds = tf.cumsum(tf.pad(tf.cast(tf.strings.length(checked.numbers) + 1, tf.int64), [[1, 0]]))
    codes = tf.io.decode_raw(text, tf.int8)  # Signed, so that the bytes of non-ASCII spaces are below " ".
    in_word = (codes > ord(" ")) & tf.not_equal(codes, ord(","))
    edges = segments.positions(tf.not_equal(in_word, tf.roll(in_word, 1, 0)))  # Each word's start, then its end.
    colons = segments.positions(tf.equal(codes, ord(":")))

    # The words of a row are its labels, then one for each colon.
    word_bounds = tf.searchsorted(edges, line_bounds, side="right") // 2
    pair_bounds = tf.searchsorted(colons, line_bounds)
    row_lengths = pair_bounds[1:] - pair_bounds[:-1]
    first_words, last_words = word_bounds[:-1], word_bounds[1:]
    first_pairs = last_words - row_lengths
    spans = tf.reshape(edges, [-1, 2])

    def starts_and_ends(first: tf.Tensor, last: tf.Tensor) -> list[tf.Tensor]:
        return tf.unstack(tf.gather(spans, segments.ranges(first, last)), num=2, axis=1)

    label_starts, label_ends = starts_and_ends(first_words, first_pairs)
    starts, ends = starts_and_ends(first_pairs, last_words)
    return Rows(
        indices=_wide_indices(text, codes, starts, colons) if wide else _numbers(text, starts, colons, tf.int64),
        values=_numbers(text, colons + 1, ends, tf.float32),
        row_lengths=row_lengths,
        labels=_numbers(text, label_starts, label_ends, tf.float64),
        label_counts=first_pairs - first_words,
        qids=checked.qids,
        comments=checked.comments,
        lines=checked.lines,
        weights=checked.weights,
    )


def _numbers(text: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.strings.to_number(tf.strings.substr(text, starts, ends - starts), dtype)


def _wide_indices(text: tf.Tensor, codes: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """Unsigned 64-bit numbers, as the int64 with the same bits. TensorFlow converts only signed ones."""
    tails = tf.maximum(starts, ends - grammar.INT64_DIGITS)
    head = 0
    for place in (2, 1):
        digit = tf.cast(tf.gather(codes, tf.maximum(tails - place, starts)), tf.int64) - ord("0")
        head = 10 * head + digit * tf.cast(tails - place >= starts, tf.int64)
    return head * 10**grammar.INT64_DIGITS + _numbers(text, tails, ends, tf.int64)


def tidy(rows: Rows, fault: Fault, max_index: int | None, repeated_indices: str) -> tuple[Rows, Fault]:
    """Sorts each row, merges repeats and drops zeros. After `fault` or a fault of its own, it gives no rows."""
    row_starts = tf.expand_dims(tf.cumsum(rows.row_lengths, exclusive=True), 1)
    previous = tf.tensor_scatter_nd_update(
        tf.pad(rows.indices, [[1, 0]]), row_starts, tf.fill(tf.shape(rows.lines), tf.constant(-1, tf.int64))
    )
    ascending = tf.reduce_all(rows.indices > previous[:-1])
    highest = tf.constant(tf.int64.max if max_index is None else max_index, tf.int64)
    too_high, sizes = tf.constant(grammar.index_too_high(max_index)), tf.abs(rows.values)
    all_well = [
        tf.equal(fault.cause, ""),
        ascending,
        tf.reduce_min(sizes) > 0,
        tf.reduce_max(sizes) <= _LARGEST,
        tf.reduce_max(tf.abs(rows.labels)) <= _LARGEST,
        tf.reduce_max(rows.label_counts) <= 1,
        ~tf.reduce_any(_bad_weights(rows)),
        tf.reduce_max(rows.indices) <= highest,
    ]
    return tf.cond(
        tf.reduce_all(tf.stack(all_well)),
        lambda: (rows, no_fault()),
        lambda: _mender(repeated_indices)(rows, fault, ascending, highest, too_high),
    )


@functools.cache
def _mender(repeated_indices: str) -> Callable[..., tuple[Rows, Fault]]:
    """`_mend`, traced once for training and for every way to serve."""
    dtypes = tf.int64, tf.float32, tf.int32, tf.float64, tf.int32, tf.string, tf.string, tf.int64, tf.float32
    rows = Rows(*(tf.TensorSpec([None], dtype) for dtype in dtypes))
    number, text = tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.string)
    signature = rows, Fault(number, text), tf.TensorSpec([], tf.bool), number, text
    function = tf.function(lambda *given: _mend(repeated_indices, *given), autograph=False)
    with tf.Graph().as_default():  # Or its nodes' names, and so a model's bytes, would depend on who called first.
        return function.get_concrete_function(*signature)


def _mend(
    repeated_indices: str, rows: Rows, fault: Fault, ascending: tf.Tensor, highest: tf.Tensor, too_high: tf.Tensor
) -> tuple[Rows, Fault]:
    count = tf.size(rows.lines)
    pair_rows, label_rows = segments.owners(rows.row_lengths), segments.owners(rows.label_counts)
    indices, values = tf.cond(ascending, lambda: (rows.indices, rows.values), lambda: _sort(rows, pair_rows))
    repeats = _equals_next(indices) & _equals_next(pair_rows)  # All of a run but its last.
    if repeated_indices == "sum":
        runs = tf.cumsum(tf.cast(~repeats, tf.int32), exclusive=True)
        values = tf.gather(tf.math.segment_sum(values, runs), runs)

    labelled = tf.stack([tf.cast(label_rows, tf.float64), rows.labels], axis=1)
    distinct, _, times = tf.raw_ops.UniqueWithCountsV2(x=labelled, axis=[0])
    distinct_rows, labels = tf.unstack(distinct, num=2, axis=1)
    distinct_rows = tf.cast(distinct_rows, tf.int32)

    checks = [
        (tf.abs(labels) > _LARGEST, distinct_rows, grammar.LABEL_NOT_FINITE),
        # A row of nothing but whole numbers may be a list of labels, unless some of them are the same.
        ((times > 1) & tf.equal(tf.gather(rows.row_lengths, distinct_rows), 0), distinct_rows, grammar.LOOKS_LIKE_CSV),
        (~tf.math.is_finite(values), pair_rows, grammar.NOT_FINITE),
        (_bad_weights(rows), tf.range(count), grammar.BAD_WEIGHT),
        (indices > highest, pair_rows, too_high),
    ]
    if repeated_indices == "error":
        # A row of a file with LABEL:WEIGHT has no label, and its first pair is the one out of place.
        first_pairs = tf.gather(tf.cumsum(rows.row_lengths, exclusive=True), pair_rows)
        unlabelled = tf.gather(rows.label_counts < 1, pair_rows) & tf.equal(
            indices, tf.gather(rows.indices, first_pairs)
        )
        checks.append((repeats & unlabelled, pair_rows, f"{_REPEATED}; {grammar.MAY_BE_WEIGHTED}"))
        checks.append((repeats, pair_rows, _REPEATED))
    fault = first_fault(fault, *(fault_where(bad, tf.gather(rows.lines, at), cause) for bad, at, cause in checks))

    good = tf.equal(fault.cause, "")
    kept_pairs = segments.positions(good & ~repeats & tf.not_equal(values, 0))
    count *= tf.cast(good, tf.int32)
    kept_rows, kept_labels = tf.range(count), tf.range(tf.size(labels) * tf.cast(good, tf.int32))
    return Rows(
        indices=tf.gather(indices, kept_pairs),
        values=tf.gather(values, kept_pairs),
        row_lengths=segments.occurrences(tf.gather(pair_rows, kept_pairs), count),
        labels=tf.gather(labels, kept_labels),
        label_counts=segments.occurrences(distinct_rows, count),
        qids=tf.gather(rows.qids, kept_rows),
        comments=tf.gather(rows.comments, kept_rows),
        lines=tf.gather(rows.lines, kept_rows),
        weights=tf.gather(rows.weights, kept_rows),
    ), fault


def _bad_weights(rows: Rows) -> tf.Tensor:
    return (rows.weights < 0) | (rows.weights > _LARGEST)


def _sort(rows: Rows, pair_rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Indices and values by index within each row; equal indices keep their order."""

    def stable_order(keys: tf.Tensor) -> tf.Tensor:
        return tf.math.top_k(tf.bitwise.invert(keys), tf.size(keys)).indices

    by_index = stable_order(rows.indices)
    order = tf.gather(by_index, stable_order(tf.gather(pair_rows, by_index)))
    return tf.gather(rows.indices, order), tf.gather(rows.values, order)


def _equals_next(keys: tf.Tensor) -> tf.Tensor:
    return tf.equal(keys, tf.concat([keys, tf.bitwise.invert(keys[-1:])], 0)[1:])
