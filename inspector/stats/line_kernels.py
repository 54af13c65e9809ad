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
def _added(sums: tuple[Any, Any, Any], row: Array, place: int, origin: Any) -> tuple[Any, Any, Any]:
    word = np.int32(_word(row, place))
    deviation = np.float64(word.view(np.float32)) - origin
    return sums[0] + deviation, sums[1] + deviation * deviation, max(sums[2], np.int32(word & _MAGNITUDE))


@summing_part
def _sums_of(row: Array) -> tuple[Any, Any, Any, Any]:
    origin = np.float64(np.int32(_word(row, 0)).view(np.float32))
    total, square, peak = 0.0, 0.0, np.int32(0)
    for place in range(row.size):
        total, square, peak = _added((total, square, peak), row, place, origin)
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
    bulk = bits.shape[0] // 4 * 4
    # Four rows at a time, so that the sums are loaded and stored a quarter as often.
    for number in range(0, bulk, 4):
        rows = bits[number], bits[number + 1], bits[number + 2], bits[number + 3]
        for place in range(bits.shape[1]):
            origin, sums = origins[place], (totals[place], squares[place], peaks[place])
            sums = _added(_added(sums, rows[0], place, origin), rows[1], place, origin)
            sums = _added(_added(sums, rows[2], place, origin), rows[3], place, origin)
            totals[place], squares[place], peaks[place] = sums
    for number in range(bulk, bits.shape[0]):
        for place in range(bits.shape[1]):
            sums = totals[place], squares[place], peaks[place]
            totals[place], squares[place], peaks[place] = _added(sums, bits[number], place, origins[place])
