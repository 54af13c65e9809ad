"""Counts, window by window, the values of a quantised pair that are off by more than their own step."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.manifest import Shape
from inspector.core.windows import Window, flat_positions
from inspector.operations.diff.operand import Match, Operand
from inspector.operations.diff.values import places, steps
from inspector.operations.diff.values.measure import Sums
from inspector.operations.diff.values.stray_tests import OffValues

_WIDEST = 1 << 20
LARGEST_KEPT, NEARLY_ALL = 4, 0.9


class Worst(NamedTuple):
    error: float
    at: Shape
    original: float
    rounded: float
    step: float


@dataclass
class Group:
    """Some values that one test picked out. `gone` counts those that are zero, to within their step."""

    count: int
    gone: int
    box: places.Box
    worst: Worst

    def merge(self, other: "Group") -> None:
        self.count, self.gone = self.count + other.count, self.gone + other.gone
        self.box = [(min(mine[0], its[0]), max(mine[1], its[1])) for mine, its in zip(self.box, other.box, strict=True)]
        self.worst = max(self.worst, other.worst)


class Lines(NamedTuple):
    """For rows or columns: how many values rounding could not take to zero, and what became of those."""

    numbers: Array
    counts: Array
    """Its rows are `visible`, then `lost` (little of it is left), and of those `gone` and `flipped` in sign."""


@dataclass
class Strays:
    """`reverse` says that A is the quantised side, and B its original. `largest` are the original's that are off,
    each with the size that it has been left.

    `upset` counts the rows that GPTQ may have rewritten to make up for an outlier, and `upset_error` is their error.
    `shrunk` and `shrunk_error` are the same for the outliers that an importance matrix may have given up.
    `forced_error` is that of the windows in which the quantiser could have written nothing else.
    """

    reverse: bool
    off: int = 0
    lost: int = 0
    upset: int = 0
    upset_error: float = 0.0
    shrunk: int = 0
    shrunk_error: float = 0.0
    forced_error: float = 0.0
    groups: dict[str, Group] = field(default_factory=dict)
    rows: list[Lines] = field(default_factory=list)
    columns: Array | None = None
    by_column: Array | None = None
    """On the coarsest grids: how many values were read, are off, and have the other sign."""
    ceiling: float = 0.0
    largest: list[tuple[float, float]] = field(default_factory=list)

    @classmethod
    def of(
        cls, match: Match, a: steps.Reading, b: steps.Reading, window: Window, sums: Sums, slack: float, compiled: bool
    ) -> "Strays | None":
        if sums.unlike or "c" in (a.values.dtype.kind, b.values.dtype.kind):
            return None
        strays = cls(reverse=_coarseness(match.a, a) > _coarseness(match.b, b))
        usual = math.sqrt((sums.bb if strays.reverse else sums.aa) / sums.count)
        with np.errstate(all="ignore"):
            off = OffValues(match, window, (b, a) if strays.reverse else (a, b), usual, slack, compiled)
            strays._count(off, match, window)
        strays.forced_error = sums.dd if off.is_confirmed() else 0.0
        return strays

    def _count(self, off: OffValues, match: Match, window: Window) -> None:
        self.off, self.lost, self.ceiling = len(off.at), int(off.lost.sum()), off.ceiling
        top = np.argpartition(np.abs(off.x), -LARGEST_KEPT)[-LARGEST_KEPT:] if self.off > LARGEST_KEPT else slice(None)
        self.largest = sorted(zip(np.abs(off.x[top]).tolist(), np.abs(off.y[top]).tolist(), strict=True))
        shape = match.a.shape
        if shape[-1] <= _WIDEST:
            self._count_columns(off, match, window[-1])
        counts = _counts(off, off.row, off.visible_by_row)
        upset = off.upset_rows() & (counts[2:].max(axis=0) < NEARLY_ALL * counts[0])
        if (lost := is_lost(counts) & ~upset).any():
            self.rows.append(Lines(flat_positions(window[:-1], shape[:-1])[lost], counts[:, lost]))
        calm, shrunk, errors = ~upset[off.row], off.shrunk_outliers(), np.square(off.y - off.x)
        self.upset, self.upset_error = int(upset.sum()), float(errors[~calm].sum())
        self.shrunk, self.shrunk_error = int(shrunk.sum()), float(errors[shrunk & calm].sum())
        self.groups = {test: _group(off, chosen, window) for test, chosen in off.picked(calm).items() if chosen.any()}

    def _count_columns(self, off: OffValues, match: Match, columns: range) -> None:
        width, inside = match.a.shape[-1], slice(columns.start, columns.stop, columns.step)
        self.columns = np.zeros((4, width), np.int64)
        self.columns[:, inside] = _counts(off, off.column, off.visible_by_column)
        if math.isinf(steps.give_of(match)):
            self.by_column = np.zeros((3, width), np.int64)
            self.by_column[0, inside] = len(off.visible_by_row)
            self.by_column[1, inside] = np.bincount(off.column, minlength=len(columns))
            self.by_column[2, inside] = off.opposed_by_column()

    def merge(self, other: "Strays") -> None:
        self.off, self.lost = self.off + other.off, self.lost + other.lost
        self.upset, self.upset_error = self.upset + other.upset, self.upset_error + other.upset_error
        self.shrunk, self.shrunk_error = self.shrunk + other.shrunk, self.shrunk_error + other.shrunk_error
        self.forced_error += other.forced_error
        for test, group in other.groups.items():
            if self.groups.setdefault(test, group) is not group:
                self.groups[test].merge(group)
        self.rows += other.rows
        if self.columns is not None and other.columns is not None:
            self.columns += other.columns
        if self.by_column is not None and other.by_column is not None:
            self.by_column += other.by_column
        self.ceiling = max(self.ceiling, other.ceiling)
        self.largest = sorted(self.largest + other.largest)[-LARGEST_KEPT:]


def _coarseness(operand: Operand, reading: steps.Reading) -> float:
    """From the headers, so that every window of a pair takes the same side for the original."""
    return 0 if reading.steps is None else operand.tensor.count / max(operand.tensor.nbytes, 1)


def is_lost(counts: Array) -> Array:
    """Which lines have lost most of their values, by a margin that chance does not reach."""
    visible, lost = counts[:2]
    return np.asarray(lost > visible / 2 + 1.5 * np.sqrt(visible))


def _counts(off: OffValues, line: Array, visible: Array) -> Array:
    fates = (off.lost, off.gone, off.flipped)
    return np.stack([visible, *(np.bincount(line[fate], minlength=len(visible)) for fate in fates)])


def _group(off: OffValues, chosen: Array, window: Window) -> Group:
    indices = places.in_tensor(off.at[chosen], window)
    error, x, y, step = (each[chosen] for each in (off.error, off.x, off.y, off.step))
    top = int(error.argmax())
    at = tuple(int(axis[top]) for axis in indices)
    worst = Worst(float(error[top]), at, float(x[top]), float(y[top]), float(step[top]))
    return Group(len(error), int(off.gone[chosen].sum()), places.box_of(indices), worst)
