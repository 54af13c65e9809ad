"""Tensors that leave their trend: by their size, by the size of their updates, or by being replaced."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.findings import Rule
from inspector.operations.history.course import Course, Sign, figure, largest, median

LEAVES_TREND = Rule(
    "leaves-trend",
    "error",
    "values",
    "In a run, a tensor's norm or largest magnitude grows faster than warm-up could explain, or its norm collapses.",
    "That is how a run blows up, often while every value still looks ordinary.",
    "Resume from an earlier step, and look at the learning rate, clipping and data in between.",
)
UPDATE_SURGE = Rule(
    "update-surge",
    "warning",
    "values",
    "In a run, a tensor moves several times further than its earlier updates and its peers' would have it, "
    "or suddenly grows by a third.",
    "A leap of the learning rate, a bad batch or a layer that was initialised again undoes what was learnt.",
    "Look at the learning rate and the data in between, and at what was loaded if the run was resumed.",
)
STARTS_OVER = Rule(
    "starts-over",
    "error",
    "values",
    "In a run, most of the matrices that move have nothing in common with their values at the step before.",
    "The run was resumed without loading its weights, or the step is of another run.",
    "Check what was loaded, and resume from the step before.",
)

_STEEPEST_POWER = 4
"""From zero, under a rising learning rate, a norm grows with the square of the time, and an adapter's faster still."""
_RECENT = 3
_SURGE, _LONE_SURGE, _FALSE_START = 3.0, 3.5, 5.0
_VECTORS_LEEWAY = 2.5
_ORDINARY_VALUE = 0.005
"""Matrices that do not start from zero start above this."""


def departures(course: Course) -> Iterator[Sign]:
    trend = _Trend(course)
    for step in range(1, len(course.steps)):
        yield from trend.fresh_starts(step)
        yield from trend.sizes(step)
        yield from trend.surges(step)
    yield from _false_starts(course)


def _false_starts(course: Course) -> Iterator[Sign]:
    """The first interval has no past, so it is held against what follows. A run does move fastest at its start."""
    if len(course.steps) < 3 or not course.is_timed or not course.times[0]:
        return
    update, sizes = course["update"], np.fmin(course["norm"][:, 1], course["norm_before"][:, 1])
    leap = update[:, 1] / np.where(update[:, 2] > 0, update[:, 2] * course.stretch(1, 2), np.nan)
    if not (known := leap[course.is_matrix & (leap > 0)]).size:
        return
    is_odd = leap > _FALSE_START * np.clip(np.quantile(known, 0.2), 1, _FALSE_START)
    for tensor in np.flatnonzero(course.is_matrix & is_odd & (update[:, 1] > 0.7 * sizes)).tolist():
        went = ", ".join(map(figure, update[tensor, 1:4]))
        fact = f"is far from its values of {course.steps[0].label}, so one of the two is odd: its updates went {went}"
        yield Sign(UPDATE_SURGE, tensor, 1, float(leap[tensor]), fact)


def leaps(course: Course) -> Iterator[Sign]:
    """Of size alone, at the last step."""
    return _Trend(course).sizes(len(course.steps) - 1)


