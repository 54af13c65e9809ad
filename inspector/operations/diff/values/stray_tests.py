"""The tests that pick out, in one window of a quantised pair, the values that rounding does not explain."""

import math
from functools import cached_property

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.views import as_float32
from inspector.core.windows import Window
from inspector.operations.diff.operand import Match
from inspector.operations.diff.values import forced, steps
from inspector.operations.diff.values.runs import Runs
from inspector.operations.diff.values.sieve import Allowance, count, sift

# In steps.
_WELL_OFF, _FAR_OFF = 1.2, 3.0
# GPTQ passes each rounding error on to the rest of the row, so that a value can end up several steps away.
_FAR_OFF_IF_PASSED_ON, _LARGE, _OUTLIER = 12.0, 4.0, 5.0
# Scales are rounded too, and the smallest vanish. An error below both of these counts for nothing.
_FLOOR_OF_USUAL, _LEAST_FLOOR = 0.05, 2e-4
_USUAL_IF_CALIBRATED = 0.5
_MAKERS_GIVE = 0.6
_LOST, _NEXT_TO_NOTHING = 0.3, 0.1
_SHORT_RUN, _RUN, _WELL_OFF_IN_A_RUN, _FAR_OFF_IN_A_RUN = 16, 32, 6, 12
_LONG_RUN, _FLIPPED_IN_A_LONG_RUN, _SWOLLEN_IN_A_LONG_RUN = 256, 32, 24
# Grids with wider steps than this swell an outlier's neighbours, and flip them, by themselves.
_WIDEST_STEP_THAT_KEEPS_SIZES = 0.5
_LEAST_UPSET, _LEAST_ROW, _LONGEST_END = 96, 128, 128
_BELOW_THE_CEILING = 0.9


