"""A tensor as a small picture. Each cell keeps the value of largest magnitude, so one bad value survives pooling."""

import math
from dataclasses import dataclass

import numpy as np

from inspector.core import dtypes
from inspector.core.dtypes import Array
from inspector.core.manifest import Shape
from inspector.core.windows import Window, flat_positions, flat_span

MOST_CELLS = 96


@dataclass(frozen=True)
class Grid:
    """The axes before `split` run down the picture, the others across."""

    shape: Shape

    @property
    def split(self) -> int:
        """Chosen to bring the picture closest to a square."""
        if len(self.shape) <= 2:
            return max(len(self.shape) - 1, 0)
        return min(range(1, len(self.shape)), key=lambda at: math.prod(self.shape[:at]) + math.prod(self.shape[at:]))

    @property
    def extent(self) -> tuple[int, int]:
        return math.prod(self.shape[: self.split]), math.prod(self.shape[self.split :])

    @property
    def pool(self) -> tuple[int, int]:
        """How many rows and columns of values make one cell."""
        rows, columns = self.extent
        return max(-(-rows // MOST_CELLS), 1), max(-(-columns // MOST_CELLS), 1)

    @property
    def cells(self) -> tuple[int, int]:
        (rows, columns), (down, across) = self.extent, self.pool
        return -(-rows // down), -(-columns // across)

    def pooled(self, chunk: Array, window: Window) -> Array:
        """The picture of one chunk, with zero in the cells that it does not touch."""
        split = self.split
        rows = flat_positions(window[:split], self.shape[:split]) // self.pool[0]
        columns = flat_positions(window[split:], self.shape[split:]) // self.pool[1]
        values = dtypes.to_real(chunk).reshape(len(rows), len(columns))
        row_starts, column_starts = (np.flatnonzero(np.diff(cells, prepend=-1)) for cells in (rows, columns))
        with np.errstate(invalid="ignore"):
            high, low = (
                pick.reduceat(pick.reduceat(values, column_starts, axis=1), row_starts).astype(np.float64)
                for pick in (np.maximum, np.minimum)
            )
        picture = np.zeros(self.cells)
        picture[np.ix_(rows[row_starts], columns[column_starts])] = stronger(high, low)
        return picture

    def covered(self, row: int, column: int) -> list[Window]:
        """The values of one cell. They are several windows where it runs from one leading index into the next."""
        sides = (self.shape[: self.split], self.shape[self.split :])
        down, across = (
            list(flat_span(shape, min(cell, count - 1) * pool, min((cell + 1) * pool, extent)))
            for shape, cell, count, pool, extent in zip(
                sides, (row, column), self.cells, self.pool, self.extent, strict=True
            )
        )
        return [rows + columns for rows in down for columns in across]

    def zoom(self, rows: range, columns: range, focus: Shape = ()) -> tuple[slice, ...]:
        """The smallest slice that holds these cells; with `focus`, only those on its side of a boundary."""
        split = self.split
        return (
            *_bounds(rows, self.pool[0], self.shape[:split], focus[:split]),
            *_bounds(columns, self.pool[1], self.shape[split:], focus[split:]),
        )


@dataclass(frozen=True, eq=False)
class Heatmap:
    grid: Grid
    cells: Array


def stronger(first: Array, second: Array) -> Array:
    """NaN beats everything, then the larger magnitude; of two equal magnitudes, the positive."""
    wins = (np.abs(second) > np.abs(first)) | ((second == -first) & (second > 0)) | np.isnan(second)
    return np.where(wins, second, first)


def _bounds(cells: range, pool: int, shape: Shape, focus: Shape) -> list[slice]:
    end = math.prod(shape) - 1
    first, last = (min(max(position, 0), end) for position in (cells.start * pool, cells.stop * pool - 1))
    bounds = []
    for axis in range(len(shape)):
        block = math.prod(shape[axis + 1 :])
        if focus and last - first < block:
            # A slice that held both sides of a boundary would take all of both, and come no closer.
            first, last = max(first, focus[axis] * block), min(last, (focus[axis] + 1) * block - 1)
        bounds.append(slice(first // block, last // block + 1))
        if first // block != last // block:
            return bounds + [slice(None)] * (len(shape) - len(bounds))
        first, last = first % block, last % block
    return bounds
