"""One tensor, described: its statistics, and values with their indices."""

import math
from dataclasses import dataclass

import numpy as np

from inspector.checkpoint.tensor import Tensor
from inspector.core import dtypes, windows
from inspector.core.dtypes import Array
from inspector.core.manifest import Shape
from inspector.quant.usage import CodeUsage
from inspector.stats.heatmap import Grid
from inspector.stats.result import Stats


@dataclass(frozen=True, eq=False)
class Detail:
    tensor: Tensor
    stats: Stats
    first: Array
    last: Array
    usage: CodeUsage | None


def describe(tensor: Tensor) -> Detail:
    first = tensor.first(100)
    last = first[-10:] if tensor.count <= len(first) else tensor.last(10)
    survey = tensor.survey(picture=False)
    return Detail(tensor, survey.stats, first, last, survey.usage)


def zoomed(tensor: Tensor, rows: range, columns: range, cell: tuple[int, int]) -> Tensor:
    """Those cells of its heatmap, or as many of them as one slice holds around the value that `cell` shows."""
    grid = Grid(tensor.shape)

    def strength(window: windows.Window) -> float:
        largest = float(np.abs(dtypes.to_real(tensor.values.read(window, tensor.job)).astype(np.float64)).max())
        return math.inf if math.isnan(largest) else largest

    covered = grid.covered(*cell)
    window = covered[0] if len(covered) == 1 else max(covered, key=strength)
    return tensor[grid.zoom(rows, columns, tuple(axis.start for axis in window))]


@dataclass(frozen=True, eq=False)
class Corner:
    """The top left of a tensor whose leading axes run down and whose last axis runs across.

    Indices are those of the full tensor.
    """

    values: Array
    indices: list[list[Shape]]
    across: int = -1
    """The axis of the full tensor that runs across."""


def corner(tensor: Tensor, most_rows: int, most_columns: int) -> Corner:
    shape = tensor.shape
    if not tensor.count:
        return Corner(np.empty((0, 0)), [])
    leading, width = shape[:-1], shape[-1] if shape else 1
    if math.prod(leading) == 1:
        most_columns *= most_rows
    rows, columns = min(math.prod(leading), most_rows), min(width, most_columns)
    across = (range(columns),) if shape else ()
    parts = [
        tensor.values.read((*window, *across), tensor.job).reshape(-1, columns)
        for window in windows.flat_span(leading, 0, rows)
    ]
    indices = [
        [tensor.indices.full_index(windows.unravel(row * width + column, shape)) for column in range(columns)]
        for row in range(rows)
    ]
    axes = [item for item in tensor.indices.items if item is not None]
    last_axis = max((axis for axis, item in enumerate(axes) if isinstance(item, range)), default=-1)
    return Corner(dtypes.widen(np.concatenate(parts)), indices, last_axis)
