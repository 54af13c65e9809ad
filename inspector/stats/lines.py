"""Mean, spread and largest magnitude of each row or column of a chunk, in float64, in a form that merges."""

from typing import NamedTuple

import numpy as np

from inspector.core import dtypes
from inspector.core.dtypes import DTYPES, Array
from inspector.core.native.loop import Loop

_BLOCK_VALUES = 1 << 16
_row_sums, _column_sums = (Loop("inspector.stats.line_kernels", name) for name in ("row_sums", "column_sums"))


class Lines(NamedTuple):
    """Arrays of one shape, over each line's finite values. `spread` is the root mean square deviation."""

    finite: Array
    mean: Array
    spread: Array
    peak: Array

    def pooled(self) -> "Lines":
        """Those along the first axis, taken together."""
        finite, peak = self.finite.sum(axis=0), self.peak.max(axis=0)
        unit, shares = _unit(peak), self.finite / np.maximum(finite, 1)
        means = self.mean / unit
        # Around one of the means, so that equal ones give a spread of exactly zero.
        origin = np.where(self.finite > 0, means, -2).max(axis=0) * (finite > 0)
        means -= origin
        offset = (shares * means).sum(axis=0)
        variance = (shares * ((self.spread / unit) ** 2 + (means - offset) ** 2)).sum(axis=0)
        return Lines(finite, (origin + offset) * unit, np.sqrt(variance) * unit, peak)


def _unit(peaks: Array) -> Array:
    """A power of two near each. Dividing by it is exact, and no square then overflows or vanishes."""
    return np.asarray(np.ldexp(1.0, np.frexp(peaks)[1] - 1))


def of_rows(matrix: Array, compiled: bool) -> Lines:
    """For columns, pass the transpose: either order in memory is read as it lies."""
    if compiled and (lines := _compiled(matrix)):
        return lines
    step = max(_BLOCK_VALUES // matrix.shape[1], 1)
    blocks = [_of_block(matrix[start : start + step]) for start in range(0, len(matrix), step)]
    return Lines(*map(np.concatenate, zip(*blocks, strict=True)))


def _of_block(block: Array) -> Lines:
    with np.errstate(invalid="ignore"):
        values = dtypes.to_real(block).astype(np.float64, order="C")
    is_finite = np.isfinite(values)
    values[~is_finite] = 0
    finite, peak = is_finite.sum(axis=1, dtype=np.float64), np.abs(values).max(axis=1)
    unit, divisor = _unit(peak), np.maximum(finite, 1)
    values /= unit[:, None]
    origin = values[np.arange(len(values)), is_finite.argmax(axis=1)]
    values = (values - origin[:, None]) * is_finite
    offset = values.sum(axis=1) / divisor
    values = (values - offset[:, None]) * is_finite
    return Lines(finite, (origin + offset) * unit, np.sqrt((values * values).sum(axis=1) / divisor) * unit, peak)


def _compiled(matrix: Array) -> Lines | None:
    """None if it holds NaN or Inf, or a type that float32 does not."""
    if matrix.dtype != np.float32 and matrix.itemsize > 2:
        return None
    if matrix.dtype != DTYPES["BF16"].numpy:
        matrix = dtypes.to_real(matrix).astype(np.float32, copy=False)
    is_turned = not matrix.flags.c_contiguous and matrix.strides[0] < matrix.strides[1]
    bits = np.require(matrix.T if is_turned else matrix, requirements=["C", "A", "W"]).view(f"u{matrix.itemsize}")
    count, length = matrix.shape
    origin, total, squares, peak_bits = *np.zeros((3, count)), np.zeros(count, np.int32)
    (_column_sums if is_turned else _row_sums)(bits, origin, total, squares, peak_bits)
    if not np.isfinite(peak := peak_bits.view(np.float32)).all():
        return None
    offset = total / length
    spread = np.sqrt(np.maximum(squares / length - offset * offset, 0))
    return Lines(np.full(count, float(length)), origin + offset, spread, peak.astype(np.float64))
