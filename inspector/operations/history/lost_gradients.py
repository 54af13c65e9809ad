"""Weights that get no gradient any more, although momentum and weight decay still move them."""

import re
from collections.abc import Iterator
from itertools import dropwhile, groupby

import numpy as np

from inspector.core.dtypes import Array
from inspector.operations.history.course import FINE_ROUNDING, LEAST_CHANGES, Course, Sign, figure, largest
from inspector.operations.history.stalls import STOPS_MOVING, stop_sign

_AVERAGE = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)
"""A moving average slows down by its own schedule."""
_LONGEST_FADE, _DYING = 6, 0.6
_SLOWED, _DECAYED, _FADED = 0.3, 0.1, 0.04
"""Shares of the update that its own earlier pace, and what the others did since, would have a tensor make."""
_STRAIGHT, _WINDING = 0.001, 0.05
"""One less the cosine of two updates in a row."""
_LEAST_ZEROS, _CHANCE = 3, 0.002


def signs(course: Course) -> Iterator[Sign]:
    yield from _fades(course)
    yield from _decays(course)
    yield from _coasts(course)
    yield from _logged(course)


def _fades(course: Course) -> Iterator[Sign]:
    """With a gradient of zero, momentum carries a matrix on for a while. The onset is where it clearly lags."""
    update, changed, decays = course["update"], course["changed"], course.only_decays
    was_trained = update > 2 * course.shrinkage
    is_idle = ~was_trained | (update < course.rounding[:, None] * course["norm"] / 2)
    is_average = _is_average(course)
    for start in range(1, len(course.steps) - 1):
        lagging = course.is_matrix & ~is_average & was_trained[:, start]
        shares = np.ones((len(update), _LONGEST_FADE + 1))
        for later, step in enumerate(range(start + 1, len(course.steps))[:_LONGEST_FADE], 1):
            fall = update[:, step] / update[:, start]
            pace = _pace(course, fall[course.is_matrix & ~decays[:, step]], start, step)
            # A short type loses more of each update as they get smaller.
            expected = np.where(course.rounding < FINE_ROUNDING, pace, pace * min(pace, 1) ** 0.5)
            share = shares[:, later] = fall / expected
            # Momentum dies away at every step until decay and rounding are left. A lower learning rate is one drop.
            lagging &= (share < _DYING * shares[:, later - 1]) | is_idle[:, step] & (share < _SLOWED)
            lagging &= changed[:, start] * min(pace, 1) ** 2 > LEAST_CHANGES
            if not lagging.any():
                break
            has_faded = (share < _FADED) & (later > 1) | decays[:, step] & (share < _SLOWED)
            for tensor in np.flatnonzero(lagging & has_faded).tolist():
                went = ", ".join(map(figure, update[tensor, start : step + 1]))
                end = "and then it only decays" if decays[tensor, step] else "which the run's own pace does not explain"
                onset = start + 1 + int(np.argmax(shares[tensor, 1:] < _SLOWED))
                yield stop_sign(course, tensor, onset, f"comes to a stop: its updates went {went}, {end}")
            lagging &= ~has_faded


def _decays(course: Course) -> Iterator[Sign]:
    """The learning rate scales decay and gradient alike, so no schedule leaves the one without the other."""
    turns, shrinkage, decays = course.turns, course.shrinkage, course.only_decays
    moving = course.is_matrix & (largest(course["update"]) > 0)
    if len(course.steps) > 1 and (turns < _DECAYED * shrinkage)[moving, 1:].all():
        for tensor in np.flatnonzero(moving).tolist():
            yield stop_sign(
                course, tensor, 1, "only shrinks, as under weight decay alone, and no matrix is ever trained"
            )
    lasts = decays & np.append(decays[:, 1:], decays[:, -1:], axis=1) & ~course.is_fitted
    # In a short type, a norm's values are all alike, and are rounded down together.
    is_judged = course.is_matrix | course.is_trained & (course.rounding < FINE_ROUNDING)
    for tensor, step in np.argwhere(is_judged[:, None] & lasts & ~np.roll(lasts, 1, axis=1)).tolist():
        slower = np.fmin(course.rates[step] / course.rates[: step + 1], 1)
        paces = turns[tensor, : step + 1] * course.stretch(step, slice(step + 1)) * slower
        onset = step
        while onset > 2 and paces[onset - 1] < _DYING * paces[onset - 2]:
            onset -= 1
        # Where rounding hides what is left of the gradient, it must have been far stronger than the decay.
        is_pure = (turns[tensor, step : step + 2] < _DECAYED * shrinkage[tensor, step : step + 2]).any()
        was_trained = turns[tensor, onset - 1] > abs(shrinkage[tensor, onset - 1]) * (0.5 if is_pure else 5)
        if was_trained and paces[step] < _DECAYED * paces[onset - 1]:
            went = ", ".join(map(figure, course["update"][tensor, onset - 1 : step + 1]))
            yield stop_sign(
                course, tensor, onset, f"only shrinks, as under weight decay alone: its updates went {went}"
            )