class _Trend:
    def __init__(self, course: Course) -> None:
        self._course = course
        self._norm, self._before, self._update = course["norm"], course["norm_before"], course["update"]
        self._peak, self._basis = course["max_abs"], course["basis"]
        self._leeway = np.where(course.is_matrix, 1, _VECTORS_LEEWAY)
        # A tensor's clock starts when it first moves, which for an unfrozen layer is late.
        last_still = np.maximum(np.argmax(self._update > 0, axis=1) - 1, 0)
        self._born = np.where(last_still > 0, course.times[last_still], 0)

    def _ages(self, step: int) -> Array:
        """How many times older each tensor is than at the step before."""
        now, before = (self._course.times[each] - self._born for each in (step, step - 1))
        return np.where(before > 0, now / before, np.inf)

    def _expected(self, step: int, first: int = 0) -> Array:
        """The largest earlier update, over an interval as long as this one."""
        earlier = largest(self._update[:, first:step] * self._course.stretch(step, slice(first, step)))
        # In a short type, a tensor that barely moves does so by fits and starts.
        return np.where(earlier > 0, np.maximum(earlier, self._course.rounding * self._before[:, step] / 2), np.nan)

    def sizes(self, step: int) -> Iterator[Sign]:
        course, norm, before = self._course, self._norm[:, step], self._before[:, step]
        growth, explained = norm / before, self._ages(step) ** _STEEPEST_POWER
        surge = self._update[:, step] / self._expected(step)
        is_record = norm > 1.3 * largest(self._norm[:, :step])
        # A layer may have been unfrozen just before its first interval ended.
        has_trend = (self._born == 0) | ((self._update[:, :step] > 0).sum(axis=1) > 1)
        speeds_up = (growth > explained) | (surge > self._warm_up(step) ** (_STEEPEST_POWER - 1))
        # With no earlier update to go by, only a leap far beyond its peers' or any warm-up's counts.
        bound = np.minimum(10 * np.fmax(self._of_like(step), 1), np.maximum(explained, 5))
        alone = np.isnan(surge) & (before > 0) & course.is_matrix & (growth > bound)
        alone |= np.isnan(surge) & self._outgrow_their_start(step)
        # Under a rising learning rate, a sound matrix may once grow by a third while gathering a little speed.
        has_grown_before = self._norm[:, step - 1] > 1.3 * self._before[:, step - 1]
        is_marked = (surge > 2) | (growth > 1.6 * self._leeway) | has_grown_before
        grown = has_trend & speeds_up & is_record & is_marked & (growth > 1.3 * self._leeway) & (surge > 1.3)
        # What starts from zero may multiply until it has an ordinary size.
        is_large = (norm > _ORDINARY_VALUE * self._leeway * np.sqrt(course.counts)) | (growth > 10 * self._leeway)
        grown = grown & is_large | alone
        earlier_fall = largest(self._before[:, :step] / self._norm[:, :step]) ** self._stretch(step)
        fallen = (growth < 0.5 / self._leeway**2) & (1 / growth > 1.5 * earlier_fall) | (norm == 0) & (before > 0)
        # A few sound matrices grow so when they find their role. One that goes on is an error at a later step.
        is_modest = grown & (growth < 1.6 * self._leeway) & (norm < 2 * self._norm[:, max(step - _RECENT, 0)])
        is_modest &= 2 * grown[course.is_matrix].sum() <= course.is_matrix.sum()
        for tensor in np.flatnonzero((grown | fallen) & course.is_trained).tolist():
            sign = self._sign(tensor, step, abs(np.log(growth[tensor])) / self._leeway[tensor], "norm", self._norm)
            yield replace(sign, rule=UPDATE_SURGE) if is_modest[tensor] else sign
        same = self._basis[:, :step] == self._basis[:, step, None]
        leap = self._peak[:, step] / largest(np.where(same, self._peak[:, :step], np.nan))
        spiked = (
            (leap > (4 if step > 1 else 20) * self._leeway)
            & (leap > np.minimum(explained, 100))
            & (leap > 3 * growth)
            & ~grown
        )
        for tensor in np.flatnonzero(spiked & np.isfinite(leap) & course.is_trained).tolist():
            yield self._sign(tensor, step, 0, "largest magnitude", self._peak)

    def _outgrow_their_start(self, step: int) -> Array:
        """Matrices of an ordinary size, if most of them grow faster than a linear warm-up from zero could make them."""
        course, before = self._course, self._before[:, step]
        is_fast = self._norm[:, step] / before > np.maximum(1.25 * self._ages(step) ** 2, 3)
        is_fast &= course.is_matrix & (before > _ORDINARY_VALUE * np.sqrt(course.counts))
        return np.asarray(is_fast & (2 * is_fast.sum() > course.is_matrix.sum()))

    def _of_like(self, step: int) -> Array:
        """The growth of the matrices that started about as small: an adapter's B, say, and not its A."""
        course, before = self._course, self._before[:, step]
        scale = np.floor(np.log10(before / np.sqrt(course.counts)))
        growth, found = self._norm[:, step] / before, np.full(len(before), np.nan)
        for each in np.unique(scale[np.isfinite(scale)]):
            found[scale == each] = median(growth[course.is_matrix & (abs(scale - each) <= 1)])
        return found

    def _stretch(self, step: int) -> float:
        intervals = self._course.intervals
        return float(max(intervals[step] / np.nanmin(intervals[1 : step + 1]), 1))

    def _sign(self, tensor: int, step: int, strength: float, what: str, values: Array) -> Sign:
        shown = values[tensor, max(step - _RECENT, 0) : step + 1]
        fact = f"leaves its trend: its {what} went {', '.join(map(figure, shown[~np.isnan(shown)]))}"
        return Sign(LEAVES_TREND, tensor, step, strength, fact)

    def surges(self, step: int) -> Iterator[Sign]:
        course, update = self._course, self._update[:, step]
        surge = update / self._expected(step)
        together = surge / self._warm_up(step) > _SURGE * (1 if self._is_steady(step) else 3)
        if together[course.is_matrix].sum() * 2 <= (surge[course.is_matrix] > 0).sum() or self._is_scheduled(step):
            together[:] = False
        lately = update / self._expected(step, max(step - _RECENT, 0))
        each_value = update / np.sqrt(course.counts)
        # One short interval of movement is no trend: the layer may have been unfrozen just before it ended.
        has_trend = (self._update[:, :step] > 0).sum(axis=1) > 1
        alone = has_trend & (lately > _LONE_SURGE * self._leeway * np.fmax(course.of_peers(lately), 0.7))
        alone &= each_value > 2 * self._leeway * course.of_peers(each_value)
        replaced = self._replaced(step)
        for tensor in np.flatnonzero((together | alone | replaced) & course.is_trained).tolist():
            before = f", after {figure(self._update[tensor, step - 1])} the step before" if step > 1 else ""
            fact = f"moved by {figure(update[tensor])}{before}"
            peers = "; most matrices surged" if together[tensor] else "; its peers kept their pace"
            if replaced[tensor]:
                peers = ", and has little in common with its earlier values"
            strength = np.nan_to_num(lately[tensor], nan=np.inf) * course.is_matrix[tensor]
            yield Sign(
                UPDATE_SURGE,
                tensor,
                step,
                float(np.nan_to_num(strength)),
                fact + (peers if course.is_matrix.sum() > 1 else ""),
            )

    def fresh_starts(self, step: int) -> Iterator[Sign]:
        course, unrelated = self._course, self._unrelated(step)
        if course.is_timed and 2 * unrelated.sum() > max((self._update[course.is_matrix, step] > 0).sum(), 2):
            earlier, cosine = self._usual_cosines(step), course.cosines[:, step]
            usual = "after {:.2f} the step before" if step > 1 else "against {:.2f} later on"
            for tensor in np.flatnonzero(unrelated).tolist():
                fact = (
                    f"has nothing in common with its values of {course.steps[step - 1].label}: "
                    f"their cosine is {cosine[tensor]:.2f}, {usual.format(earlier[tensor])}"
                )
                yield Sign(STARTS_OVER, tensor, step, float(course.counts[tensor]), fact)

    def _unrelated(self, step: int) -> Array:
        """Matrices as far from what they were as a new random draw, which no longer or faster interval explains."""
        course = self._course
        earlier, cosine = self._usual_cosines(step), course.cosines[:, step]
        # A run moves fastest at its start.
        other, faster = (step - 1, self._warm_up(step) ** 2) if step > 1 else (min(2, len(course.steps) - 1), 4)
        least = earlier ** (np.maximum(course.stretch(step, other), 1) * faster)
        is_random = abs(cosine) < 0.05 + 3 / np.sqrt(course.counts)
        return np.asarray(is_random & (least > 0.3) & (earlier > 0) & self._kept_their_size(step))

    def _replaced(self, step: int) -> Array:
        """Matrices that have little in common with what they were, unlike before."""
        earlier, cosine = self._usual_cosines(step), self._course.cosines[:, step]
        is_new = (cosine < 0.3) & (earlier > 0.8) & self._kept_their_size(step)
        return np.asarray(is_new & (median(cosine[self._course.is_matrix]) > 0.8) | self._unrelated(step))

    def _usual_cosines(self, step: int) -> Array:
        """Those of the interval before. The first interval has only those after it, of which one may be a way back."""
        cosines = self._course.cosines
        return cosines[:, step - 1] if step > 1 else largest(cosines[:, 2:4])

    def _kept_their_size(self, step: int) -> Array:
        """Of matrices. One that was tiny soon outgrows its start."""
        return np.asarray(self._course.is_matrix & (self._norm[:, step] < 2 * self._before[:, step]))

    def _is_steady(self, step: int) -> bool:
        """Not if the intervals are unknown, or if the updates have died down and no log rules out a restart."""
        course = self._course
        last = median((self._expected(step, step - 1) / self._expected(step))[course.is_matrix])
        return course.is_timed and (last > 0.4 or not np.isnan(course.rates[step]))

    def _warm_up(self, step: int) -> Array:
        """How much faster than in the interval before a linear warm-up would move each tensor."""
        times = self._course.times
        now, before = ((times[max(each - 1, 0)] + times[each]) / 2 - self._born for each in (step, step - 1))
        return np.where(before > 0, now / before, np.inf)

    def _is_scheduled(self, step: int) -> bool:
        """A restart: the logged learning rate rose, but only to where it had been."""
        course = self._course
        rates = [each.learning_rate or 0 for each in course.log if each.step <= course.times[step - 1]]
        seen = largest(course.rates[1:step])
        return bool(rates) and bool(2 * seen < course.rates[step] <= max(rates))
