"""O(nnz) NumPy/SciPy client, shared by numpy_loop.py and flower_sim.py.

Its own module so that the cache survives between messages in a Ray actor.
"""

import functools

import numpy as np
from common import BATCH, read

# Private SciPy kernels: they accumulate in place and skip the Python dispatch of `@`.
from scipy.sparse._sparsetools import csc_matvec, csr_matvec
from scipy.special import expit


def compact(path, dim):
    """The client as CSR over only the columns it uses, with the bias as column `dim`."""
    x, y = read(path, dim)
    cols, idx = np.unique(np.insert(x.indices, x.indptr[1:], dim), return_inverse=True)
    ptr = (x.indptr + np.arange(len(y) + 1)).astype(np.int32)
    return cols.astype(np.intp), ptr, idx.astype(np.int32), np.insert(x.data, x.indptr[1:], 1), y


@functools.cache
def load(path, dim):
    cols, ptr, idx, val, y = compact(path, dim)
    batches = [(ptr[s : s + BATCH + 1], y[s : s + BATCH]) for s in range(0, len(y), BATCH)]
    return cols, idx, val, batches, len(y)


def train(client, model, lr):
    """One epoch. Returns (columns, delta on those columns, rows)."""
    cols, idx, val, batches, n = client
    start = model.take(cols)
    w, width = start.copy(), len(cols)
    for ptr, y in batches:
        m = len(y)
        z = np.zeros(m, np.float32)
        csr_matvec(m, width, ptr, idx, val, w, z)
        expit(z, z)
        z -= y
        z *= -lr / m
        csc_matvec(width, m, ptr, idx, val, z, w)
    w -= start
    return cols, w, n


def aggregate(model, updates):
    """Adds the example-weighted mean of the sparse deltas to `model` in place."""
    total = sum(n for _, _, n in updates)
    for cols, delta, n in updates:
        np.add.at(model, cols, delta * np.float32(n / total))
