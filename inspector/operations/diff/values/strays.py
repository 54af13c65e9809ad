"""Counts, window by window, the values of a quantised pair that are off by more than their own step."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.manifest import Shape
from inspector.core.views import as_float32
from inspector.core.windows import Window, flat_positions
from inspector.operations.diff.operand import Match, Operand
from inspector.operations.diff.values import places, steps
from inspector.operations.diff.values.measure import Sums

# In steps. Rounding to the nearest level costs a half.
_OFF, _WELL_OFF, _FAR_OFF = 0.6, 1.2, 3.0
# GPTQ passes each rounding error on to the rest of the row, so that a value can end up several steps away.
_FAR_OFF_IF_PASSED_ON, _LARGE, _OUTLIER = 12.0, 4.0, 5.0
# Scales are rounded too, and the smallest vanish. An error below both of these counts for nothing.
_FLOOR_OF_USUAL, _LEAST_FLOOR = 0.05, 2e-4
_USUAL_IF_CALIBRATED = 0.5
_MAKERS_GIVE = 0.6
_LOST, _NEXT_TO_NOTHING = 0.3, 0.1
_RUN, _WELL_OFF_IN_A_RUN, _FAR_OFF_IN_A_RUN = 32, 6, 12
_LONG_RUN, _FLIPPED_IN_A_LONG_RUN = 256, 32
_LEAST_UPSET, _LEAST_ROW, _WIDEST = 96, 128, 1 << 20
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
    """`reverse` says that A is the quantised side, and B its original. `largest` are the original's that are off.

    `upset` counts the rows that GPTQ may have rewritten to make up for an outlier, and `upset_error` is their error.
    """

    reverse: bool
    off: int = 0
    lost: int = 0
    upset: int = 0
    upset_error: float = 0.0
    groups: dict[str, Group] = field(default_factory=dict)
    rows: list[Lines] = field(default_factory=list)
    columns: Array | None = None
    off_by_column: Array | None = None
    ceiling: float = 0.0
    largest: list[float] = field(default_factory=list)

    @classmethod
    def of(
        cls, match: Match, a: steps.Reading, b: steps.Reading, window: Window, sums: Sums, slack: float
    ) -> "Strays | None":
        if sums.unlike or "c" in (a.values.dtype.kind, b.values.dtype.kind):
            return None
        strays = cls(reverse=_coarseness(match.a, a) > _coarseness(match.b, b))
        original, rounded = (b, a) if strays.reverse else (a, b)
        usual = math.sqrt((sums.bb if strays.reverse else sums.aa) / sums.count)
        with np.errstate(all="ignore"):
            _Window(match, window, original, rounded, usual, slack).count_into(strays)
        return strays

    def merge(self, other: "Strays") -> None:
        self.off, self.lost = self.off + other.off, self.lost + other.lost
        self.upset, self.upset_error = self.upset + other.upset, self.upset_error + other.upset_error
        for test, group in other.groups.items():
            if self.groups.setdefault(test, group) is not group:
                self.groups[test].merge(group)
        self.rows += other.rows
        if self.columns is not None and other.columns is not None:
            self.columns += other.columns
        if self.off_by_column is not None and other.off_by_column is not None:
            self.off_by_column += other.off_by_column
        self.ceiling = max(self.ceiling, other.ceiling)
        self.largest = sorted(self.largest + other.largest)[-LARGEST_KEPT:]


def _coarseness(operand: Operand, reading: steps.Reading) -> float:
    """From the headers, so that every window of a pair takes the same side for the original."""
    return 0 if reading.steps is None else operand.tensor.count / max(operand.tensor.nbytes, 1)


def is_lost(counts: Array) -> Array:
    """Which lines have lost most of their values, by a margin that chance does not reach."""
    visible, lost = counts[:2]
    return np.asarray(lost > visible / 2 + 1.5 * np.sqrt(visible))


class _Window:
    """Nearly every value is within its step, so all tests work on the few that are not."""

    def __init__(
        self, match: Match, window: Window, original: steps.Reading, rounded: steps.Reading, usual: float, slack: float
    ) -> None:
        self._match, self._window, self._width = match, window, len(window[-1])
        x, y = (as_float32(each.values).reshape(-1) for each in (original, rounded))
        size = np.abs(x)
        step = size * np.float32(slack)
        for each in (original.steps, rounded.steps):
            if each is not None:
                step += each.reshape(-1)
        self._usual, self._floor = usual, max(_FLOOR_OF_USUAL * usual, _LEAST_FLOOR)
        near = np.float32(_OFF) * step + np.float32(self._floor)
        self._size = size.reshape(-1, self._width)
        self._visible = (size > near).reshape(-1, self._width)
        self._ceiling = float(max(y.max(), -y.min()))
        self._at = np.flatnonzero(np.abs(y - x) > near)
        self._x, self._y, self._step, near = (each.take(self._at) for each in (x, y, step, near))
        self._error = np.abs(self._y - self._x) - np.float32(self._floor)
        self._lost = (np.abs(self._x) > near) & (self._y / self._x < _LOST)
        self._gone = self._lost & (np.abs(self._y) <= near)
        self._flipped = self._lost & (self._y * self._x < 0)

    def count_into(self, strays: Strays) -> None:
        strays.off, strays.lost, strays.ceiling = len(self._at), int(self._lost.sum()), self._ceiling
        strays.largest = np.sort(np.abs(self._x))[-LARGEST_KEPT:].tolist()
        row, column = np.divmod(self._at, self._width)
        shape, columns = self._match.a.shape, self._window[-1]
        if shape[-1] <= _WIDEST:
            strays.columns = np.zeros((4, shape[-1]), np.int64)
            strays.columns[:, columns.start : columns.stop : columns.step] = self._counts(column, axis=0)
            strays.off_by_column = np.bincount(columns.start + columns.step * column, minlength=shape[-1])
        well_off = self._error > _WELL_OFF * self._step
        passes_on = any(map(steps.may_pass_errors_on, (self._match.a, self._match.b)))
        upset = self._upset_rows(row[well_off]) if passes_on else np.zeros(len(self._size), bool)
        counts = self._counts(row, axis=1)
        upset &= counts[2:].max(axis=0) < NEARLY_ALL * counts[0]
        if (lost := is_lost(counts) & ~upset).any():
            strays.rows.append(Lines(flat_positions(self._window[:-1], shape[:-1])[lost], counts[:, lost]))
        calm = ~upset[row]
        strays.upset, strays.upset_error = int(upset.sum()), float(np.square(self._y - self._x)[~calm].sum())
        beyond = self._beyond_calibration()
        tests = {
            "values": self._error > _FAR_OFF * self._step,
            "runs": self._crowded(well_off, _RUN, _WELL_OFF_IN_A_RUN),
            "values, if calibrated": beyond & self._beyond_passing_on(calm) if passes_on else beyond,
        }
        if self._width >= _LEAST_ROW:
            tests["rows"] = self._crowded(well_off & calm, self._width, self._width // 2)
        if passes_on:
            far = self._error > 2 * self._step + _USUAL_IF_CALIBRATED * self._usual
            tests["signs"] = self._crowded(self._flipped & far & calm, _RUN, _WELL_OFF_IN_A_RUN)
            tests["blocks"] = self._crowded(far & calm, _RUN, _FAR_OFF_IN_A_RUN)
        else:
            tests["signs"] = self._crowded(self._flipped, _LONG_RUN, _FLIPPED_IN_A_LONG_RUN)
            tests["outliers"] = (
                self._lost & (np.abs(self._x) > 2 * _LARGE * self._usual) & (self._y / self._x < _NEXT_TO_NOTHING)
            )
        strays.groups = {test: self._group(chosen) for test, chosen in tests.items() if chosen.any()}

    def _upset_rows(self, rows_of_well_off: Array) -> Array:
        upset = np.bincount(rows_of_well_off, minlength=len(self._size)) > max(self._width // 8, _LEAST_UPSET)
        upset[upset] = self._size[upset].max(axis=1) > _OUTLIER * self._usual
        return upset

    def _beyond_passing_on(self, calm: Array) -> Array:
        large = _LARGE * self._usual
        is_far = self._error > np.maximum(_FAR_OFF_IF_PASSED_ON * self._step, 2 * large)
        return np.asarray(np.where(calm, is_far | (self._gone & (self._error > large)), is_far & self._gone))

    def _counts(self, line: Array, axis: int) -> Array:
        visible = self._visible.sum(axis=axis, dtype=np.int32)
        fates = (self._lost, self._gone, self._flipped)
        return np.stack([visible, *(np.bincount(line[fate], minlength=len(visible)) for fate in fates)])

    def _crowded(self, chosen: Array, length: int, least: int) -> Array:
        """Those of `chosen` that have at least `least` of their kind in a run of `length`."""
        run = self._at // length
        return np.asarray(chosen & (np.bincount(run[chosen], minlength=self._visible.size // length + 1)[run] >= least))

    def _beyond_calibration(self) -> Array:
        """A calibrated quantiser shrinks and clips what matters little, and moves the rest to make up for it."""
        size, give = np.maximum(np.abs(self._x), np.abs(self._y)), 0.0
        clipped = np.zeros(len(size), bool)
        for operand in (self._match.a, self._match.b):
            if grain := steps.grain_of(operand):
                give = max(give, grain.give)
                if grain.clips:
                    clipped |= np.minimum(self._x * np.sign(self._y), np.abs(self._y)) >= 0.5 * self._step / grain.step
            elif operand.tensor.weight:
                give = max(give, _MAKERS_GIVE)
        allowed = _FAR_OFF * self._step + give * size + _USUAL_IF_CALIBRATED * self._usual
        return np.asarray((self._error > allowed) & ~clipped)

    def _group(self, chosen: Array) -> Group:
        indices = places.in_tensor(self._at[chosen], self._window)
        error, x, y, step = (each[chosen] for each in (self._error, self._x, self._y, self._step))
        top = int(error.argmax())
        at = tuple(int(axis[top]) for axis in indices)
        worst = Worst(float(error[top]), at, float(x[top]), float(y[top]), float(step[top]))
        return Group(len(error), int(self._gone[chosen].sum()), places.box_of(indices), worst)
