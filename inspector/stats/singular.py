"""The leading singular values of a matrix that is read in windows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inspector.core import windows
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.windows import Values, Window
from inspector.errors import LimitError

_EXACT_SIDE, _EXACT_VALUES, _ALWAYS_EXACT_SIDE = 2048, 1 << 27, 512
_BAND_VALUES = 1 << 21
_SPARE_DIRECTIONS, _BASIS_COLUMNS, _LEAST_BLOCKS, _MOST_ROUNDS = 16, 640, 4, 100
_LEAST_ROUNDS, _LEAST_SETTLED = 8, 16
"""On a plateau any direction has a small residual at once, before a value just above it has come to light."""
_RESIDUAL = 0.01
"""Of each square. A true singular value then lies within half a percent."""
_FLOAT32_RANGE, _FLOAT64_NOISE = 1e-3, 1e-14
"""Shares of the largest square: below the first, float32's rounding would show; below the second, float64's does."""


@dataclass(frozen=True)
class Matrix:
    """The axes before `split` run down, and the others across. `largest` is the largest finite magnitude, above zero.

    Unless it `is_finite`, NaN and Inf are taken as zero.
    """

    values: Values
    split: int
    largest: float
    is_finite: bool = True

    @property
    def shape(self) -> tuple[int, int]:
        shape = self.values.shape
        return math.prod(shape[: self.split]), math.prod(shape[self.split :])

    @property
    def exponent(self) -> int:
        """Values are divided by two to this power, where their squares could otherwise overflow or vanish."""
        exponent = math.frexp(self.largest)[1]
        return exponent if abs(exponent) > 16 else 0

    def tiles(self, todo: Iterator[Window], dtype: type, job: Job) -> Iterator[tuple[slice, slice, Array]]:
        """Parts of the matrix with its longer side running down, and where they lie.

        Rows and columns are numbered as they are met, since their order does not change a singular value.
        """
        places: tuple[dict[Window, slice], dict[Window, slice]] = ({}, {})
        ends = [0, 0]
        for window in todo:
            job.check()
            sides = window[: self.split], window[self.split :]
            for number, side in enumerate(sides):
                if side not in places[number]:
                    start, ends[number] = ends[number], ends[number] + windows.count_of(side)
                    places[number][side] = slice(start, ends[number])
            rows, columns = places[0][sides[0]], places[1][sides[1]]
            tile = self._numbers(window, dtype, job).reshape(windows.count_of(sides[0]), -1)
            yield (rows, columns, tile) if self.shape[0] >= self.shape[1] else (columns, rows, tile.T)

    def bands(self) -> Iterator[Window]:
        """Windows that each span the shorter side."""
        axes, (rows, columns) = range(len(self.values.shape)), self.shape
        order = axes if rows >= columns else (*axes[self.split :], *axes[: self.split])
        return windows.split(windows.whole(self.values.shape), max(_BAND_VALUES, min(rows, columns)), order)

    def _numbers(self, window: Window, dtype: type, job: Job) -> Array:
        values = self.values.read(window, job)
        with np.errstate(invalid="ignore"):
            values = np.ldexp(values.astype(np.float64), -self.exponent) if self.exponent else values
            values = values.astype(dtype, copy=False)
        return values if self.is_finite else np.nan_to_num(values, posinf=0, neginf=0)


def is_exact(shape: tuple[int, int], count: int) -> bool:
    side = min(shape)
    is_small = side <= _ALWAYS_EXACT_SIDE or (side <= _EXACT_SIDE and math.prod(shape) <= _EXACT_VALUES)
    return is_small or side <= _LEAST_BLOCKS * (max(count, _LEAST_SETTLED) + _SPARE_DIRECTIONS)


def leading(matrix: Matrix, count: int, job: Job) -> Array:
    """At most `count` of them, largest first."""
    squares = _all_squares(matrix, job) if is_exact(matrix.shape, count) else _leading_squares(matrix, count, job)
    squares = np.where(squares > _FLOAT64_NOISE * squares[0], squares, 0)
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(np.sqrt(squares[:count]), matrix.exponent))


def _all_squares(matrix: Matrix, job: Job) -> Array:
    """The eigenvalues of AᵀA, which is summed in float64."""
    gram = np.zeros((min(matrix.shape),) * 2)
    for _, _, band in matrix.tiles(matrix.bands(), np.float64, job):
        gram += band.T @ band
    return np.linalg.eigvalsh(gram)[::-1]


def _leading_squares(matrix: Matrix, count: int, job: Job) -> Array:
    """Block Lanczos on AᵀA. Unlike power iteration, it also settles in a dozen rounds where the spectrum is flat."""
    count = max(count, _LEAST_SETTLED)
    side, width = min(matrix.shape), count + _SPARE_DIRECTIONS
    room = min(max(_BASIS_COLUMNS, _LEAST_BLOCKS * width), side) // width * width
    random = np.random.default_rng(0)
    basis, images = np.empty((room, side)), np.empty((room, side))
    block, used = random.standard_normal((width, side)), 0
    dtype: type = np.float32
    for rounds in range(1, _MOST_ROUNDS + 1):
        new = slice(used, used + width)
        basis[new] = _orthonormal(block, basis[:used], random)
        images[new] = block = _times_gram(matrix, basis[new].T.astype(dtype), job).T
        used += width
        squares, mixes = np.linalg.eigh(basis[:used] @ images[:used].T)
        squares, mixes = squares[::-1][:width], mixes[:, ::-1][:, :width].T
        best, best_images = mixes @ basis[:used], mixes @ images[:used]
        residuals = best_images - squares[:, None] * best
        allowed = _RESIDUAL * np.abs(squares) + _FLOAT64_NOISE * squares[0]
        if dtype is np.float32 and squares[count - 1] < _FLOAT32_RANGE * squares[0]:
            dtype, block, used = np.float64, best, 0
        elif rounds >= _LEAST_ROUNDS and (np.linalg.norm(residuals, axis=1) <= allowed)[:count].all():
            return squares
        elif used == room:
            basis[:width], images[:width], block, used = best, best_images, residuals, width
    raise LimitError(f"The singular values did not settle in {_MOST_ROUNDS} rounds. Ask for fewer, or take a slice.")


def _orthonormal(block: Array, basis: Array, random: np.random.Generator) -> Array:
    """Rows at right angles to `basis` and to each other. A trace of noise supplies new ones once the rank runs out."""
    lengths = np.linalg.norm(block, axis=1, keepdims=True)
    block = block / np.where(lengths > 0, lengths, 1) + 1e-14 * random.standard_normal(block.shape)
    for _ in range(2):
        block = np.linalg.qr((block - (block @ basis.T) @ basis).T)[0].T
    return block


def _times_gram(matrix: Matrix, block: Array, job: Job) -> Array:
    """AᵀA times `block`, in the order of storage. That takes two passes unless each chunk spans the shorter side."""
    dtype, result = block.dtype.type, np.zeros(block.shape)
    halfway: Array | None = None
    for rows, columns, tile in matrix.tiles(windows.chunks(matrix.values), dtype, job):
        if tile.shape[1] == len(block):
            result += tile.T @ (tile @ block)
            continue
        halfway = np.zeros((max(matrix.shape), block.shape[1]), dtype) if halfway is None else halfway
        halfway[rows] += tile @ block[columns]
    if halfway is not None:
        for rows, columns, tile in matrix.tiles(windows.chunks(matrix.values), dtype, job):
            result[columns] += tile.T @ halfway[rows]
    return result
