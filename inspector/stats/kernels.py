"""Compiled loops. Importing this module loads Numba, so only large jobs do."""

import numba
import numpy as np

from inspector.dtypes import Array

_BLOCK = 2048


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
def count_top_halves(words: Array, counts: Array) -> None:
    """Add the top 16 bits of each uint32 to `counts`."""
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
def moments(values: Array) -> tuple[float, float]:
    """The mean and the sum of squared deviations of finite float32 values, in float64.

    Each block is summed around its own first value, so 1000 ± 0.001 loses nothing to cancellation.
    """
    mean, deviations = 0.0, 0.0
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        shift = np.float64(block[0])
        total, squares = _shifted_sums(block, shift)
        step = shift + total / block.size - mean
        share = block.size / (start + block.size)
        mean += step * share
        deviations += max(squares - total * total / block.size, 0.0) + step * step * start * share
    return mean, deviations
