"""AWQ multiplies a layer's input columns by factors, and divides the rows or the norm before it by the same."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.views import as_float64
from inspector.core.windows import Window
from inspector.operations.diff.operand import Match, Operand

TRANSFORM = "AWQ's folded scales"
_BAND = 256
_WIDEST_FACTOR = 1000
_MOST_LEFT = 0.7
_ROUNDS = 4
_MOST = 0.9
_CLIPPING = 0.06
_LEAST_GROWTH, _STANDARD_ERRORS = 1.04, 6


class Misfit(NamedTuple):
    """How far some factors are from a `multiple` of others: `mostly` without the worst few, and `wholly`."""

    mostly: float
    wholly: float
    multiple: float


@dataclass(frozen=True, eq=False)
class Factors:
    """Fitted to the rows or the columns of a matrix. The `sizes` of those say how much each factor matters."""

    values: Array
    sizes: Array

    def __len__(self) -> int:
        return len(self.values)

    def misfit(self, expected: Array) -> Misfit:
        weights = (self.sizes * expected) ** 2
        ratios = self.values / expected
        order = np.argsort(ratios)
        # The median by weight, but with no few outlying lines to decide it.
        counted = np.minimum(weights, np.quantile(weights, _MOST))[order].cumsum()
        multiple = float(ratios[order][np.searchsorted(counted, counted[-1] / 2)])
        errors = np.sort((ratios - multiple) ** 2 * weights) / max((ratios**2 * weights).sum(), np.finfo(float).tiny)
        return Misfit(math.sqrt(errors[: math.ceil(_MOST * len(errors))].sum()), math.sqrt(errors.sum()), multiple)


@dataclass(frozen=True, eq=False)
class Fit:
    """quantised = original × rows × columns. `allowed` is the misfit that rounding and AWQ's clipping leave."""

    rows: Factors
    columns: Factors
    allowed: float = _CLIPPING

    @classmethod
    def of_ones(cls, shape: Shape) -> "Fit":
        rows, columns = (Factors(np.ones(length), np.ones(length)) for length in shape)
        return cls(rows, columns)


def folded(original: Operand, by_row: Array, by_column: Array) -> Operand:
    def fold(values: Array, window: Window, job: Job) -> Array:
        rows, columns = (slice(axis.start, axis.stop, axis.step) for axis in window)
        return np.asarray(values * by_row[rows, None] * by_column[columns], np.float32)

    return original.changed(fold, TRANSFORM)


def fit(oriented: Match, job: Job) -> Fit | None:
    """From a band of rows and one of columns; A is the original. One constant is left open between the two."""
    rows, columns = oriented.a.shape

    def bands(operand: Operand) -> tuple[Array, Array]:
        return operand.corner(job, _BAND, columns), operand.corner(job, rows, _BAND)

    (a_top, a_left), (b_top, b_left) = bands(oriented.a), bands(oriented.b)
    by_row, by_column = np.ones(rows), np.ones(columns)
    with np.errstate(all="ignore"):
        for _ in range(_ROUNDS):
            by_column = _factor(a_top * by_row[:_BAND, None], b_top, 0)
            by_row = _factor(a_left * by_column[:_BAND], b_left, 1)
        left = float(np.linalg.norm(b_top - a_top * by_row[:_BAND, None] * by_column) / np.linalg.norm(b_top))
    if not left < _MOST_LEFT or not all(np.median(each) > 0 for each in (by_row, by_column)):
        return None
    # A column that AWQ made tiny may be rounded away, and then fits any small factor.
    by_row, by_column = (np.clip(each, 1 / _WIDEST_FACTOR, _WIDEST_FACTOR) for each in (by_row, by_column))
    return Fit(
        Factors(by_row, np.linalg.norm(a_left * by_column[:_BAND], axis=1)),
        Factors(by_column, np.linalg.norm(a_top * by_row[:_BAND, None], axis=0)),
        _CLIPPING + 4 * left / math.sqrt(min(rows, columns, _BAND)),
    )


def _factor(a: Array, b: Array, axis: int) -> Array:
    squares = (a * a).sum(axis)
    usual = np.nan_to_num(np.linalg.norm(b) / np.linalg.norm(a))
    return np.asarray(np.where(squares > 0, (a * b).sum(axis) / squares, usual))


def left_over(oriented: Match, job: Job) -> tuple[str, Array] | None:
    """The axis and its factors, if some columns or rows are surely larger than the original's.

    Rounding scatters a line's values and clipping shrinks them, but neither makes a line grow. AWQ's largest factor is
    always above one, so this finds factors that are too mild to show in the matrix's error.
    """
    rows, columns = oriented.a.shape
    # The last rows, since V and the up projection come last in a fused matrix.
    band = range(max(rows - _BAND, 0), rows), range(columns)
    a, b = (as_float64(operand.values.read(band, job)) for operand in (oriented.a, oriented.b))
    for axis, name in enumerate(("columns", "rows")):
        with np.errstate(all="ignore"):
            factors, growth = _factor(a, b, axis), a * (b - a)
            is_sure = growth.sum(axis) > _STANDARD_ERRORS * np.linalg.norm(growth, axis=axis)
            # A line of values near one step can be rounded up as a whole.
            is_above_a_step = (a * a).mean(axis) > 4 * np.median((b - a) ** 2)
        if (is_sure & is_above_a_step & (factors > _LEAST_GROWTH)).any():
            return name, factors
    return None


def of_vector(original: Array, rescaled: Array) -> Iterator[Array]:
    """What a norm's gains were multiplied by: as they are stored, and if they are stored less one, as Gemma's are."""
    for shift in (0, 1):
        with np.errstate(all="ignore"):
            factors = np.where(original + shift != 0, (rescaled + shift) / (original + shift), 1)
        if ((factors > 1 / _WIDEST_FACTOR) & (factors < _WIDEST_FACTOR)).all():
            yield factors


def spread_over(rows: Array, width: int, heads: Collection[int]) -> Iterator[tuple[Array, int]]:
    """The ways in which a matrix's rows reach `width` inputs, each with how many of its last rows do.

    Either one for one, or as heads that several share. `heads` has the numbers of heads that are known.
    """
    if len(rows) >= width:
        yield rows[-width:], width
    for shared in (count for count in range(2, 65) if width % count == 0 and width // count <= len(rows)):
        length = width // shared
        # V is a matrix of its own, or comes last in one that also holds Q and K.
        if len(rows) in (length, width + 2 * length):
            for head in (size for size in range(4, length + 1, 4) if length % size == 0):
                if not heads or width // head in heads:
                    yield rows[-length:].reshape(-1, head).repeat(shared, axis=0).reshape(-1), length
