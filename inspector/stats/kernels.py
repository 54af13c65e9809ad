"""Compiled loops. Importing this module loads Numba, so only large jobs do."""

from typing import Any

import numba
import numpy as np

from inspector.dtypes import Array

_BLOCK = 4096
_MAGNITUDE = 0x7FFFFFFF


@numba.njit(nogil=True, cache=True)
def count_pairs(words: Array, counts: Array) -> None:
    """Add the four 16-bit patterns of each uint64 to `counts`."""
    mask = np.uint64(0xFFFF)
    for place in range(words.size):
        word = words[place]
        counts[word & mask] += 1
        counts[(word >> np.uint64(16)) & mask] += 1
        counts[(word >> np.uint64(32)) & mask] += 1
        counts[word >> np.uint64(48)] += 1


@numba.njit(nogil=True, cache=True)
def _count_top_halves(words: Array, counts: Array) -> None:
    for place in range(words.size):
        counts[words[place] >> np.uint32(16)] += 1


@numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _shifted_sums(block: Array, shift: float) -> tuple[float, float]:
    total, squares = 0.0, 0.0
    for place in range(block.size):
        deviation = np.float64(block[place]) - shift
        total += deviation
        squares += deviation * deviation
    return total, squares


@numba.njit(nogil=True, cache=True)
def _bounds(words: Array) -> tuple[Any, Any, Any]:
    """On float32 bits as int32, since integers vectorise. Flipping the low bits of negatives puts them in order."""
    low, high, zeros = np.int32(_MAGNITUDE), np.int32(-_MAGNITUDE), np.int32(0)
    for place in range(words.size):
        word = words[place]
        ordered = np.int32(word ^ ((word >> 31) & _MAGNITUDE))
        low, high = min(low, ordered), max(high, ordered)
        zeros = np.int32(zeros + (np.int32(word & _MAGNITUDE) == 0))
    return low, high, zeros


@numba.njit(nogil=True, cache=True)
def describe(values: Array, buckets: Array) -> tuple[float, float, Any, Any, int]:
    """Of float32 values: mean, sum of squared deviations, min, max and zeros. Their top halves go to `buckets`.

    Each block is summed around its own first value, so 1000 ± 0.001 loses nothing to cancellation.
    """
    mean, deviations, zeros = 0.0, 0.0, 0
    ends = np.array([_MAGNITUDE, -_MAGNITUDE], np.int32)
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        low, high, block_zeros = _bounds(block.view(np.int32))
        ends[0], ends[1], zeros = min(ends[0], low), max(ends[1], high), zeros + block_zeros
        _count_top_halves(block.view(np.uint32), buckets)
        shift = np.float64(block[0])
        total, squares = _shifted_sums(block, shift)
        step = shift + total / block.size - mean
        share = block.size / (start + block.size)
        mean += step * share
        deviations += max(squares - total * total / block.size, 0.0) + step * step * start * share
    floats = np.where(ends < 0, ends ^ _MAGNITUDE, ends).astype(np.int32).view(np.float32)
    return mean, deviations, floats[0], floats[1], zeros
