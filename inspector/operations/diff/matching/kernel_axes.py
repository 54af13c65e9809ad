"""Frameworks order the axes of a convolution's kernel differently."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.views import View
from inspector.core.windows import Pace, Window
from inspector.operations.diff.matching.side import Side

_TO_TORCH = {3: ((2, 1, 0), (0, 2, 1)), 4: ((3, 2, 0, 1), (0, 3, 1, 2))}
"""By rank: from Flax's and Keras' order, and from MLX's."""


@dataclass(frozen=True)
class Reordered(View):
    axes: Shape

    @property
    def shape(self) -> Shape:
        return _reordered(self.base.shape, self.axes)

    def pace(self) -> Pace:
        pace = self.base.pace()
        return Pace(pace.workers, pace.chunk_values, tuple(map(self.axes.index, pace.order)))

    def read(self, window: Window, job: Job) -> Array:
        stored = tuple(window[self.axes.index(axis)] for axis in range(len(window)))
        return self.base.read(stored, job).transpose(self.axes)


def _reordered(shape: Shape, axes: Shape) -> Shape:
    return tuple(shape[axis] for axis in axes)


def align(a: Side, b: Side) -> None:
    """Gives B's unpaired kernels the order under which most of their shapes are A's."""
    for rank, known in _TO_TORCH.items() if not (a.format.holds_graph or b.format.holds_graph) else ():
        wanted = Counter(each.shape for each in a.left.values())
        # A leading axis of one marks a table of positions or a class token, which no framework reorders.
        kernels = {key: each for key, each in b.left.items() if len(each.shape) == rank}
        kernels = {key: each for key, each in kernels.items() if each.shape[0] > 1 or each.shape not in wanted}
        orders = [tuple(range(rank)), *known, *(tuple(np.argsort(each).tolist()) for each in known)]
        fitting = [
            (wanted & Counter(_reordered(each.shape, axes) for each in kernels.values())).total() for axes in orders
        ]
        if best := fitting.index(max(fitting)):
            for key, each in kernels.items():
                b.left[key] = each.through(Reordered(each.values, orders[best]), f"axes in the order {orders[best]}")
