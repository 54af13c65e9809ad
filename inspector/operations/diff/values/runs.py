"""The neighbouring values of a window that share a scale. They lie along one axis, which a transpose may have moved."""

import math
from dataclasses import dataclass

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.windows import Window


@dataclass(frozen=True)
class Runs:
    """Runs of `length` along `axis`, counted from the tensor's start. Those at the window's edge may be cut short."""

    window: Window
    axis: int
    length: int

    @property
    def _numbers(self) -> Array:
        along = self.window[self.axis]
        return np.arange(along.start, along.stop, along.step) // self.length - along.start // self.length

    @property
    def _inner(self) -> int:
        return math.prod(map(len, self.window[self.axis + 1 :]))

    def _split(self, values: Array) -> Array:
        return values.reshape(-1, len(self.window[self.axis]), self._inner)

    def _starts(self) -> Array:
        return np.flatnonzero(np.diff(self._numbers, prepend=-1))

    def reduce(self, operation: np.ufunc, values: Array) -> Array:
        """One value for each run."""
        return np.asarray(operation.reduceat(self._split(values), self._starts(), axis=1)).reshape(-1)

    def sizes(self) -> Array:
        sizes = np.diff(self._starts(), append=len(self.window[self.axis]))
        return np.tile(sizes.repeat(self._inner), math.prod(map(len, self.window[: self.axis])))

    def spread(self, of_runs: Array) -> Array:
        """Each run's value at each of its positions."""
        starts = self._starts()
        sizes = np.diff(starts, append=len(self.window[self.axis]))
        return of_runs.reshape(-1, len(starts), self._inner).repeat(sizes, axis=1).reshape(-1)

    def of(self, positions: Array) -> Array:
        """For flat positions in the window, their runs' places in the result of `reduce`."""
        numbers = np.unique(self._numbers, return_inverse=True)[1]
        line, inner = np.divmod(positions, self._inner)
        outer, along = np.divmod(line, len(numbers))
        return np.asarray((outer * (numbers[-1] + 1) + numbers[along]) * self._inner + inner)

    def crowded(self, positions: Array, chosen: Array, least: int) -> Array:
        """Those of the `chosen` positions that have at least `least` of their kind in their run."""
        crowded = np.zeros(len(positions), bool)
        if np.count_nonzero(chosen) >= least:
            run = self.of(positions[chosen])
            crowded[chosen] = np.bincount(run)[run] >= least
        return crowded
