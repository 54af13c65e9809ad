"""The compiled loops of a comparison. A uint16 holds the bits of a bfloat16, which are the top half of a float32."""

from typing import Any

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.native.compiler import kernel, part
from inspector.core.native.lanes import convert, filled, largest, load, multiply_add, store, total, viewed

_MAGNITUDE = 0x7FFFFFFF


@part
def _widened(value: Any) -> Any:
    if isinstance(value, np.uint16):
        return np.uint32(np.uint32(value) << np.uint32(16)).view(np.float32)
    return value


@part
def _eight(row: Array, start: int) -> Any:
    if isinstance(row[start], np.uint16):
        return viewed(convert(load(row, start, 8), np.uint32) << 16, np.float32)
    return load(row, start, 8)


@part
def _add_products(first: Array, second: Array, bulk: int, out: Array) -> None:
    squares = b_squares = products = shift = errors = filled(0.0, 8)
    for start in range(0, bulk, 8):
        x, y = convert(_eight(first, start), np.float64), convert(_eight(second, start), np.float64)
        step = y - x
        squares, b_squares = multiply_add(x, x, squares), multiply_add(y, y, b_squares)
        products, shift, errors = multiply_add(x, y, products), shift + step, multiply_add(step, step, errors)
    out[0], out[1], out[2] = total(squares), total(b_squares), total(products)
    out[3], out[4] = total(shift), total(errors)


@part
def _size(values: Any) -> Any:
    return viewed(viewed(values, np.int64) & 0x7FFFFFFFFFFFFFFF, np.float64)


@part
def _add_counts(first: Array, second: Array, bulk: int, slack: tuple[float, float], out: Array) -> None:
    """Apart from the products, because one loop for both runs out of registers."""
    changed = zeros = filled(np.int32(0), 8)
    beyond, widest = filled(0, 8), filled(0.0, 8)
    for start in range(0, bulk, 8):
        x, y = _eight(first, start), _eight(second, start)
        changed, zeros = changed + convert(x != y, np.int32), zeros + convert(y == 0, np.int32)
        wide = convert(x, np.float64)
        size = _size(convert(y, np.float64) - wide)
        beyond, widest = beyond + convert(size > _size(wide) * slack[0] + slack[1], np.int64), max(widest, size)
    out[5], out[6], out[7], out[8] = total(changed), total(beyond), total(zeros), largest(widest)


@kernel
def row_sums(a: Array, b: Array, relative: float, absolute: float, table: Array) -> None:
    """For each row of two float32 or bfloat16 matrices, in float64, the columns that `measure` names."""
    bulk = a.shape[1] // 8 * 8
    for row in range(a.shape[0]):
        first, second, out = a[row], b[row], table[row]
        _add_products(first, second, bulk, out)
        _add_counts(first, second, bulk, (relative, absolute), out)
        for column in range(bulk, first.size):
            x, y = np.float64(_widened(first[column])), np.float64(_widened(second[column]))
            step = y - x
            is_beyond = abs(step) > relative * abs(x) + absolute
            terms = x * x, y * y, x * y, step, step * step, 1.0 * (step != 0), 1.0 * is_beyond, 1.0 * (y == 0)
            for place in range(len(terms)):
                out[place] += terms[place]
            out[8] = max(out[8], abs(step))


@part
def _peak(bits: Array, start: int, length: int) -> Any:
    """As bits, in which NaN is the largest of all."""
    peaks = filled(np.int32(0), 16)
    for place in range(start, start + length, 16):
        peaks = max(peaks, load(bits, place, 16) & _MAGNITUDE)
    return largest(peaks)


@part
def _times(share: float, bits: Any) -> Any:
    return np.float32(np.float32(share) * np.int32(bits).view(np.float32)).view(np.int32)


@kernel
def block_steps(bits: Array, block: int, run: int, step: float, shared: float, least: float, out: Array) -> None:
    """One for each run, as `steps.Grain` describes them, from and to the bits of flat float32 values."""
    least_bits, runs = np.float32(least).view(np.int32), block // run
    for first in range(0, out.size, runs):
        block_peak = np.int32(0)
        for place in range(first, first + runs):
            out[place] = peak = _peak(bits, place * run, run)
            block_peak = max(block_peak, peak)
        floor = _times(shared, block_peak) if runs > 1 else np.int32(0)
        for place in range(first, first + runs):
            out[place] = max(_times(step, max(out[place], floor)), least_bits)


@part
def _spread(runs: Array, out: Array) -> Array:
    """A step for each value. A run is a multiple of sixteen values, or one."""
    if runs.size == out.size:
        return runs
    length = out.size // runs.size
    for run in range(runs.size):
        for place in range(run * length, (run + 1) * length, 16):
            store(out, place, filled(runs[run], 16))
    return out


@kernel
def sift(x: Array, y: Array, grid: Array, terms: Array, off: Array, by_row: Array, by_column: Array) -> int:
    """As `sieve.sift`. `terms` are the slack, the reach, the floor, and room for a row. Returns the ceiling's bits."""
    slack, reach, floor, ceiling = terms[0], terms[1], terms[2], np.int32(0)
    for row in range(x.shape[0]):
        first, second, flags, visible = x[row], y[row], off[row], np.int32(0)
        steps = _spread(grid[row], terms[3:])
        for column in range(first.size):
            original, rounded = _widened(first[column]), second[column]
            near = reach * (abs(original) * slack + steps[column]) + floor
            flags[column] = abs(rounded - original) > near
            is_visible = np.int32(abs(original) > near)
            visible, by_column[column] = np.int32(visible + is_visible), by_column[column] + is_visible
            ceiling = max(ceiling, np.int32(np.float32(rounded).view(np.int32) & _MAGNITUDE))
        by_row[row] = visible
    return int(ceiling)
