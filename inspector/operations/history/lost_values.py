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
    "In a run, values of an ordinary size become exactly zero, in a few matrices and for the first time.",
    "A part of the file was never written, or a gather left a part of the tensor empty.",
    "If you prune these, accept this. Otherwise do not resume from that step.",
)

_LEAST_ERASED = 8
"""As many values of the tensor's usual size."""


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
    erased, before = course["erased"], course["norm_before"]
    lost = (erased / before) ** 2 * course.counts[:, None]
    for step in range(1, len(course.steps)):
        usual = largest(lost[:, 1:step] if step > 1 else lost[:, 2:3])
        is_new = course.is_matrix & (lost[:, step] > _LEAST_ERASED) & ~(lost[:, step] < 100 * usual)
        if 2 * is_new.sum() <= max(course.is_matrix.sum(), 2):
            for tensor in np.flatnonzero(is_new & (course["norm"][:, step] > 0)).tolist():
                part, whole = erased[tensor, step], before[tensor, step]
                fact = f"has values that are suddenly zero: their norm was {figure(part)}, of {figure(whole)} in all"
                yield Sign(TURNS_ZERO, tensor, step, float(part / whole), fact)
