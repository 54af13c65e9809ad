"""What this machine's processor offers."""

import os
from functools import cache
from pathlib import Path

import numpy as np

MOST_READERS = 8
_SMALLEST_PIECE, _USUAL_PIECE, _LARGEST_PIECE = 512 << 10, 1 << 20, 2 << 20


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A Space sees all the cores of its host, and is told its own share.
    share = os.environ.get("CPU_CORES", "").partition(".")[0]
    return min(cores, max(int(share), 1)) if share.isdecimal() else cores


def keep_freed_memory(workers: int) -> None:
    """Has glibc reuse the memory of one window for the next, where it would hand it back and fault it in again.

    It keeps up to twice the largest block that was ever freed. Without this, a comparison spends half its time so.
    """
    if workers <= usable_cores():  # A network's many threads would each keep their own.
        np.empty(16 << 20, np.uint8)


@cache
def piece_bytes() -> int:
    """A power of two, of which all cores together fill a quarter of the last cache. Only Linux says how large that is.

    Pieces that fit the second-level cache are read no faster, and cost more in Python.
    """
    caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    try:
        largest = max(int(each.read_text().strip().removesuffix("K")) << 10 for each in caches)
    except (OSError, ValueError):
        return _USUAL_PIECE
    share = largest // 4 // min(usable_cores(), MOST_READERS)
    return min(max(1 << share.bit_length() >> 1, _SMALLEST_PIECE), _LARGEST_PIECE)
