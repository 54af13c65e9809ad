"""Tensors that stop moving, where neither the schedule nor rounding explains it."""

import re
from collections.abc import Iterator

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.findings import Rule
from inspector.operations.history.course import Course, Sign, figure, largest, median

STOPS_MOVING = Rule(
    "stops-moving",
    "warning",
    "values",
    "In a run, a tensor that was being trained stays as it is, or only decays, and no schedule explains it.",
    "It gets no gradient, the optimiser has lost it or skips its steps, or stale weights are being saved.",
    "If it was frozen on purpose, has a schedule of its own or has converged, accept this.",
)

_LEAST_CHANGES = 50
_FINE_ROUNDING = 1e-6
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)
"""A moving average slows down by its own schedule."""
_LONGEST_FADE, _DYING, _FITTED = 6, 0.6, 0.1
_SLOWED, _FADED = 0.3, 0.04
"""Shares of the update that its own earlier pace, and what the others did since, would have a tensor make."""


def stalls(course: Course) -> Iterator[Sign]:
    yield from _halts(course)
    yield from _fades(course)


def _halts(course: Course) -> Iterator[Sign]:
    update, changed, shrinkage = course["update"], course["changed"], course["norm_before"] - course["norm"]
    relative, is_fine = update / course["norm"], course.rounding < _FINE_ROUNDING
    for step in range(2, len(course.steps)):
        now, before = update[:, step], update[:, step - 1]
        only_decays = (now > 0) & (now < 1.02 * shrinkage[:, step]) & (before > 2 * abs(shrinkage[:, step - 1]))
        stopped = (now == 0) | only_decays
        moving = course.is_matrix & ~stopped & (before > 0) & (now > 0)
        if moving.any():
            pace, peers = median(now[moving] / before[moving]), "while other tensors go on"
        elif _has_wound_down(course, update, step):
            continue
        else:
            pace, peers = course.intervals[step] / course.intervals[step - 1], "and no other matrix goes on"
        # In a short type an update below half a rounding step is lost, and a norm's values all get there together.
        is_visible = np.where(
            course.is_matrix,
            changed[:, step - 1] * min(pace, 1) ** 2 > _LEAST_CHANGES,
            is_fine & (changed[:, step - 1] == course.counts) & (relative[:, step - 1] * pace > 1e-4),
        )
        for tensor in np.flatnonzero(
            stopped & is_visible & course.is_trained & (now < _SLOWED * pace * before)
        ).tolist():
            how = "only shrinks, as under weight decay alone" if only_decays[tensor] else "has not changed"
            fact = f"{how}, after moving by {figure(before[tensor])} the step before, {peers}"
            yield _sign(course, tensor, step, fact)


def _fades(course: Course) -> Iterator[Sign]:
    """With a gradient of zero, momentum carries a matrix on for a while. The onset is where it clearly lags."""
    update, changed, decays = course["update"], course["changed"], _only_decays(course)
    was_trained = update > 2 * (course["norm_before"] - course["norm"])
    is_idle = ~was_trained | (update < course.rounding[:, None] * course["norm"] / 2)
    is_average = np.array([bool(_AVERAGE.search(weight.name)) for weight in course.weights])
    for start in range(1, len(course.steps) - 1):
        lagging = course.is_matrix & ~is_average & was_trained[:, start]
        shares = np.ones((len(update), _LONGEST_FADE + 1))
        for later, step in enumerate(range(start + 1, len(course.steps))[:_LONGEST_FADE], 1):
            fall = update[:, step] / update[:, start]
            pace = _pace(course, fall[course.is_matrix & ~decays[:, step]], start, step)
            # A short type loses more of each update as they get smaller.
            expected = np.where(course.rounding < _FINE_ROUNDING, pace, pace * min(pace, 1) ** 0.5)
            share = shares[:, later] = fall / expected
            # Momentum dies away at every step until decay and rounding are left. A lower learning rate is one drop.
            lagging &= (share < _DYING * shares[:, later - 1]) | is_idle[:, step] & (share < _SLOWED)
            lagging &= changed[:, start] * min(pace, 1) ** 2 > _LEAST_CHANGES
            if not lagging.any():
                break
            has_faded = (share < _FADED) & (later > 1) | decays[:, step] & (share < _SLOWED)
            for tensor in np.flatnonzero(lagging & has_faded).tolist():
                went = ", ".join(map(figure, update[tensor, start : step + 1]))
                end = "and then it only decays" if decays[tensor, step] else "which the run's own pace does not explain"
                onset = start + 1 + int(np.argmax(shares[tensor, 1:] < _SLOWED))
                yield _sign(course, tensor, onset, f"comes to a stop: its updates went {went}, {end}")
            lagging &= ~has_faded


def _only_decays(course: Course) -> Array:
    """Whether an update is no more than the loss of norm, and the rounding that comes with it."""
    norm, shrinkage = course["norm"], course["norm_before"] - course["norm"]
    spacing = course.rounding[:, None] * norm
    rounding = np.minimum(shrinkage * spacing, spacing**2 / 4)
    is_explained = course["update"] ** 2 < (1.02 * shrinkage) ** 2 + rounding
    return np.asarray(is_explained & (shrinkage > 0) & (course["changed"] > _LEAST_CHANGES))


def _pace(course: Course, falls: Array, start: int, step: int) -> float:
    """How a matrix in training would have slowed: as the liveliest others did, or as the learning rate did."""
    falls, longer = falls[np.isfinite(falls)], 1 / float(course.stretch(start, step))
    by_others = min(np.quantile(falls, 0.9), longer) if falls.size else longer
    # Once the data are fitted, the gradients vanish whatever the learning rate.
    by_rate = np.nan if course.loss_left[step] < _FITTED else np.minimum(course.rates[step] / course.rates[start], 1)
    return float(np.fmax(by_others, by_rate * longer))


def _sign(course: Course, tensor: int, step: int, fact: str) -> Sign:
    if "expert" in course.weights[tensor].name:
        fact += ". The router may be sending this expert no tokens"
    return Sign(STOPS_MOVING, tensor, step, float(course.counts[tensor]), fact)


def _has_wound_down(course: Course, update: Array, step: int) -> bool:
    """Whether the learning rate has run out, by the log or else by the updates."""
    rates = course.rates
    if not np.isnan(rates[step]):
        return bool(rates[step] <= 1e-3 * largest(rates[: step + 1]))
    paces = np.array([median(each[each > 0]) for each in update[course.is_matrix, :step].T]) / course.intervals[:step]
    return bool(paces[-1] < 0.6 * paces[-2] and paces[-1] < 0.35 * largest(paces))
