"""Where B has exact zeros for values of A."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.core.manifest import Shape
from inspector.core.views import as_float64
from inspector.core.windows import Window
from inspector.operations.diff.values import places
from inspector.operations.diff.values.measure import Sums

_LONGEST_AXIS = 1 << 20
_LEAST_REGION = 16
_SOLID = 0.7
_MOST_OF_THE_ERROR = 0.8
_CAUSES = "They were never written, or were masked or pruned."


@dataclass
class Zeros:
    """`along` counts them at each index of each axis, or on a very long axis at each few indices."""

    shape: Shape
    count: int
    squares: float
    along: list[Array]

    @classmethod
    def of(cls, shape: Shape, a: Array, b: Array, window: Window, rows: Array) -> "Zeros | None":
        """`rows` are those along the first axis that may hold any."""
        if not shape or "c" in (a.dtype.kind, b.dtype.kind) or a.dtype.kind in "biu":
            return None
        height = len(a) if a.ndim > 1 else 1
        a, b = (as_float64(each.reshape(height, -1)[rows]) for each in (a, b))
        lost = np.flatnonzero((b == 0) & (a != 0) & np.isfinite(a))
        if not len(lost):
            return None
        row, column = np.divmod(lost, a.shape[1])
        indices = places.in_tensor(rows[row] * a.shape[1] + column, window)
        along = [np.bincount(axis // _stride(length)) for axis, length in zip(indices, shape, strict=True)]
        with np.errstate(over="ignore"):
            return cls(shape, len(lost), float(np.square(a.take(lost)).sum()), along)

    def merge(self, other: "Zeros") -> None:
        self.count, self.squares = self.count + other.count, self.squares + other.squares
        for axis, both in enumerate(zip(self.along, other.along, strict=True)):
            shorter, self.along[axis] = sorted(both, key=len)
            self.along[axis][: len(shorter)] += shorter

    def spots(self, sums: Sums) -> Iterator[places.Spot]:
        """A fine-tune passes through zero here and there. That is neither solid, nor most of its change."""
        explains = self.squares >= _MOST_OF_THE_ERROR * sums.dd
        strides = list(map(_stride, self.shape))
        share = 0 if explains else 0.5
        hit = [np.flatnonzero(counts > share * counts.max()) for counts in self.along]
        volume = math.prod(map(len, hit)) * math.prod(strides)
        is_solid = _SOLID * volume <= self.count <= volume / _SOLID
        if not explains and not (is_solid and volume >= _LEAST_REGION):
            return
        box = [
            (first * stride, min((last + 1) * stride, length) - 1)
            for (first, last), stride, length in zip(places.box_of(hit), strides, self.shape, strict=True)
        ]
        region, what = places.region_of(box, self.shape), words.plural(self.count, "value")
        if is_solid and len(hit) == 2 and max(strides) == 1:
            if len(hit[0]) == self.shape[0]:
                what = places.lines("column", hit[1])
            elif len(hit[1]) == self.shape[1]:
                what = places.lines("row", hit[0])
        yield places.Spot(True, region, f"has {what} zeroed in B, within [{region}]. {_CAUSES}")


def _stride(length: int) -> int:
    return -(-length // _LONGEST_AXIS)
