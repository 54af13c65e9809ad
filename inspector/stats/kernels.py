"""The compiled loops of statistics."""

from typing import Any

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.native.compiler import kernel, part, summing_part
from inspector.core.native.lanes import convert, filled, largest, load, multiply_add, smallest, total

_BLOCK, _RUN = 4096, 128


@kernel
def count_pairs(words: Array, counts: Array) -> None:
    """Add the four 16-bit patterns of each uint64 to `counts`."""
    mask = np.uint64(0xFFFF)
    for place in range(words.size):
        word = words[place]
        counts[word & mask] += 1
        counts[(word >> np.uint64(16)) & mask] += 1
        counts[(word >> np.uint64(32)) & mask] += 1
        counts[word >> np.uint64(48)] += 1


@kernel
def add_margins(pairs: Array, counts: Array) -> None:
    """Adds the sums of both the rows and the columns."""
    for row in range(len(pairs)):
        across = np.uint32(0)
        for column in range(len(counts)):
            across = np.uint32(across + pairs[row, column])
            counts[column] += pairs[row, column]
        counts[row] += across


@part
def _describe_block(block: Array, buckets: Array, shift: float) -> tuple[Any, Any, Any]:
    """The summed powers of the deviations from `shift`, and the bounds.

    Counting keeps the processor's integer units busy and the sums its vector units, so one loop does both.
    """
    words, bulk = block.view(np.uint32), block.size // 8 * 8
    pairs = block[:bulk].view(np.uint64)
    first = second = third = fourth = filled(0.0, 8)
    lows = highs = filled(block[0], 8)
    for start in range(0, bulk, 8):
        values = load(block, start, 8)
        lows, highs = min(lows, values), max(highs, values)
        deviation = convert(values, np.float64) - shift
        square = deviation * deviation
        first, second = first + deviation, second + square
        third, fourth = multiply_add(square, deviation, third), multiply_add(square, square, fourth)
        for place in range(4):
            pair = pairs[np.uint64((start >> 1) + place)]
            buckets[np.uint32(pair) >> np.uint32(16)] += 1
            buckets[pair >> np.uint64(48)] += 1
    powers, low, high = (total(first), total(second), total(third), total(fourth)), smallest(lows), largest(highs)
    for place in range(bulk, block.size):
        buckets[words[place] >> np.uint32(16)] += 1
        off, low, high = block[place] - shift, min(low, block[place]), max(high, block[place])
        powers = powers[0] + off, powers[1] + off * off, powers[2] + off * off * off, powers[3] + off * off * off * off
    return powers, low, high


@part
def _zeros(block: Array) -> Any:
    zeros = np.int32(0)
    for place in range(block.size):
        zeros = np.int32(zeros + (block[place] == 0))
    return zeros


@kernel
def describe(values: Array, buckets: Array, figures: Array) -> None:
    """Takes more float32 values into `figures`, and counts their top halves in `buckets`.

    The figures are the count, the mean, the summed squares, cubes and fourth powers of the deviations from it, the
    least, the greatest, and the zeros. The mean is NaN or infinite if any value is.
    Each block is summed around its own first value, so 1000 ± 0.001 loses nothing to cancellation.
    """
    for start in range(0, values.size, _BLOCK):
        block, count, next_to_zero = values[start : start + _BLOCK], figures[0], buckets[0] + buckets[0x8000]
        shift = np.float64(block[0])
        own, low, high = _describe_block(block, buckets, shift)
        mean = figures[1] + (shift + own[0] / block.size - figures[1]) * (block.size / (count + block.size))
        old = _moved((0.0, figures[2], figures[3], figures[4]), count, figures[1] - mean)
        new = _moved(own, block.size, shift - mean)
        figures[0], figures[1] = count + block.size, mean
        figures[2], figures[3], figures[4] = old[0] + max(new[0], 0.0), old[1] + new[1], old[2] + new[2]
        figures[5], figures[6] = min(figures[5], low), max(figures[6], high)
        if buckets[0] + buckets[0x8000] != next_to_zero:
            figures[7] += _zeros(block)


