"""How fast the benchmark's threads can read memory."""

import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.results.suites import THREADS

PROBE_BYTES = 2**30
_ROUNDS = 8


def read_bandwidth() -> float:
    """Bytes a second in the best pass over a buffer far larger than the caches. No one routine is best on every CPU."""
    torch.set_num_threads(THREADS)
    matrix = torch.from_numpy(np.ones((PROBE_BYTES // 4 // 2048, 2048), np.float32))  # NumPy asks for huge pages
    readers = (matrix.sum, lambda: matrix.sum(1), lambda: matrix @ matrix[0])
    return matrix.nbytes / min(_seconds(read) for _ in range(_ROUNDS) for read in readers)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
