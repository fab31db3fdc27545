"""The first word of the lines that `predict` scores. It is not used, but must not be taken for a feature."""

import itertools
import re
from collections.abc import Sequence

import tensorflow as tf

from program_logic.data.svmlight import grammar

_WORD = r'[^\s:#"\x00-\x1f%s]+'
# An id or a placeholder. Without a pair after it, one with a separator is more likely a line of CSV.
_ID = rf"^\s*(?:{_WORD % ''}(\s+(?:\d+|qid|cost|sid):)|{_WORD % ',;|'}(\s*(?:#|$)))"
_LABEL_AND_WEIGHT = rf"^\s*{_WORD % ''}:{grammar.NUMBER}"
_PAIR = re.compile(rf"(?:^|\s)({grammar.NUMBER}):({grammar.NUMBER})".encode())
_SAMPLE_LINES = 200


def neutralise(lines: tf.Tensor, weighted: tf.Tensor) -> tf.Tensor:
    """`lines`, string[n], with the label 0 in place of any label, id or `?`, and of `LABEL:WEIGHT` if `weighted`."""

    def replace(text: tf.Tensor, pattern: str, new: str) -> tf.Tensor:
        return tf.strings.regex_replace(text, pattern, new, replace_global=False)

    lines = tf.cond(weighted, lambda: replace(lines, _LABEL_AND_WEIGHT, "0"), lambda: lines)
    return replace(replace(lines, _ID, r"0\1\2"), rf"^{grammar.SPACE}*(\d+:)", r"0 \1")


def begins_with_weights(lines: Sequence[bytes], labels: Sequence[float]) -> bool | None:
    """Whether the lines plainly begin with `LABEL:WEIGHT`, or plainly with a feature. None if neither is plain.

    Args:
      lines: The first rows of a file.
      labels: The model's classes, if it has any.
    """
    texts = [line.partition(b"#")[0].removeprefix(b"\xef\xbb\xbf").strip() for line in lines[:_SAMPLE_LINES]]
    rows = [[(float(key), float(value)) for key, value in _PAIR.findall(text)] for text in texts if _PAIR.match(text)]
    if not rows:
        return None
    firsts, weights = {row[0][0] for row in rows}, {row[0][1] for row in rows}
    if min(weights) < 0 or (labels and not firsts <= set(labels)):
        return False
    if not all(one[0] < other[0] for row in rows for one, other in itertools.pairwise(row[1:])):
        return None  # Indices come in any order, so that of the first says nothing.
    seconds = [(row[0][0], row[1][0]) for row in rows if len(row) > 1]
    if any(first >= second for first, second in seconds) or not all(n >= 0 and n.is_integer() for n in firsts):
        return True
    # Low indices that never occur together are labels, unless they are all 1, as the columns of a category are.
    if labels and len(firsts) > 1 and weights != {1} and not any(second in labels for _, second in seconds):
        return True
    return None if labels and (len(firsts) > 1 or len(rows) < 10) else False
