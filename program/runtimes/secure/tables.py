"""Sparse histograms as tables of a fixed size that add up: invertible Bloom lookup tables.

See Goodrich and Mitzenmacher (2011). Each bucket is added to four cells. A cell that holds one key gives it up, and
taking that key out of its other cells frees more. So the total lists every key, and not which site had it.
"""

import itertools

import numpy as np

from program.runtimes.secure import integers

HASHES = 4
_COUNT, _CHECK, _KEY = range(3)  # A cell's columns: how many buckets, and the sums of their hashes and keys' words.


def cells_for(keys: int) -> int:
    """A size that so many distinct keys nearly always come out of."""
    return HASHES * (int(0.35 * keys) + 16)


def words_needed(keys: np.ndarray) -> int:
    """How many words of 32 bits the longest of `keys`, int64 or bytes, takes."""
    return 1 + (max(map(len, keys), default=0) + 3) // 4 if keys.dtype == object else 2


def insert(keys: np.ndarray, sums: np.ndarray, cells: int, words: int) -> list[np.ndarray]:
    """A table, as a narrow block [cells, 2 + words] and a wide one. `sums` is a wide block with a row for each key."""
    if keys.dtype == object:
        packed = b"".join(len(key).to_bytes(4, "little") + key.ljust(4 * words - 4, b"\0") for key in keys)
    else:
        packed = keys.astype("<i8").tobytes()
    parts = np.frombuffer(packed, "<u4").reshape(len(keys), words).astype(np.uint64)
    hashes = _hashes(parts, cells)
    table = [np.zeros((cells, _KEY + words), np.uint64), np.zeros((cells, sums.shape[1]), np.int64)]
    _add(table, hashes, [np.column_stack([np.ones_like(hashes), hashes, parts]), sums], np.add)
    return table


def extract(table: list[np.ndarray], of_strings: bool) -> tuple[np.ndarray, np.ndarray] | None:
    """The keys in a sum of tables, and the wide block of their sums. None if the table is too small to tell."""
    index, sums = table = [block.copy() for block in table]
    keys, totals = [index[:0, _KEY:]], [sums[:0]]
    candidates = np.arange(len(index))
    while sum(map(len, keys)) <= len(index):  # A site that lies could otherwise keep this going.
        candidates = candidates[index[candidates, _COUNT] != 0]
        cells = index[candidates]
        parts = cells[:, _KEY:] // cells[:, [_COUNT]]
        hashes = _hashes(parts, len(index))
        pure = np.flatnonzero(hashes * cells[:, _COUNT] == cells[:, _CHECK])
        pure = pure[np.unique(hashes[pure], return_index=True)[1]]
        if not pure.size:
            break
        keys.append(parts[pure])
        totals.append(integers.carried(sums[candidates[pure]]))
        candidates = np.unique(_add(table, hashes[pure], [cells[pure], totals[-1]], np.subtract))
    if index.any():
        return None
    words = np.concatenate(keys).astype("<u4")
    found = np.array([row[1:].tobytes()[: row[0]] for row in words], object) if of_strings else words.view("<i8")[:, 0]
    return found, np.concatenate(totals)


def _add(table: list[np.ndarray], hashes: np.ndarray, rows: list[np.ndarray], operation: np.ufunc) -> np.ndarray:
    """Adds or subtracts `rows` at their keys' cells, one in each quarter of the table, and returns those."""
    quarter = len(table[0]) // HASHES
    places = np.array(
        [n * quarter + (_mix(hashes + np.uint64(n)) % np.uint64(quarter)).astype(int) for n in range(HASHES)]
    )
    for block, addends in zip(table, rows, strict=True):
        for column, at in itertools.product(range(block.shape[1]), places):
            operation.at(block[:, column], at, addends[:, column])
    return places


def _hashes(parts: np.ndarray, seed: int) -> np.ndarray:
    hashes = np.full(len(parts), seed, np.uint64)
    for column in parts.T:
        hashes = _mix(_mix(hashes) ^ column)
    return hashes


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's step. It only spreads keys over cells, and protects nothing."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
