"""Tunes glibc's allocator.

A wide model is copied several times in a round. By default each copy gets fresh pages from the kernel and returns
them, and faulting those in takes longer than the copying.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

_LARGEST_REUSED_BYTES = 32 * 2**20  # The highest threshold that glibc allows.
_MOST_IDLE_BYTES = 128 * 2**20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4

ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(_LARGEST_REUSED_BYTES), "MALLOC_TRIM_THRESHOLD_": str(_MOST_IDLE_BYTES)}


def reuse_large_buffers() -> None:
    """Does for this process what `ENVIRONMENT` does for a new one."""
    _set({_M_MMAP_THRESHOLD: _LARGEST_REUSED_BYTES, _M_TRIM_THRESHOLD: _MOST_IDLE_BYTES})


@functools.cache
def reuse_huge_buffers() -> None:
    """For a very wide model: keeps freed memory of any size, for good."""
    _set({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_TOP_PAD: 2**26})


@contextlib.contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For a very large file: slower, but what is freed goes back at once, which lowers the peak by a third."""
    _set({_M_MMAP_THRESHOLD: 2**17})
    try:
        yield
    finally:
        _set({_M_MMAP_THRESHOLD: _LARGEST_REUSED_BYTES})


def _set(options: dict[int, int]) -> None:
    for option, value in options.items():
        ctypes.CDLL(None).mallopt(option, value)
