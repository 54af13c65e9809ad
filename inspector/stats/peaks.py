"""The largest magnitude in each row of a chunk of floats."""

import math

import numpy as np

from inspector.core.dtypes import Array, DType
from inspector.core.manifest import Shape
from inspector.core.windows import unravel


def magnitude_mask(dtype: DType) -> int:
    """All of a float's bits but its sign."""
    return 255 if dtype.name == "F8_E8M0" else (1 << (int(dtype.bits) - 1)) - 1


def row_peaks(chunk: Array, dtype: DType, row_axes: int, compiled: bool) -> tuple[Array, Shape]:
    """In float64, for each index of the first `row_axes`; and where the largest of all is. NaN beats any number.

    Without its sign bit a float's bits sort as its magnitude does, and integers are far quicker to compare.
    """
    rows, bits = chunk.shape[:row_axes], chunk.view(f"u{chunk.itemsize}")
    mask = magnitude_mask(dtype)
    if compiled and chunk.itemsize <= 4 and bits.flags.carray:
        from inspector.stats import kernels

        largest = np.empty(math.prod(rows), bits.dtype)
        index = unravel(kernels.row_peaks(bits.reshape(len(largest), -1), mask, largest), chunk.shape)
    else:
        sizes = np.asarray(bits & mask)
        largest = np.asarray(sizes.max(axis=tuple(range(row_axes, chunk.ndim))))
        row = unravel(int(largest.argmax()), rows)
        index = row + unravel(int(sizes[row].argmax()), chunk.shape[row_axes:])
    with np.errstate(invalid="ignore"):
        return largest.view(chunk.dtype).astype(np.float64).reshape(rows), index
