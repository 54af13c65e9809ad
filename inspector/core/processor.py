"""What this machine's processor offers."""

import os
from functools import cache
from pathlib import Path

import numpy as np

_USUAL_PIECE, _SMALLEST_PIECE, _LARGEST_PIECE = 256 << 10, 128 << 10, 1 << 20


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A Space sees all the cores of its host, and is told its own share.
    share = os.environ.get("CPU_CORES", "").partition(".")[0]
    return min(cores, max(int(share), 1)) if share.isdecimal() else cores


def keep_freed_memory() -> None:
    """Has glibc reuse the memory of one window for the next, where it would hand it back and fault it in again.

    It keeps up to twice the largest block that was ever freed. Without this, a comparison spends half its time so.
    """
    np.empty(16 << 20, np.uint8)


@cache
def piece_bytes() -> int:
    """A power of two that fills at most half of a core's second-level cache. Only Linux says how large that is."""
    try:
        kibibytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        return _USUAL_PIECE
    return min(max(256 << kibibytes.bit_length(), _SMALLEST_PIECE), _LARGEST_PIECE)