@part
def _moved(powers: tuple[float, float, float, float], count: float, step: float) -> tuple[float, float, float]:
    """From the summed first to fourth powers of `count` numbers, the second to fourth once `step` is added to each."""
    first, second, third, fourth = powers
    return (
        second + step * (2 * first + step * count),
        third + step * (3 * second + step * (3 * first + step * count)),
        fourth + step * (4 * third + step * (6 * second + step * (4 * first + step * count))),
    )


@part
def _largest(words: Array, mask: int) -> Any:
    kind = words.dtype.type
    peak, narrow_mask = kind(0), kind(mask)
    for place in range(words.size):
        peak = max(peak, kind(words[place] & narrow_mask))
    return peak


@part
def _largest_and_raise(words: Array, mask: int, columns: Array) -> Any:
    kind = words.dtype.type
    peak, narrow_mask = kind(0), kind(mask)
    for place in range(words.size):
        size = kind(words[place] & narrow_mask)
        peak, columns[place] = max(peak, size), max(columns[place], size)
    return peak


@kernel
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


@kernel
def in_use(counts: Array, codes: Array, values: Array, used: Array, weights: Array) -> int:
    """Gathers those of a float type's sorted `values` whose `codes` were counted, and returns their number."""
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
    return found


@kernel
def count_distinct(words: Array, table: Array, distinct: int) -> int:
    """Into a hash table of 65,536 rows, each a word and its count. Returns the number of `distinct` words so far.

    Gives up with -1 when it is half full, or on words that were chosen to collide.
    """
    collisions = 0
    for place in range(words.size):
        word = words[place]
        slot = np.uint32(word * np.uint32(0x9E3779B1)) >> np.uint32(16)
        while table[slot, 0] != word and table[slot, 1] != 0:
            slot = (slot + np.uint32(1)) & np.uint32(0xFFFF)
            collisions += 1
            if collisions > 2 * words.size:
                return -1
        if table[slot, 1] == 0:
            table[slot, 0] = word
            distinct += 1
            if distinct > 1 << 15:
                return -1
        table[slot, 1] += 1
    return distinct


@summing_part
def _power_sums(values: Array, weights: Array, shift: float) -> tuple[float, float, float, float]:
    firsts, squares, cubes, fourths = 0.0, 0.0, 0.0, 0.0
    for place in range(values.size):
        deviation = np.float64(values[place]) - shift
        weighted = deviation * weights[place] if weights.size else deviation
        firsts += weighted
        square = weighted * deviation
        squares += square
        cubes += square * deviation
        fourths += square * (deviation * deviation)
    return firsts, squares, cubes, fourths


@part
def _places_below(values: Array, edge: float) -> int:
    low, high = 0, values.size
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if values[middle] < edge else (low, middle)
    return low


@kernel
def digest(values: Array, weights: Array, before: Array, ranks: Array, edges: Array, sums: Array, out: Array) -> int:
    """Of sorted float32 values, each once if there are no `weights`. Returns the number of distinct ones.

    `sums` takes the mean, and the summed second to fourth powers of the deviations. `out` takes the values at the
    `ranks`, then how many lie below each edge, and last the number of zeros. `before` is room for adding up weights.
    """
    before[0] = 0
    for place in range(weights.size):
        before[place + 1] = before[place] + weights[place]
    count = before[weights.size] if weights.size else values.size
    for number in range(ranks.size):
        out[number] = values[_places_below(before, ranks[number] + 1) - 1 if weights.size else ranks[number]]
    for number in range(edges.size):
        out[ranks.size + number] = _count_below(values, before, edges[number])
    out[-1] = _count_below(values, before, 1e-300) - _count_below(values, before, 0.0)
    shift = 0.0 if values[0] < 0 < values[-1] else out[ranks.size // 2]
    sums[0] = shift + _power_sums(values, weights, shift)[0] / count
    _, sums[1], sums[2], sums[3] = _power_sums(values, weights, sums[0])
    unique, later = 1, values[1:]
    for place in range(later.size):
        unique += later[place] != values[place]
    return unique


@part
def _count_below(values: Array, before: Array, edge: float) -> Any:
    place = _places_below(values, edge)
    return before[place] if before.size > 1 else place
