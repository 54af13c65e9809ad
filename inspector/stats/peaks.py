"""The largest magnitude in each row and column of a chunk of floats, and those that stand out."""

import math
from typing import NamedTuple

import numpy as np

from inspector.core.dtypes import Array, DType
from inspector.core.manifest import Shape
from inspector.core.native.loop import Loop
from inspector.core.windows import unravel

STANDS_OUT = 3.0
"""Among lines of 32 or more normal values, the largest peak is about twice the median one."""
_MOST_KEPT = 8
_BEYOND = np.array([0.0, np.finfo(np.float64).max])
_line_peaks = Loop("inspector.stats.kernels", "line_peaks")

Standouts = tuple[tuple[int, float], ...]
"""Lines by their number, each with its peak over the median line's, the highest first."""


class Peaks(NamedTuple):
    """In float64. `at` is where the largest of all is. NaN beats any number."""

    rows: Array
    at: Shape
    columns: Array | None


def magnitude_mask(dtype: DType) -> int:
    """All of a float's bits but its sign."""
    return 255 if dtype.name == "F8_E8M0" else (1 << (int(dtype.bits) - 1)) - 1


def line_peaks(chunk: Array, dtype: DType, row_axes: int, compiled: bool, with_columns: bool = False) -> Peaks:
    """A row is an index of the first `row_axes`. A column is an index of the next axis, in each matrix.

    Without its sign bit a float's bits sort as its magnitude does, and integers are far quicker to compare.
    """
    rows, bits = chunk.shape[:row_axes], chunk.view(f"u{chunk.itemsize}")
    mask, matrices = magnitude_mask(dtype), math.prod(rows[:-1]) if with_columns else 0
    if compiled and chunk.itemsize <= 4 and bits.flags.carray:
        count = math.prod(rows)
        largest, columns = np.empty(count, bits.dtype), np.zeros((matrices, bits.size // count), bits.dtype)
        index = unravel(_line_peaks(bits.reshape(count, -1), mask, largest, columns), chunk.shape)
    else:
        sizes = np.asarray(bits & mask)
        largest = np.asarray(sizes.max(axis=tuple(range(row_axes, chunk.ndim))))
        row = unravel(int(largest.argmax()), rows)
        index = row + unravel(int(sizes[row].argmax()), chunk.shape[row_axes:])
        columns = sizes.max(axis=row_axes - 1) if with_columns and row_axes else sizes
    with np.errstate(invalid="ignore"):
        across = None
        if with_columns:
            columns = columns.reshape(matrices, chunk.shape[row_axes], -1)
            columns = columns.max(axis=2) if columns.shape[2] > 1 else columns[:, :, 0]
            across = columns.view(chunk.dtype).astype(np.float64)
        return Peaks(largest.view(chunk.dtype).astype(np.float64).reshape(rows), index, across)


def typical(sizes: Array) -> float:
    """The median of those that are positive and finite, so that padding does not count. Zero if there are none."""
    return _median(np.sort(sizes))


def _median(ordered: Array) -> float:
    first, end = 0, len(ordered)
    if not (end and ordered.item(0) > 0 and ordered.item(-1) < math.inf):
        first, end = ordered.searchsorted(_BEYOND, side="right").tolist()
    if first == end:
        return 0.0
    low, high = ordered.item((first + end - 1) // 2), ordered.item((first + end) // 2)
    return float(low + (high - low) / 2)


def standouts(peaks: Array) -> Standouts:
    """The highest of the finite `peaks`, and the next few if they stand out."""
    ordered = np.sort(peaks)
    if len(peaks) < 2 or not (median := _median(ordered)):
        return ()
    if ordered.item(-2) < STANDS_OUT * median:
        return ((int(peaks.argmax()), ordered.item(-1) / median),)
    high = np.flatnonzero(peaks >= max(STANDS_OUT * median, ordered[-_MOST_KEPT:][0]))
    high = high[np.argsort(-peaks[high], kind="stable")[:_MOST_KEPT]]
    return tuple((line, peaks.item(line) / median) for line in high.tolist())
