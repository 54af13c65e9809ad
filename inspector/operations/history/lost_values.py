"""Values that turn into NaN, Inf or zero."""

from collections.abc import Iterator

import numpy as np

from inspector.core import words
from inspector.core.findings import Rule
from inspector.models import anatomy
from inspector.operations.history.course import Course, Sign, figure, largest

TURNS_NON_FINITE = Rule(
    "turns-non-finite",
    "error",
    "values",
    "In a run, a tensor has NaN or Inf that it did not have at the step before.",
    "Training does not recover from it, and the cause usually shows some steps earlier.",
    "Resume from an earlier step.",
)
TURNS_ZERO = Rule(
    "turns-zero",
    "warning",
    "values",
    "In a run, values of an ordinary size become exactly zero for the first time, or are so at the first step alone.",
    "A part of the file was never written, or a gather left a part of the tensor empty.",
    "If you prune these, accept this. Otherwise do not resume from that step.",
)

_LEAST_ERASED = 8
"""As many values of the tensor's usual size."""
_ORDINARY = 0.7
"""Their mean square over the tensor's. Pruning the smallest nine tenths comes to 0.62."""


def non_finite(course: Course) -> Iterator[Sign]:
    counts = course.rows["non_finite"]
    for tensor in np.flatnonzero((counts > 0).any(axis=1)).tolist():
        weight, known = course.weights[tensor], np.flatnonzero(counts[tensor] >= 0)
        step = int(np.argmax(counts[tensor] > 0))
        # Masks hold infinities from the start.
        if step > known[0] or not anatomy.is_buffer(weight.name) or "running_" in weight.name:
            lost = int(counts[tensor, step])
            fact = f"has {words.plural(lost, 'value that is', 'values that are')} NaN or Inf"
            yield Sign(TURNS_NON_FINITE, tensor, step, lost, fact)


def erasures(course: Course) -> Iterator[Sign]:
    """Pruning and rounding take the smallest values, in most matrices or at every step. A lost page takes any."""
    erased, before, zeros = course["erased"], course["norm_before"], course["zeros"]
    lost = (erased / before) ** 2 * course.counts[:, None]
    for step in range(1, len(course.steps)):
        usual = largest(lost[:, 1:step] if step > 1 else lost[:, 2:3])
        is_new = course.is_matrix & (lost[:, step] > _LEAST_ERASED) & ~(lost[:, step] < 100 * usual)
        if 2 * is_new.sum() > max(course.is_matrix.sum(), 2):
            is_new &= lost[:, step] > _ORDINARY * (zeros[:, step] - zeros[:, step - 1])
        for tensor in np.flatnonzero(is_new & (course["norm"][:, step] > 0)).tolist():
            part, whole = erased[tensor, step], before[tensor, step]
            fact = f"has values that are suddenly zero: their norm was {figure(part)}, of {figure(whole)} in all"
            yield Sign(TURNS_ZERO, tensor, step, float(part / whole), fact)


def holes_in_the_first(course: Course) -> Iterator[Sign]:
    """It has nothing before it. What starts from zero has left it once the run is well under way."""
    if len(course.steps) < 3 or not course.is_timed or course.times[0] < course.intervals[1] / 4:
        return
    zeros, update = course["zeros"], course["update"]
    filled = zeros[:, 0] - zeros[:, 1]
    usual = course["norm"][:, 1] / np.sqrt(course.counts)
    is_hole = course.is_matrix & (filled > 2 * _LEAST_ERASED) & (zeros[:, 1] < zeros[:, 0] / 10)
    is_hole &= update[:, 1] ** 2 > _ORDINARY * filled * usual**2
    # Training could not have brought them that far.
    is_hole &= course["norm"][:, 1] > 1.5 * update[:, 2] * course.stretch(1, 2)
    for tensor in np.flatnonzero(is_hole).tolist():
        fact = f"has {int(filled[tensor]):,} zeros where {course.steps[1].label} has ordinary values"
        yield Sign(TURNS_ZERO, tensor, 0, float(filled[tensor]), fact)
