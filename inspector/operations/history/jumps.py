"""Tensors that go back to where they were, told from their sketches without reading anything again."""

from collections.abc import Iterator

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.findings import Rule
from inspector.operations.history.course import Course, Sign

JUMPS_BACK = Rule(
    "jumps-back",
    "error",
    "values",
    "In a run, a tensor is much nearer to an older step's values than to those of the step before.",
    "The run was resumed from an old checkpoint, or an old file was saved in a new one's place.",
    "Check which checkpoint was loaded or copied.",
)

_MODEL_NEARER, _TENSOR_NEARER, _SAME = 0.7, 0.2, 1e-4
"""Distances from the older step, as shares of that from the step before."""
_LEAST_CHANGES, _LEAST_MATRIX = 16, 1024


def jumps(course: Course) -> Iterator[Sign]:
    count, norm = len(course.steps), course["norm"]
    moved = course["changed"] >= np.where(course.is_matrix, 4, 1)[:, None] * _LEAST_CHANGES
    update = np.where(moved, course["update"], np.nan)
    totals, voters = np.zeros((count, count)), np.zeros((count, count))
    for tensor in np.flatnonzero(course.is_trained & moved[:, 2:].any(axis=1)).tolist():
        shares = _shares(course.rows[tensor], norm[tensor], update[tensor])
        is_matrix = course.is_matrix[tensor]
        if is_matrix:
            totals += np.where(np.isfinite(shares), np.minimum(shares, 2), 0)
            voters += np.isfinite(shares)
        limit = _TENSOR_NEARER if is_matrix and course.counts[tensor] >= _LEAST_MATRIX else _SAME
        for step in np.flatnonzero(shares.min(axis=1) < limit).tolist():
            yield _sign(course, tensor, step, int(shares[step].argmin()), shares[step].min())
    # One sketch is too rough for a run that went back and then trained on, but those of many matrices are not.
    shares = np.where(voters >= 4, totals / voters, np.inf)
    for step in np.flatnonzero(shares.min(axis=1) < _MODEL_NEARER).tolist():
        older = int(shares[step].argmin())
        for tensor in np.flatnonzero(course.is_matrix & moved[:, step]).tolist():
            sketches = course.rows["sketch"][tensor]
            if (share := float(np.linalg.norm(sketches[step] - sketches[older]) / update[tensor, step])) < 1:
                yield _sign(course, tensor, step, older, share)


def _shares(rows: Array, norm: Array, update: Array) -> Array:
    """For each step, its distance from each step before its predecessor, over its update. Infinite where unknown."""
    sketches = rows["sketch"].astype(np.float64)
    # From a common origin nearby, the products lose no digits that matter.
    sketches -= sketches[np.argmax(np.isfinite(sketches).all(axis=1))].copy()
    products = sketches @ sketches.T
    lengths = np.sqrt(np.maximum(products.diagonal() + products.diagonal()[:, None] - 2 * products, 0))
    # The update is known exactly, so a sketch that misses it is not believed.
    is_believed = np.append(False, lengths.diagonal(-1) > update[1:] / 2)
    is_known = np.tri(len(rows), k=-2, dtype=bool) & is_believed[:, None] & (rows["basis"] == rows["basis"][:, None])
    shares = np.maximum(lengths, abs(norm - norm[:, None])) / update[:, None]
    return np.where(is_known & ~np.isnan(shares), shares, np.inf)


def _sign(course: Course, tensor: int, step: int, older: int, share: float) -> Sign:
    label, before = course.steps[older].label, course.steps[step - 1].label
    fact = (
        f"is back at its values of {label}"
        if share < _SAME
        else f"has gone back: it is about {1 / share:.2g} times nearer to {label} than to {before}"
    )
    return Sign(JUMPS_BACK, tensor, step, float(course.is_matrix[tensor] - share), fact)
