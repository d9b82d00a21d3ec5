"""What this machine can do, and what this process has taken of it."""

import platform
import re
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from warmturn.backends.native import _native
from warmturn.backends.native.isa import choose_isa
from warmturn.backends.native.layout import Format

_SWEPT_BYTES = 1 << 30  # Well past any processor's cache.
_PEAK_ROUNDS = 1 << 24  # Some tens of milliseconds.


def read_bandwidth(threads: int) -> float:
    """Bytes a second that a plain vectorised sweep reads from memory: the best of five."""
    shares = np.array_split(np.ones(_SWEPT_BYTES // 4, np.int32), threads)
    seconds = []
    with ThreadPoolExecutor(threads) as readers:
        for _ in range(5):
            start = time.perf_counter()
            list(readers.map(np.max, shares))
            seconds.append(time.perf_counter() - start)
    return _SWEPT_BYTES / min(seconds)


def peak_products(format: Format, threads: int) -> float:
    """Multiplications a second with the kernels' instructions on registers: the best of five."""
    isa, rates = choose_isa(), []
    with ThreadPoolExecutor(threads) as workers:
        for _ in range(5):
            start = time.perf_counter()
            runs = [
                workers.submit(_native.multiply_at_peak, isa, format, _PEAK_ROUNDS)
                for _ in range(threads)
            ]
            rates.append(sum(run.result() for run in runs) / (time.perf_counter() - start))
    return max(rates)


def peak_memory() -> int:
    """The most bytes this process has had resident."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss begins at the peak of the program that started this one.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()
