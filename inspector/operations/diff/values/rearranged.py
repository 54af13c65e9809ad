"""Views that take the rows or columns of a tensor in another order or grouping."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from inspector.core import windows
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.views import View
from inspector.core.windows import Pace, Values, Window

_WORTH_SKIPPING = 4096
"""Values between two runs. Fewer cost less to read than another request does."""


@dataclass(frozen=True)
class Picked(View):
    """Along `axis`, the indices of each run in turn."""

    axis: int
    runs: tuple[range, ...]

    @cached_property
    def _places(self) -> Array:
        return np.concatenate([np.arange(run.start, run.stop, run.step) for run in self.runs])

    @property
    def shape(self) -> Shape:
        shape = self.base.shape
        return (*shape[: self.axis], len(self._places), *shape[self.axis + 1 :])

    def read(self, window: Window, job: Job) -> Array:
        wanted = window[self.axis]
        return _gathered(self.base, window, self.axis, self._places[wanted.start : wanted.stop : wanted.step], job)


@dataclass(frozen=True)
class Grouped(View):
    """The first axis as two."""

    groups: int

    @property
    def shape(self) -> Shape:
        return (self.groups, self.base.shape[0] // self.groups, *self.base.shape[1:])

    def pace(self) -> Pace:
        pace = self.base.pace()
        order = [new for axis in pace.order for new in ((axis + 1,) if axis else (0, 1))]
        return Pace(pace.workers, pace.chunk_values, tuple(order))

    def read(self, window: Window, job: Job) -> Array:
        places = windows.flat_positions(window[:2], self.shape[:2])
        return _gathered(self.base, window[1:], 0, places, job).reshape(windows.shape_of(window))


def _gathered(base: Values, window: Window, axis: int, places: Array, job: Job) -> Array:
    """`window` with `places` along one axis. Each stretch of neighbours is read once, whatever its order."""
    before, after = window[:axis], window[axis + 1 :]
    if not len(places):
        return base.read((*before, range(0), *after), job)
    ascending, back = np.unique(places, return_inverse=True)
    skipped = (np.diff(ascending) - 1) * windows.count_of(after)
    pieces = []
    for stretch in np.split(ascending, np.flatnonzero(skipped >= _WORTH_SKIPPING) + 1):
        values = base.read((*before, range(int(stretch[0]), int(stretch[-1]) + 1), *after), job)
        pieces.append(values.take(stretch - stretch[0], axis))
    return np.concatenate(pieces, axis).take(back, axis)
