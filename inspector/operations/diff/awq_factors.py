"""AWQ multiplies a layer's input columns by factors, and divides the rows or the norm before it by the same."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.windows import Window
from inspector.operations.diff.operand import Match, Operand, as_float64

TRANSFORM = "AWQ's folded scales"
_BAND = 256
_WIDEST_FACTOR = 1000
_VECTOR_ERROR = 0.05


@dataclass(frozen=True, eq=False)
class Folding:
    """b = a × rows × columns."""

    rows: Array
    columns: Array

    def undone(self, match: Match) -> Match:
        def unfold(values: Array, window: Window, job: Job) -> Array:
            rows, columns = (slice(axis.start, axis.stop, axis.step) for axis in window)
            return np.asarray(values / (self.rows[rows, None] * self.columns[columns]), np.float32)

        return Match(match.a, match.b.changed(unfold, TRANSFORM), match.how)

    def vectors(self) -> Iterable[Array]:
        """What a norm before this matrix, or its own bias, was multiplied by."""
        return 1 / self.columns, self.rows


def fit(match: Match, job: Job) -> Folding | None:
    """Estimated from a band of rows and a band of columns. The caller then measures the whole matrix again."""
    rows, columns = match.a.shape

    def bands(operand: Operand) -> tuple[Array, Array]:
        return operand.corner(job, _BAND, columns), operand.corner(job, rows, _BAND)

    (a_top, a_left), (b_top, b_left) = bands(match.a), bands(match.b)
    by_row, by_column = np.ones(rows), np.ones(columns)
    with np.errstate(all="ignore"):
        for _ in range(4):
            by_column = _factor(a_top * by_row[:_BAND, None], b_top, 0)
            by_row = _factor(a_left * by_column[:_BAND], b_left, 1)
        middle = np.median(by_row)
        by_row, by_column = by_row / middle, by_column * middle
    factors = np.concatenate([by_row, by_column])
    return Folding(by_row, by_column) if ((factors > 1 / _WIDEST_FACTOR) & (factors < _WIDEST_FACTOR)).all() else None


def _factor(a: Array, b: Array, axis: int) -> Array:
    squares = (a * a).sum(axis)
    return np.where(squares > 0, (a * b).sum(axis) / squares, 1)


def explains_vector(match: Match, foldings: Iterable[Folding], job: Job) -> bool:
    """A norm or bias must have been divided by the very factors that a matrix of its layer was multiplied by."""
    a, b = (as_float64(each.values.read((range(each.count),), job)) for each in (match.a, match.b))
    for folding in foldings:
        for factors, free in zip(folding.vectors(), (False, True), strict=True):
            if len(factors) == len(a) and (expected := a * factors).any():
                # A matrix scaled on both sides leaves one constant open between its rows and its columns.
                expected = expected * (expected @ b / (expected @ expected) if free and factors.std() > 0.1 else 1)
                if np.linalg.norm(expected - b) <= _VECTOR_ERROR * np.linalg.norm(b):
                    return True
    return False
