"""Tensors that go back to where they were, told from their sketches without reading anything again."""

from collections.abc import Iterator

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.findings import Rule
from inspector.operations.history.course import Course, Sign, figure, median

JUMPS_BACK = Rule(
    "jumps-back",
    "error",
    "values",
    "In a run, a tensor is much nearer to an older step's values than to those of the step before.",
    "The run was resumed from an old checkpoint, or an old file was saved in a new one's place.",
    "Check which checkpoint was loaded or copied.",
)
STRAY_STEP = Rule(
    "stray-step",
    "error",
    "values",
    "In a run, a tensor leaps away at one step, and at the next is back near the step before the leap.",
    "Training went on from other values, so that checkpoint is damaged, foreign or was abandoned.",
    "Do not resume from it. A scan shows whether its files are damaged.",
)

_MODEL_NEARER, _TENSOR_NEARER, _SAME = 0.7, 0.2, 1e-4
"""Distances from the older step, as shares of that from the step before."""
_LEAST_CHANGES, _LEAST_MATRIX = 16, 1024
_UNRELATED = 0.2
_LEAP = 1.5
"""Times the update before."""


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


def partial_jumps(course: Course) -> Iterator[Sign]:
    """A step at which the matrices leap, and yet turn towards an older step. Training does not do both."""
    update, norm, rows = course["update"], course["norm"], course.rows
    for step in range(3, len(course.steps)):
        faster = np.fmax(course.rates[step] / course.rates[step - 1], 1) * course.stretch(step, step - 1)
        leap = update[:, step] / update[:, step - 1] / faster
        chosen = np.flatnonzero(course.is_matrix & (leap > 0) & np.isfinite(leap))
        chosen = chosen[(rows["basis"][chosen, : step + 1] == rows["basis"][chosen, step, None]).all(axis=1)]
        if len(chosen) < 4 or median(leap[chosen]) < _LEAP:
            continue
        # Directions only: weight decay also leads towards the smaller weights of an older step.
        directions = rows["sketch"][chosen, : step + 1] / norm[chosen, : step + 1, None]
        ways = np.nan_to_num(directions) - directions[:, -2:-1]
        moves, back = ways[:, -1], ways[:, :-2]
        # The share of each move that points to an older step: 1 if a part is replaced by that step's, 1/2 for noise.
        along = np.einsum("tb,tsb->ts", moves, back) / np.einsum("tb,tb->t", moves, moves)[:, None]
        surely = along.mean(axis=0) - 3 * along.std(axis=0) / np.sqrt(len(chosen) - 1)
        if (is_back := surely > 0.5).any():
            cosines = (along * np.linalg.norm(moves, axis=1)[:, None] / np.linalg.norm(back, axis=2)).mean(axis=0)
            older = int(np.where(is_back, cosines, 0).argmax())
            for tensor in chosen[(along[:, older] > 0.5) & (leap[chosen] > _LEAP)].tolist():
                fact = (
                    f"has partly gone back, as if one rank's shard were from about {course.steps[older].label}: "
                    f"it moved by {figure(update[tensor, step])}, after {figure(update[tensor, step - 1])}"
                )
                yield Sign(JUMPS_BACK, tensor, step, -1 / leap[tensor], fact)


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


def _has_leapt(course: Course, tensor: int, step: int) -> bool:
    earlier, update = course.rows["update"][tensor, step - 1 : step + 1]
    usual = earlier * min(float(course.stretch(step, step - 1)), course.paces[step])
    if step + 2 < len(course.steps):
        # While a run gathers speed, each update is larger than the one before.
        usual = np.fmax(usual, course.rows["update"][tensor, step + 2] * float(course.stretch(step, step + 2)))
    return bool(update > _LEAP * usual or course.cosines[tensor, step] < _UNRELATED)


def _sign(course: Course, tensor: int, step: int, older: int, share: float) -> Sign:
    label, before = course.steps[older].label, course.steps[step - 1].label
    strength = float(course.is_matrix[tensor] - share)
    if older == step - 2 and _has_leapt(course, tensor, step - 1):
        leap = course.rows["update"][tensor, step - 1]
        fact = f"moved by {figure(leap)}, and at {course.steps[step].label} is back near its values of {label}"
        return Sign(STRAY_STEP, tensor, step - 1, strength, fact)
    fact = (
        f"is back at its values of {label}"
        if share < _SAME
        else f"has gone back: it is about {1 / share:.2g} times nearer to {label} than to {before}"
    )
    return Sign(JUMPS_BACK, tensor, step, strength, fact)
