"""Numbers as blocks of whole numbers whose sums wrap around, so that a uniform mask hides them entirely.

A *narrow* block is uint64, and adds modulo 2**64. A *wide* block is int64[count, limbs]: each row is one number, in
digits of 32 bits from the lowest up, and adds modulo 2**(32 * limbs). Wide numbers hold any float64 exactly.
"""

import itertools
from typing import NamedTuple

import numpy as np

LIMBS = 70  # Limb `k` counts units of 2**(32 * k - _POINT). These reach from below the least float64 to past any sum.
_POINT = 32 * 36
_DIGIT = 2**32 - 1


class Digits(NamedTuple):
    """Floats as three signed digits each: `digits[j, i]` is value `i`'s limb `first[i] + j`."""

    first: np.ndarray
    digits: np.ndarray

    def limbs_used(self) -> np.ndarray:
        """bool[LIMBS]"""
        used = np.zeros(LIMBS, bool)
        for offset, digits in enumerate(self.digits):
            used[self.first[digits != 0] + offset] = True
        return used

    def block(self, low: int, high: int) -> np.ndarray | None:
        """The limbs from `low` up to `high`. None unless they hold every value, and leave the top one for carries."""
        used = np.flatnonzero(self.limbs_used())
        if used.size and not (low <= used[0] and used[-1] < high - 1):
            return None
        block = np.zeros((len(self.first), high - low), np.int64)
        for offset, digits in enumerate(self.digits):
            rows = np.flatnonzero(digits)
            block[rows, self.first[rows] + offset - low] = digits[rows]
        return block


def to_digits(values: np.ndarray) -> Digits:
    """`values`, float64[count], exactly. One that is not finite counts as 0."""
    fraction, exponent = np.frexp(np.where(np.isfinite(values), values, 0))
    mantissa = np.ldexp(np.abs(fraction), 53).astype(np.int64)
    first, shift = np.divmod(exponent.astype(np.int64) - 53 + _POINT, 32)
    low, high = (mantissa & _DIGIT) << shift, (mantissa >> 32) << shift
    digits = np.stack([low & _DIGIT, (low >> 32) + (high & _DIGIT), high >> 32])
    return Digits(first, digits * np.sign(fraction).astype(np.int64))


def carried(block: np.ndarray) -> np.ndarray:
    """The same wide numbers with every digit in [0, 2**32). Sent any other way, digits would tell of each addend."""
    limbs = block.T.copy()
    for lower, upper in itertools.pairwise(limbs):
        upper += lower >> 32
    return (limbs & _DIGIT).T


def to_floats(block: np.ndarray, low: int) -> np.ndarray:
    """float64[count]: the numbers of a wide block that begins at limb `low`, to within a unit in the last place."""
    if not block.size:
        return np.zeros(len(block))
    signs = np.where(carried(block)[:, -1] >> 31, -1, 1)
    total = np.zeros(len(block))
    with np.errstate(over="ignore"):
        for limb, digits in enumerate(carried(block * signs[:, np.newaxis]).T, low):
            total += np.ldexp(digits.astype(np.float64), 32 * limb - _POINT)
    return total * signs


def window(used: np.ndarray) -> tuple[int, int]:
    """The `low` and `high` for values that use these limbs, bool[LIMBS]."""
    limbs = np.flatnonzero(used)
    return (int(limbs[0]), int(limbs[-1]) + 2) if limbs.size else (0, 0)


def on_wire(block: np.ndarray) -> np.ndarray:
    return block if block.dtype == np.uint64 else carried(block).astype(np.uint32)
