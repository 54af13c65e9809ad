"""Compiled sums along rows and columns, of the bits of float32 or BF16.

Each line is summed around its own first value, so 1000 ± 0.001 loses nothing to cancellation.
Its largest magnitude is kept as the bits of a float32, in which NaN and Inf are the largest of all.
"""

from typing import Any

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.native.compiler import kernel, part, summing_part

_MAGNITUDE = 0x7FFFFFFF


@part
def _word(bits: Array, place: int) -> Any:
    return np.int32(bits[place] << 16) if bits.itemsize == 2 else np.int32(bits[place])


@summing_part
def _sums_of(row: Array) -> tuple[Any, Any, Any, Any]:
    origin = np.float64(np.int32(_word(row, 0)).view(np.float32))
    total, square, peak = 0.0, 0.0, np.int32(0)
    for place in range(row.size):
        word = np.int32(_word(row, place))
        deviation = np.float64(word.view(np.float32)) - origin
        total += deviation
        square += deviation * deviation
        peak = max(peak, np.int32(word & _MAGNITUDE))
    return origin, total, square, peak


@kernel
def row_sums(bits: Array, origins: Array, totals: Array, squares: Array, peaks: Array) -> None:
    for number in range(bits.shape[0]):
        origins[number], totals[number], squares[number], peaks[number] = _sums_of(bits[number])


@kernel
def column_sums(bits: Array, origins: Array, totals: Array, squares: Array, peaks: Array) -> None:
    """The arrays start at zero."""
    for place in range(bits.shape[1]):
        origins[place] = np.int32(_word(bits[0], place)).view(np.float32)
    for number in range(bits.shape[0]):
        row = bits[number]
        for place in range(row.size):
            word = np.int32(_word(row, place))
            deviation = np.float64(word.view(np.float32)) - origins[place]
            totals[place] += deviation
            squares[place] += deviation * deviation
            peaks[place] = max(peaks[place], np.int32(word & _MAGNITUDE))
