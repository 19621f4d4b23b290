"""Keeps the memory of one training step for the next, on a CPU."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # These are M_TRIM_THRESHOLD and M_MMAP_MAX of malloc.h.


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system, and faulting them in again takes a quarter of a step's time."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
