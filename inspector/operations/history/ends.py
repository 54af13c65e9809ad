"""The model that a run ends with, such as `last` or the one in its top folder, whose name tells no step."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from inspector.operations.history import growth, labels
from inspector.operations.history.course import Course, Sign, largest

_INTERVALS_LATER = 2
"""A run stops within one interval of its last step, and the next interval may have been longer."""


def departures(course: Course, placed: int) -> Iterator[Sign]:
    """It may be a copy of any step, or their average, so only a size beyond all of theirs counts."""
    if placed < 2:
        return
    for place in range(placed, len(course.steps)):
        if labels.is_end(posixpath.basename(course.steps[place].label)):
            followed = _followed_by(course, placed, place)
            earlier, norm = followed["norm"][:, :-1], followed["norm"][:, -1]
            may_be_older = (norm <= largest(earlier)) & (-2 * norm <= largest(-earlier))
            is_spike = followed["max_abs"][:, -1] > largest(followed["max_abs"][:, :-1])
            # An adapter that is back at zero has lost all that it learnt, even if it started there.
            counts = ~may_be_older | is_spike | (norm == 0)
            yield from (replace(sign, step=place) for sign in growth.leaps(followed) if counts[sign.tensor])


def _followed_by(course: Course, placed: int, place: int) -> Course:
    """The numbered steps, and then that copy as the next of them."""
    trend, rows = course.up_to(placed), course.rows[:, [*range(placed), place]]
    last, end = rows[:, -2], rows[:, -1]
    if place > placed:
        # It was read against another copy.
        end["norm_before"] = last["norm"]
        distance = np.linalg.norm(end["sketch"].astype(float) - last["sketch"], axis=1)
        end["update"] = np.fmax(np.where(end["basis"] == last["basis"], distance, 0), abs(end["norm"] - last["norm"]))
    number = int(trend.times[-1] + _INTERVALS_LATER * largest(trend.intervals)) if trend.is_timed else None
    return replace(trend, steps=[*trend.steps, replace(course.steps[place], number=number)], rows=rows)
