"""Faults in data as values, so that a graph can report a bad file and go on to the next."""

import functools
from typing import NamedTuple

import tensorflow as tf

from program_logic import errors


class Fault(NamedTuple):
    """Where and why a file cannot be read. The cause quotes none of the file."""

    line: tf.Tensor  # int64[]; 0 means the file as a whole.
    cause: tf.Tensor  # string[]; "" means that there is no fault.


def no_fault() -> Fault:
    return Fault(tf.constant(0, tf.int64), tf.constant(""))


def fault_where(bad: tf.Tensor, lines: tf.Tensor, cause: str | tf.Tensor | list[str]) -> Fault:
    """The fault of the first element that `bad` marks, if any.

    Args:
      bad: bool[n], or bool[n, causes] if `cause` is a list.
      lines: int64[n], the line of each element.
      cause: What is wrong, or a cause for each column of `bad`.
    """
    causes = cause if isinstance(cause, list) else [cause]
    row, column = tf.unstack(tf.where(tf.reshape(bad, [-1, len(causes)]))[:1], num=2, axis=1)
    # Reducing one element or none gives that element, or the 0 and "" that mean no fault.
    return Fault(tf.reduce_sum(tf.gather(lines, row)), tf.strings.reduce_join(tf.gather(causes, column)))


def first_fault(*faults: Fault) -> Fault:
    """The fault on the earliest line, if there is any; of several on that line, the one given first."""

    def earlier(one: Fault, other: Fault) -> Fault:
        other_wins = tf.not_equal(other.cause, "") & (tf.equal(one.cause, "") | tf.less(other.line, one.line))
        return Fault(tf.where(other_wins, other.line, one.line), tf.where(other_wins, other.cause, one.cause))

    return functools.reduce(earlier, faults) if faults else no_fault()


def describe_fault(path: tf.Tensor | str, fault: Fault) -> tf.Tensor:
    """`PATH:LINE: cause`, or `PATH: cause` for the file as a whole; elementwise."""
    line = tf.where(tf.greater(fault.line, 0), ":" + tf.strings.as_string(fault.line), "")
    return tf.strings.join([path, line, ": ", fault.cause])


def assert_no_fault(path: tf.Tensor | str, fault: Fault) -> tf.Operation:
    """Fails with the first of one or many faults, marked so that `errors.data_error_in` finds it."""
    bad = tf.reshape(tf.not_equal(fault.cause, ""), [-1])
    text = tf.reshape(describe_fault(path, fault), [-1])
    first = tf.strings.reduce_join(tf.gather(text, tf.where(bad)[:1]))
    message = tf.strings.join([errors.FAULT_START, first, errors.FAULT_END])
    # The bare op: `tf.debugging.Assert` wraps it in a conditional, which is slow to trace.
    return tf.raw_ops.Assert(condition=tf.logical_not(tf.reduce_any(bad)), data=[message])