class OffValues:
    """Nearly every value is within its step, so all tests work on the few that are not. Those lie `at` flat positions.

    `x` is the original's value, and `y` the rounded one.
    """

    def __init__(
        self,
        match: Match,
        window: Window,
        readings: tuple[steps.Reading, steps.Reading],
        usual: float,
        slack: float,
        compiled: bool,
    ) -> None:
        """The original's reading comes first."""
        self._match, self._window, self._width = match, window, len(window[-1])
        self._axis, self._usual = steps.block_axis(match), usual
        self._grains = [grain for each in (match.a, match.b) if (grain := steps.grain_of(each))]
        original, rounded = readings
        self._stored_x, self._all_y = original.values.reshape(-1), as_float32(rounded.values).reshape(-1)
        floor = max(_FLOOR_OF_USUAL * usual, _LEAST_FLOOR)
        allowance = Allowance(*steps.added(readings), np.float32(slack), np.float32(floor))
        x, y = (each.reshape(-1, self._width) for each in (self._stored_x, self._all_y))
        self.at, self.visible_by_row, self.visible_by_column, self.ceiling = sift(x, y, allowance, compiled)
        self._forced = self._departures(allowance, floor) if original.steps is None else None
        if self._forced:
            self.at = np.flatnonzero(self._forced.codes | self._forced.scales)
        self.row, self.column = np.divmod(self.at, self._width)
        self.x, self.y = as_float32(self._stored_x.take(self.at)), self._all_y.take(self.at)
        self.step = allowance.step(np.abs(self.x), self.at)
        near = allowance.near(self.step)
        self.error = np.abs(self.y - self.x) - np.float32(floor)
        self.lost = (np.abs(self.x) > near) & (self.y / self.x < _LOST)
        if self._forced:
            self.lost &= self._forced.codes[self.at]
        self.gone = self.lost & (np.abs(self.y) <= near)
        self.flipped = self.lost & (self.y * self.x < 0)
        self._well_off = self.error > _WELL_OFF * self.step
        self._passes_on = any(map(steps.may_pass_errors_on, (match.a, match.b)))

    def _runs(self, length: int) -> Runs:
        return Runs(self._window, self._axis, length)

    @cached_property
    def _all_x(self) -> Array:
        return as_float32(self._stored_x)

    @cached_property
    def _size(self) -> Array:
        return np.asarray(np.abs(self._all_x).reshape(-1, self._width))

    def _departures(self, allowance: Allowance, floor: float) -> forced.Departures | None:
        if not steps.has_kind(self._match, steps.SIGNS_ONLY + steps.TERNARY):
            return None
        size = self._size.reshape(-1)
        if steps.has_kind(self._match, steps.SIGNS_ONLY):
            return forced.of_signs(self._all_x, self._all_y, size, self._runs(self._grains[0].block), floor)
        return forced.of_ternary(self._all_x, self._all_y, size, allowance.step(size), floor)

    def is_confirmed(self) -> bool:
        """Whether the window holds just what its quantiser had to write, however far off that is."""
        return self._forced is not None and self._forced.is_complete and not len(self.at)

    def opposed_by_column(self) -> Array:
        """How many values have the other sign, however small they are."""
        return count((self._all_x * self._all_y < 0).reshape(-1, self._width), axis=0)

    def upset_rows(self) -> Array:
        """Those that GPTQ may have rewritten to make up for an outlier."""
        if not self._passes_on:
            return np.zeros(len(self.visible_by_row), bool)
        upset = np.bincount(self.row[self._well_off], minlength=len(self._size)) > max(self._width // 8, _LEAST_UPSET)
        upset[upset] = self._size[upset].max(axis=1) > _OUTLIER * self._usual
        return upset

    def shrunk_outliers(self) -> Array:
        """What an importance matrix does to the large weights of an input that it calls idle."""
        if not steps.give_of(self._match):
            return np.zeros(len(self.at), bool)
        is_large = np.abs(self.x) > np.maximum(_OUTLIER * self._usual, np.abs(self.y))
        return np.asarray(is_large & (self.error > _FAR_OFF * self.step))

    def picked(self, calm: Array) -> dict[str, Array]:
        """What each test picks out. `calm` values lie outside the upset rows."""
        if self._forced:
            return {"codes": self._forced.codes[self.at], "scales": self._forced.scales[self.at]}
        if self._passes_on:
            calm = calm & ~self._ends_an_outliers_row()
        beyond = self._beyond_calibration()
        tests = {
            "values": self.error > _FAR_OFF * self.step,
            "runs": self._crowded(self._well_off, _RUN, _WELL_OFF_IN_A_RUN),
            "values, if calibrated": beyond & self._beyond_passing_on(calm) if self._passes_on else beyond,
        }
        if self._width >= _LEAST_ROW:
            chosen = self._well_off & calm
            tests["rows"] = chosen & (np.bincount(self.row, chosen) >= self._width // 2)[self.row]
        if self._passes_on:
            far = self.error > 2 * self.step + _USUAL_IF_CALIBRATED * self._usual
            tests["signs"] = self._crowded(self.flipped & far & calm, _RUN, _WELL_OFF_IN_A_RUN)
            crowded = self._crowded(far, _RUN, _FAR_OFF_IN_A_RUN)
            tests["blocks"] = (crowded & calm) | self._around_lost_outliers(
                self._worse_than_zeros(crowded & ~calm, _RUN)
            )
            return tests
        tests["signs"] = self._crowded(self.flipped, _LONG_RUN, _FLIPPED_IN_A_LONG_RUN)
        is_outlier = self.lost & (np.abs(self.x) > 2 * np.maximum(_LARGE * self._usual, self.step))
        tests["outliers"] = is_outlier & (self.y / self.x < _NEXT_TO_NOTHING)
        if all(grain.step < _WIDEST_STEP_THAT_KEEPS_SIZES for grain in self._grains):
            # Random codes can widen their own step until no sign or value is off by it.
            swollen = self._well_off & (np.abs(self.y) > 2 * np.abs(self.x))
            crowded = self._crowded(swollen, _LONG_RUN, _SWOLLEN_IN_A_LONG_RUN)
            tests["blocks"] = self._worse_than_zeros(crowded, _LONG_RUN)
        else:
            tests["signs"] = self._worse_than_zeros(tests["signs"], _LONG_RUN)
        return tests

    def _crowded(self, chosen: Array, length: int, least: int) -> Array:
        return self._runs(length).crowded(self.at, chosen, least)

    def _worse_than_zeros(self, chosen: Array, length: int) -> Array:
        """Those of `chosen` whose run would be nearer to the original if it were empty."""
        if not chosen.any():
            return chosen
        runs = self._runs(length)
        is_worse = runs.reduce(np.add, np.square(self._all_y - self._all_x) - np.square(self._all_x)) > 0
        return np.asarray(chosen & is_worse[runs.of(self.at)])

    def _ends_an_outliers_row(self) -> Array:
        """Where GPTQ takes the columns in order, the last few must make up for all that is left."""
        width, columns = self._match.a.shape[-1], self._window[-1]
        at_end = columns.start + columns.step * self.column >= width - min(width // 8, _LONGEST_END)
        rows = self.row[at_end & self._well_off]
        has_outlier = np.zeros(len(self._size), bool)
        has_outlier[rows] = True
        has_outlier[has_outlier] = self._size[has_outlier].max(axis=1) > 2 * _LARGE * self._usual
        return np.asarray(at_end & has_outlier[self.row])

    def _around_lost_outliers(self, chosen: Array) -> Array:
        """GPTQ may rewrite all of an outlier's neighbours to make up for it, but it keeps the outlier."""
        if not chosen.any():
            return chosen
        is_outlier = np.abs(self.x) >= self._size.max(axis=1)[self.row]
        run = self._runs(2 * _RUN).of(self.at)
        return np.asarray(chosen & np.isin(run, run[is_outlier & (self.error > _FAR_OFF * self.step)]))

    def _beyond_passing_on(self, calm: Array) -> Array:
        large = _LARGE * self._usual
        is_far = self.error > np.maximum(_FAR_OFF_IF_PASSED_ON * self.step, 2 * large)
        return np.asarray(np.where(calm, is_far | (self.gone & (self.error > large)), is_far & self.gone))

    def _beyond_calibration(self) -> Array:
        """A calibrated quantiser shrinks and clips what matters little, and moves the rest to make up for it."""
        give = grain_give = steps.give_of(self._match)
        if any(each.tensor.weight and not steps.grain_of(each) for each in (self._match.a, self._match.b)):
            give = max(give, _MAKERS_GIVE)
        if math.isinf(give):
            return np.zeros(len(self.at), bool)
        size = np.maximum(np.abs(self.x), np.abs(self.y))
        beyond = self.error > _FAR_OFF * self.step + give * size + _USUAL_IF_CALIBRATED * self._usual
        if grain_give and beyond.any():
            beyond &= ~self._clipped_to_neighbours()
        return np.asarray(beyond)

    def _clipped_to_neighbours(self) -> Array:
        """The scale of a run may be fitted to all but its idle input, whose weight then takes the outermost level.

        A weight that was lost lies at zero instead, and one that was clamped at the ceiling of the whole tensor.
        """
        runs = self._runs(_SHORT_RUN)
        run = runs.of(self.at)
        high, low = (runs.reduce(extreme, self._all_y)[run] for extreme in (np.maximum, np.minimum))
        is_outermost = np.where(self.x > 0, (self.x > high) & (self.y >= high), (self.x < low) & (self.y <= low))
        kept = self.y * np.sign(self.x)
        clipped = is_outermost & (kept >= self.step / 2) & (kept < _BELOW_THE_CEILING * self.ceiling)
        for grain in self._grains:
            if grain.clips:
                clipped |= np.minimum(self.x * np.sign(self.y), np.abs(self.y)) >= 0.5 * self.step / grain.step
        return np.asarray(clipped)
