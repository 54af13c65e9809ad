"""The one pass over all of a window's values, which finds the few that are further off than their step allows."""

from typing import NamedTuple

import numpy as np

from inspector.core.dtypes import DTYPES, Array
from inspector.core.native.loop import Loop
from inspector.core.views import as_float32

_REACH = np.float32(0.6)
"""In steps. Rounding to the nearest level costs a half."""
_compiled_sift = Loop("inspector.operations.diff.values.kernels", "sift")


class Allowance(NamedTuple):
    """A value's step is that of its `run` in the `grid`, plus the share `slack` of itself.

    An error under `floor` never counts.
    """

    grid: Array
    run: int
    slack: np.float32
    floor: np.float32

    def step(self, size: Array, at: Array | None = None) -> Array:
        """Of the values at some flat positions, or of all."""
        return np.asarray(size * self.slack + (self.grid.repeat(self.run) if at is None else self.grid[at // self.run]))

    def near(self, step: Array) -> Array:
        return np.asarray(_REACH * step + self.floor)


class Sifted(NamedTuple):
    """`at` are flat positions. A value is visible if rounding could not take it to zero."""

    at: Array
    visible_by_row: Array
    visible_by_column: Array
    ceiling: float
    """The largest rounded magnitude."""


def sift(x: Array, y: Array, allowance: Allowance, compiled: bool) -> Sifted:
    """`x` is a matrix of the original's values, and `y` holds the rounded ones as float32."""
    if compiled:
        x = x.view(np.uint16) if x.dtype == DTYPES["BF16"].numpy else as_float32(x)
        terms = np.empty(3 + x.shape[1], np.float32)
        terms[:3] = allowance.slack, _REACH, allowance.floor
        off, (by_row, by_column) = np.empty(x.shape, np.uint8), (np.zeros(length, np.int32) for length in x.shape)
        matrices = map(np.ascontiguousarray, (x, y, allowance.grid.reshape(len(x), -1)))
        ceiling = np.int32(_compiled_sift(*matrices, terms, off, by_row, by_column)).view(np.float32)
        return Sifted(
            np.flatnonzero(off.view(bool)), by_row.astype(np.int64), by_column.astype(np.int64), float(ceiling)
        )
    x = as_float32(x)
    size = np.abs(x)
    near = allowance.near(allowance.step(size.reshape(-1))).reshape(x.shape)
    visible, apart = size > near, y - x
    at = np.flatnonzero(np.abs(apart, out=apart) > near)
    return Sifted(at, count(visible, axis=1), count(visible, axis=0), float(max(y.max(), -y.min())))


def count(flags: Array, axis: int) -> Array:
    """As bytes, and in the narrowest type that holds the sum, which is several times faster than a sum of booleans."""
    narrow = np.uint16 if flags.shape[axis] < 1 << 16 else np.uint32
    return np.asarray(flags.view(np.uint8).sum(axis=axis, dtype=narrow), np.int64)
