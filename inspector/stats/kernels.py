"""Compiled loops. Importing this module loads Numba, so only large jobs do."""

from typing import Any

import numba
import numpy as np

from inspector.core.dtypes import Array

_BLOCK, _RUN = 4096, 128
_MAGNITUDE = 0x7FFFFFFF

_Sums = tuple[float, float, float, float]
"""The mean, and the summed squares, cubes and fourth powers of the deviations from it."""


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
def _float_at(ordered: int) -> Any:
    return np.int32(ordered ^ _MAGNITUDE if ordered < 0 else ordered).view(np.float32)


@numba.njit(nogil=True, cache=True)
def describe(values: Array, buckets: Array) -> tuple[_Sums, Any, Any, int]:
    """Of float32 values: their sums, min, max and zeros. Their top halves go to `buckets`.

    Each block is summed around its own first value, so 1000 ± 0.001 loses nothing to cancellation.
    """
    sums, zeros = (0.0, 0.0, 0.0, 0.0), 0
    lowest, highest = _MAGNITUDE, -_MAGNITUDE
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        low, high, block_zeros = _bounds(block.view(np.int32))
        lowest, highest, zeros = min(lowest, low), max(highest, high), zeros + block_zeros
        _count_top_halves(block.view(np.uint32), buckets)
        shift = np.float64(block[0])
        own = _power_sums(block, None, shift)
        mean = sums[0] + (shift + own[0] / block.size - sums[0]) * (block.size / (start + block.size))
        old = _moved((0.0, sums[1], sums[2], sums[3]), start, sums[0] - mean)
        new = _moved(own, block.size, shift - mean)
        sums = (mean, old[0] + max(new[0], 0.0), old[1] + new[1], old[2] + new[2])
    return sums, _float_at(lowest), _float_at(highest), zeros


@numba.njit(nogil=True, cache=True)
def _moved(powers: tuple[float, float, float, float], count: int, step: float) -> tuple[float, float, float]:
    """From the summed first to fourth powers of `count` numbers, the second to fourth once `step` is added to each."""
    first, second, third, fourth = powers
    return (
        second + step * (2 * first + step * count),
        third + step * (3 * second + step * (3 * first + step * count)),
        fourth + step * (4 * third + step * (6 * second + step * (4 * first + step * count))),
    )


@numba.njit(nogil=True, cache=True)
def _largest(words: Array, mask: int) -> Any:
    kind = words.dtype.type
    largest, narrow_mask = kind(0), kind(mask)
    for place in range(words.size):
        largest = max(largest, kind(words[place] & narrow_mask))
    return largest


@numba.njit(nogil=True, cache=True)
def _largest_and_raise(words: Array, mask: int, columns: Array) -> Any:
    kind = words.dtype.type
    largest, narrow_mask = kind(0), kind(mask)
    for place in range(words.size):
        size = kind(words[place] & narrow_mask)
        largest, columns[place] = max(largest, size), max(columns[place], size)
    return largest


@numba.njit(nogil=True, cache=True)
def line_peaks(bits: Array, mask: int, out: Array, columns: Array) -> int:
    """The largest of each row under `mask` goes to `out`. Returns the first flat position of the largest of all.

    Each row of the zeroed `columns`, if it has any, takes the largest in each column of an equal share of the rows.
    """
    best, share = 0, bits.shape[0] // max(columns.shape[0], 1)
    for row in range(bits.shape[0]):
        if columns.size:
            out[row] = _largest_and_raise(bits[row], mask, columns[row // share])
        else:
            out[row] = _largest(bits[row], mask)
        best = row if out[row] > out[best] else best
    column = 0
    while bits[best, column] & mask != out[best]:
        column += 1
    return best * int(bits.shape[1]) + column


@numba.njit(nogil=True, cache=True)
def in_use(counts: Array, codes: Array, values: Array) -> tuple[Array, Array]:
    """Those of a float type's sorted `values` whose `codes` were counted, and their counts."""
    used, weights = np.empty(codes.size, np.float32), np.empty(codes.size, np.int64)
    found = 0
    for start in range(0, codes.size, _RUN):
        stop = min(start + _RUN, codes.size)
        first, last = np.int64(codes[start]), np.int64(codes[stop - 1])
        # Floats of one sign are in the order of their codes, and most such runs are unused.
        if abs(last - first) == _RUN - 1 and _largest(counts[min(first, last) : max(first, last) + 1], -1) == 0:
            continue
        for place in range(start, stop):
            count = counts[codes[place]]
            if count != 0:
                used[found] = values[place]
                weights[found] = count
                found += 1
    return used[:found], weights[:found]


@numba.njit(nogil=True, cache=True)
def count_distinct(words: Array, table: Array) -> bool:
    """Into a zeroed hash table of 65,536 rows, each a word and its count.

    Gives up when that is half full, or on words that were chosen to collide.
    """
    distinct, collisions = 0, 0
    for place in range(words.size):
        word = words[place]
        slot = np.uint32(word * np.uint32(0x9E3779B1)) >> np.uint32(16)
        while table[slot, 0] != word and table[slot, 1] != 0:
            slot = (slot + np.uint32(1)) & np.uint32(0xFFFF)
            collisions += 1
            if collisions > 2 * words.size:
                return False
        if table[slot, 1] == 0:
            table[slot, 0] = word
            distinct += 1
            if distinct > 1 << 15:
                return False
        table[slot, 1] += 1
    return True


@numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _power_sums(values: Array, weights: Array | None, shift: float) -> tuple[float, float, float, float]:
    total, squares, cubes, fourths = 0.0, 0.0, 0.0, 0.0
    for place in range(values.size):
        deviation = np.float64(values[place]) - shift
        weighted = deviation if weights is None else deviation * weights[place]
        total += weighted
        square = weighted * deviation
        squares += square
        cubes += square * deviation
        fourths += square * (deviation * deviation)
    return total, squares, cubes, fourths


@numba.njit(nogil=True, cache=True)
def _places_below(values: Array, edge: float) -> int:
    low, high = 0, values.size
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if values[middle] < edge else (low, middle)
    return low


@numba.njit(nogil=True, cache=True)
def digest(
    values: Array, weights: Array | None, count: int, ranks: Array, edges: Array
) -> tuple[_Sums, int, int, Array, Array]:
    """Of sorted float32 values: their sums, and the rest of `ordered._digest`."""
    before = np.zeros(1 if weights is None else values.size + 1, np.int64)
    if weights is not None:
        for place in range(values.size):
            before[place + 1] = before[place] + weights[place]
    # The last two edges enclose zero and no other float32.
    below = np.empty(edges.size + 2, np.int64)
    for number in range(below.size):
        place = _places_below(values, edges[number] if number < edges.size else (number - edges.size) * 1e-300)
        below[number] = place if weights is None else before[place]
    at_ranks = np.empty(ranks.size)
    for number, rank in enumerate(ranks):
        at_ranks[number] = values[rank if weights is None else _places_below(before, rank + 1) - 1]
    unique, later = 1, values[1:]
    for place in range(later.size):
        unique += later[place] != values[place]
    shift = 0.0 if values[0] < 0 < values[-1] else at_ranks[ranks.size // 2]
    mean = shift + _power_sums(values, weights, shift)[0] / count
    _, squares, cubes, fourths = _power_sums(values, weights, mean)
    return (mean, squares, cubes, fourths), below[-1] - below[-2], unique, at_ranks, below[:-2]
