"""Tensors that stop moving, where neither the schedule nor rounding explains it."""

from collections.abc import Iterator

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.findings import Rule
from inspector.models import anatomy
from inspector.operations.history.course import FINE_ROUNDING, LEAST_CHANGES, Course, Sign, figure, largest, median

STOPS_MOVING = Rule(
    "stops-moving",
    "warning",
    "values",
    "In a run, a tensor that was being trained stays as it is, or only decays, and no schedule explains it.",
    "It gets no gradient, the optimiser has lost it or skips its steps, or stale weights are being saved.",
    "Look at the labels, the loss and the optimiser. Accept this for a layer that was frozen or has converged.",
)

_SUDDEN = 0.1
"""Of the update before."""


def stalls(course: Course) -> Iterator[Sign]:
    yield from _halts(course)
    yield from _standstill(course)


def _halts(course: Course) -> Iterator[Sign]:
    update, changed, decays = course["update"], course["changed"], course.only_decays
    relative, is_fine = update / course["norm"], course.rounding < FINE_ROUNDING
    for step in range(2, len(course.steps)):
        now, before = update[:, step], update[:, step - 1]
        moving = course.is_matrix & ~decays[:, step] & (before > 0) & (now > 0)
        if moving.any():
            pace, peers = median(now[moving] / before[moving]), "while other tensors go on"
        elif _has_wound_down(course, update, step):
            continue
        else:
            pace, peers = course.intervals[step] / course.intervals[step - 1], "and no other matrix goes on"
        # In a short type an update below half a rounding step is lost, and a norm's values all get there together.
        is_visible = np.where(
            course.is_matrix,
            changed[:, step - 1] * min(pace, 1) ** 2 > LEAST_CHANGES,
            is_fine & (changed[:, step - 1] == course.counts) & (relative[:, step - 1] * pace > 1e-4),
        )
        for tensor in np.flatnonzero((now == 0) & is_visible & course.is_trained).tolist():
            fact = f"has not changed, after moving by {figure(before[tensor])} the step before, {peers}"
            yield stop_sign(course, tensor, step, fact)


def _standstill(course: Course) -> Iterator[Sign]:
    """However gently it came to that, a run is not meant to go on for two intervals at a learning rate of zero."""
    fastest = largest((course["update"] / course["norm"])[course.is_matrix].T)
    is_still = fastest <= np.minimum(FINE_ROUNDING, 1e-4 * np.fmax.accumulate(fastest))
    is_explained = (course.rates <= 1e-3 * largest(course.rates)) | course.is_fitted
    for step in range(2, len(course.steps) - 1) if course.is_timed else ():
        if is_still[step : step + 2].all() and not (is_still[step - 1] or is_explained[step]):
            onset = step
            while onset > 2 and course.paces[onset - 1] < _SUDDEN * course.stretch(onset - 1, onset - 2):
                onset -= 1
            first, last = course.steps[step - 1].label, course.steps[step + 1].label
            fact = f"comes to a stop, and no matrix moves from {first} to {last}"
            for tensor in np.flatnonzero(course.is_matrix & (course["update"][:, onset - 1] > 0)).tolist():
                yield Sign(STOPS_MOVING, tensor, onset, float(course.counts[tensor]), fact)


def never_starts(course: Course) -> Iterator[Sign]:
    if course.is_timed and len(course.steps) > 2 and (course["changed"][course.is_trained, 1:] == 0).all():
        for tensor in np.flatnonzero(course.is_matrix).tolist():
            fact = "has not changed, and no weight does up to the last step"
            yield Sign(STOPS_MOVING, tensor, 1, float(course.counts[tensor]), fact)


def stop_sign(course: Course, tensor: int, step: int, fact: str) -> Sign:
    if anatomy.is_expert(course.weights[tensor].name):
        fact += ". The router may be sending this expert no tokens"
    return Sign(STOPS_MOVING, tensor, step, float(course.counts[tensor]), fact)


def _has_wound_down(course: Course, update: Array, step: int) -> bool:
    """Whether the learning rate has run out, by the log or else by the updates."""
    rates = course.rates
    if not np.isnan(rates[step]):
        return bool(rates[step] <= 1e-3 * largest(rates[: step + 1]))
    paces = np.array([median(each[each > 0]) for each in update[course.is_matrix, :step].T]) / course.intervals[:step]
    # Momentum dies away far faster than any schedule.
    return bool(0.03 < paces[-1] / paces[-2] < 0.6 and (paces[-2:] < np.array([0.6, 0.15]) * largest(paces)).all())
