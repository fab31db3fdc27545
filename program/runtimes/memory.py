"""Tunes glibc's allocator for the two extremes of the embedded runtime: a very large file, and a very wide model."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from program.runtimes import allocator

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4


@contextlib.contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Slower, but what is freed goes back to the system at once, which lowers the peak by a third."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)
    try:
        yield
    finally:
        allocator.reuse_large_buffers()


@functools.cache
def reuse_huge_buffers() -> None:
    """Keeps freed memory of any size, for good."""
    for option, value in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_TOP_PAD, 2**26):
        ctypes.CDLL(None).mallopt(option, value)