def _coasts(course: Course) -> Iterator[Sign]:
    """Without new gradients, momentum leads on in a straight line. Under Lion it does so at full speed."""
    cosines, growth, is_fitted = course.cosines, course["norm"] / course["norm_before"], course.is_fitted
    is_seen = (course.turns > 10 * course.rounding[:, None] * course["norm"]) & (course["added"] == 0)
    is_seen[:, 1:] &= np.diff(course.rows["basis"]) == 0
    for tensor in np.flatnonzero(course.is_matrix & ~_is_average(course)).tolist():
        sketches = course.rows["sketch"][tensor].astype(float)
        # The ways to each step and on from it, less what lies along its own values, as weight decay does.
        to = (cosines[tensor] / growth[tensor])[1:-1, None] * sketches[1:-1] - sketches[:-2]
        on = sketches[2:] - (cosines[tensor] * growth[tensor])[2:, None] * sketches[1:-1]
        bends = 1 - (to * on).sum(axis=1) / np.linalg.norm(to, axis=1) / np.linalg.norm(on, axis=1)
        bends = np.append(np.nan, np.where(is_seen[tensor, 1:-1] & is_seen[tensor, 2:], bends, np.nan))
        # Early in a run, attention may pass through such a stretch and bend again.
        goes_on = ~(np.append(bends[1:], 0) > 2 * _STRAIGHT)
        for step in np.flatnonzero((bends < _STRAIGHT) & goes_on & ~is_fitted[1:]).tolist():
            if largest(bends[max(step - _LONGEST_FADE, 0) : step]) > _WINDING:
                following = course.steps[step + 1].label
                fact = f"moves by momentum alone: its updates to here and on to {following} point the very same way"
                yield stop_sign(course, tensor, step, fact)
                break


def _logged(course: Course) -> Iterator[Sign]:
    """A gradient norm that stays at exactly zero. One that was never anything else is not being measured."""
    if np.isnan(course.rates).all() or len(course.steps) < 2:
        return
    entries = list(dropwhile(lambda each: not each.grad_norm, (e for e in course.log if e.grad_norm is not None)))
    all_zeros = sum(each.grad_norm == 0 for each in entries)
    named = course.is_matrix if course.is_matrix.any() else course.is_trained
    has_moved = named & (largest(course["update"]) > 0)
    # The log is the plainest evidence, so it leads.
    strengths = 2 * course.counts.max() + course.counts
    for is_zero, group in groupby(entries, lambda each: each.grad_norm == 0):
        zeros = [each.step for each in group]
        step = int(np.searchsorted(course.times, zeros[0]))
        if not is_zero or len(zeros) < _LEAST_ZEROS or step == len(course.steps) or zeros[-1] < course.times[0]:
            continue
        # Some batches have nothing to teach, as when all their rewards are equal, and a few may come in a row.
        elsewhere = (all_zeros - len(zeros)) / (len(entries) - len(zeros))
        is_chance = len(entries) * elsewhere ** len(zeros) > _CHANCE
        is_long = zeros[-1] == entries[-1].step or zeros[-1] - zeros[0] >= course.intervals[max(step, 1)]
        if is_long and not is_chance:
            fact = f"gets no gradient: the logged norm is 0 from training step {zeros[0]:,} to {zeros[-1]:,}"
            for tensor in np.flatnonzero(has_moved if has_moved.any() else named).tolist():
                yield Sign(STOPS_MOVING, tensor, step, strengths[tensor], fact)


def _is_average(course: Course) -> Array:
    return np.array([bool(_AVERAGE.search(weight.name)) for weight in course.weights])


def _pace(course: Course, falls: Array, start: int, step: int) -> float:
    """How a matrix in training would have slowed: as the liveliest others did, or as the learning rate did."""
    falls, longer = falls[np.isfinite(falls)], 1 / float(course.stretch(start, step))
    by_others = min(np.quantile(falls, 0.9), longer) if falls.size else longer
    # Once the data are fitted, the gradients vanish whatever the learning rate.
    by_rate = np.nan if course.is_fitted[step] else np.minimum(course.rates[step] / course.rates[start], 1)
    return float(np.fmax(by_others, by_rate * longer))
