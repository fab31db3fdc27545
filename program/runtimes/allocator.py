"""Makes glibc reuse large buffers.

A wide model is copied several times on its way to a worker and back. By default each copy gets fresh pages from the
kernel and returns them, and faulting those in takes longer than the copying.
"""

import ctypes

_LARGEST_REUSED_BYTES = 32 * 2**20  # The most that glibc allows.
_MOST_IDLE_BYTES = 128 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(_LARGEST_REUSED_BYTES), "MALLOC_TRIM_THRESHOLD_": str(_MOST_IDLE_BYTES)}


def reuse_large_buffers() -> None:
    """Does for this process what `ENVIRONMENT` does for a new one."""
    glibc = ctypes.CDLL(None)
    glibc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
    glibc.mallopt(_M_TRIM_THRESHOLD, _MOST_IDLE_BYTES)
