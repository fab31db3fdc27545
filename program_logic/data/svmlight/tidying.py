"""From numbers as written to what `Rows` promises: in range, in order, without repeats or zeros."""

import tensorflow as tf

from program_logic.data import segments
from program_logic.data.svmlight import grammar
from program_logic.data.svmlight.rows import Fault, Rows, first_fault, no_fault

_REPEATED = "an index is repeated in the row; say what that means with `repeated_indices=sum` or last"
_LARGEST = float(tf.float32.max)


def tidy(rows: Rows, fault: Fault, max_index: int | None, repeated_indices: str) -> tuple[Rows, Fault]:
    """The tidied rows; or no rows, and the earliest of `fault` and the faults found in them."""
    row_starts = tf.expand_dims(tf.cumsum(rows.row_lengths, exclusive=True), 1)
    previous = tf.tensor_scatter_nd_update(
        tf.pad(rows.indices, [[1, 0]]), row_starts, tf.fill(tf.shape(rows.lines), tf.constant(-1, tf.int64))
    )
    ascending = tf.reduce_all(rows.indices > previous[:-1])
    sizes = tf.abs(rows.values)
    all_well = [
        tf.equal(fault.cause, ""),
        ascending,
        tf.reduce_min(sizes) > 0,
        tf.reduce_max(sizes) <= _LARGEST,
        tf.reduce_max(tf.abs(rows.labels)) <= _LARGEST,
        tf.reduce_max(rows.label_counts) <= 1,
        *([] if max_index is None else [tf.reduce_max(rows.indices) <= max_index]),
    ]
    return tf.cond(
        tf.reduce_all(tf.stack(all_well)),
        lambda: (rows, no_fault()),
        lambda: _mend(rows, fault, ascending, max_index, repeated_indices),
    )


def _mend(
    rows: Rows, fault: Fault, ascending: tf.Tensor, max_index: int | None, repeated_indices: str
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
    ]
    if max_index is not None:
        checks.append((indices > max_index, pair_rows, grammar.index_too_high(max_index)))
    if repeated_indices == "error":
        checks.append((repeats, pair_rows, _REPEATED))
    fault = first_fault(fault, _earliest(checks, rows.lines))

    good = tf.equal(fault.cause, "")
    kept_pairs = tf.reshape(tf.where(good & ~repeats & tf.not_equal(values, 0)), [-1])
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
    ), fault


def _earliest(checks: list[tuple[tf.Tensor, tf.Tensor, str]], lines: tf.Tensor) -> Fault:
    """The first row that fails any check; a check is (which elements fail, the row of each, the cause)."""
    past_the_end = tf.size(lines)
    firsts = tf.stack([past_the_end, *(tf.reduce_min(tf.gather(rows, tf.where(bad))) for bad, rows, _ in checks)])
    causes = tf.constant(["", *(cause for _, _, cause in checks)])
    return Fault(tf.gather(tf.pad(lines, [[0, 1]]), tf.reduce_min(firsts)), tf.gather(causes, tf.argmin(firsts)))


def _sort(rows: Rows, pair_rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Indices and values by index within each row; equal indices keep their order."""

    def stable_order(keys: tf.Tensor) -> tf.Tensor:
        return tf.math.top_k(tf.bitwise.invert(keys), tf.size(keys)).indices

    by_index = stable_order(rows.indices)
    order = tf.gather(by_index, stable_order(tf.gather(pair_rows, by_index)))
    return tf.gather(rows.indices, order), tf.gather(rows.values, order)


def _equals_next(keys: tf.Tensor) -> tf.Tensor:
    return tf.equal(keys, tf.concat([keys, tf.bitwise.invert(keys[-1:])], 0)[1:])
