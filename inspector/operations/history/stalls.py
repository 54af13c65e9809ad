"""Tensors that stop moving, where neither the schedule nor rounding explains it."""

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
    "If it was frozen on purpose, accept this.",
)

_LEAST_CHANGES = 50
_FINE_ROUNDING = 1e-6


def stalls(course: Course) -> Iterator[Sign]:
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
        for tensor in np.flatnonzero(stopped & is_visible & course.is_trained & (now < 0.3 * pace * before)).tolist():
            how = "only shrinks, as under weight decay alone" if only_decays[tensor] else "has not changed"
            fact = f"{how}, after moving by {figure(before[tensor])} the step before, {peers}"
            yield Sign(STOPS_MOVING, tensor, step, float(course.counts[tensor]), fact)


def _has_wound_down(course: Course, update: Array, step: int) -> bool:
    """Whether the learning rate has run out, by the log or else by the updates."""
    rates = course.rates
    if not np.isnan(rates[step]):
        return bool(rates[step] <= 1e-3 * largest(rates[: step + 1]))
    paces = np.array([median(each[each > 0]) for each in update[course.is_matrix, :step].T]) / course.intervals[:step]
    return bool(paces[-1] < 0.6 * paces[-2] and paces[-1] < 0.35 * largest(paces))
