"""Reads the same windows of a tensor at two steps, and sums its size and how far it moved."""

import base64
import math
import zlib
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np

from inspector.checkpoint.tensor import Tensor
from inspector.core import dtypes, windows
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.windows import Window
from inspector.engine import budget
from inspector.engine.reducer import Planned, Reducer
from inspector.formats.checks import row_major

SKETCH_LENGTH = 61
"""A prime, so that no row length falls in step with it. Distances between sketches are right to about a tenth."""
BANDS = 32
"""Equal parts of a tensor in row-major order, which is how most trainers deal it out to their ranks."""
_BLOCK = SKETCH_LENGTH * 1024
_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class Pair:
    """A tensor, and the same at the step before if it was there."""

    now: Tensor
    before: Tensor | None

    @property
    def name(self) -> str:
        return self.now.name

    @property
    def count(self) -> int:
        return self.now.count

    @property
    def nbytes(self) -> int:
        return self.now.nbytes + (self.before.nbytes if self.before else 0)

    @property
    def recipe(self) -> tuple[object, ...]:
        return self.now.recipe, self.before and self.before.recipe


@dataclass
class Motion:
    """Sums over the values read. Those that are not finite are counted, and add nothing to a norm or an update."""

    count: float = 0
    squares: float = 0
    squares_before: float = 0
    squares_added: float = 0
    """Of the part by which the tensor has grown. `squares_before` has them too."""
    squares_erased: float = 0
    """Of the earlier values that are now exactly zero."""
    zeros: float = 0
    changed: float = 0
    non_finite: float = 0
    max_abs: float = 0
    basis: float = 0
    """Stands for the windows of a sample; zero for the whole. Sketches compare only on one basis."""
    sketch: Array = field(default_factory=lambda: np.zeros(SKETCH_LENGTH))
    bands: Array = field(default_factory=lambda: np.zeros((2, BANDS)))
    """The squared update in each, and the number of its values that were compared."""

    @property
    def squared_update(self) -> float:
        return float(self.bands[0].sum())

    def merge(self, other: Self) -> None:
        self.count += other.count
        self.squares += other.squares
        self.squares_before += other.squares_before
        self.squares_added += other.squares_added
        self.squares_erased += other.squares_erased
        self.zeros += other.zeros
        self.changed += other.changed
        self.non_finite += other.non_finite
        self.max_abs = max(self.max_abs, other.max_abs)
        self.sketch += other.sketch
        self.bands += other.bands

    def to_bytes(self) -> bytes:
        *sums, sketch, bands = vars(self).values()
        return base64.b64encode(np.array([*sums, *sketch, *bands.flat], "<f8").tobytes())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        numbers = np.frombuffer(base64.b64decode(data), "<f8")
        sums, sketch, bands = np.split(numbers.copy(), [-SKETCH_LENGTH - 2 * BANDS, -2 * BANDS])
        return replace(cls(*sums.tolist()), sketch=sketch, bands=bands.reshape(2, BANDS))


class Tracker(Reducer[Pair, Motion, Motion]):
    result, label, noun = Motion, "Reading {size} in {subjects}", "tensor"

    def __init__(self, planned: Planned[Pair], job: Job, among: int, compiled: bool) -> None:
        super().__init__(planned, job, among, compiled)
        now = self.subject.now
        pace = now.values.pace()
        pace = replace(pace, chunk_values=min(pace.chunk_values, _CHUNK_VALUES))
        self.nbytes = max(tensor.nbytes for tensor in self.tensors)
        self.windows = budget.sample(now.name, now.shape, pace, planned.share, now.nbytes, among)
        self._basis = 1 + zlib.crc32(repr(self.windows).encode()) if planned.share < 1 else 0

    @staticmethod
    def tensors_of(subject: Pair) -> tuple[Tensor, ...]:
        return (subject.now, subject.before) if subject.before else (subject.now,)

    def examine(self, window: Window) -> Motion:
        own = dtypes.widen(self.subject.now.values.read(window, self.job))
        now, (before, added) = own.reshape(-1), self._earlier(window, own)
        shape, motion = self.subject.now.shape, Motion(squares_added=added)
        first, last = (int(np.dot([axis[end] for axis in window], row_major(shape))) for end in (0, -1))
        scattered = None if last - first + 1 == len(now) else windows.flat_positions(window, shape)
        edges = -(np.arange(BANDS + 1) * -self.subject.count // BANDS)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(now), _BLOCK):
                block = slice(start, start + _BLOCK)
                cuts = edges - (first + start) if scattered is None else np.searchsorted(scattered[block], edges)
                part, values = _measure(now[block], None if before is None else before[block], cuts)
                part.sketch = _folded(values, first + start) if scattered is None else _binned(values, scattered[block])
                motion.merge(part)
        return motion

    def _earlier(self, window: Window, now: Array) -> tuple[Array | None, float]:
        """Where the tensor has grown, the new values stand in for themselves. Also gives their summed squares."""
        if (before := self.subject.before) is None:
            return None, 0
        shared = tuple(
            range(axis.start, min(axis.stop, length), axis.step)
            for axis, length in zip(window, before.shape, strict=True)
        )
        if shared == window:
            return dtypes.widen(before.values.read(window, self.job)).reshape(-1), 0
        padded, old = now.astype(np.float64), windows.position(shared, window)
        padded[old] = 0
        _, added, _ = _finite(padded.reshape(-1))
        if all(shared):
            padded[old] = dtypes.widen(before.values.read(shared, self.job))
        return padded.reshape(-1), added

    def finish(self, merged: Motion) -> Motion:
        return replace(merged, basis=self._basis)


def _squared(values: Array) -> float:
    # Not `dot`, whose own threads would compete with ours.
    return float(np.einsum("i,i", values, values))


def _finite(stored: Array) -> tuple[Array, float, int]:
    """As float64, with the sum of their squares and how many had to be set to zero."""
    values = stored.astype(np.float64)
    if math.isfinite(squares := _squared(values)):
        return values, squares, 0
    values[lost := ~np.isfinite(values)] = 0
    return values, _squared(values), int(lost.sum())


def _measure(now: Array, before: Array | None, cuts: Array) -> tuple[Motion, Array]:
    """`cuts` are the edges of the bands, counted from the first of these values."""
    values, squares, lost = _finite(now)
    motion = Motion(len(values), squares, non_finite=lost, max_abs=float(max(values.max(), -values.min())))
    motion.zeros = int(np.count_nonzero(is_zero := now == 0))
    if before is not None:
        earlier, motion.squares_before, lost_before = _finite(before)
        motion.changed = int(np.count_nonzero(earlier != values))
        motion.squares_erased = _squared(earlier[is_zero]) if motion.zeros else 0
        earlier -= values
        if lost or lost_before:
            earlier[~(np.isfinite(now) & np.isfinite(before))] = 0
        for band, (start, stop) in enumerate(pairwise(cuts.clip(0, len(values)).tolist())):
            if start < stop:
                motion.bands[:, band] = _squared(earlier[start:stop]), stop - start
    return motion, values


def _signs(rows: Array) -> Array:
    mixed = (rows.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.where(mixed >> np.uint64(63), 1.0, -1.0)


def _binned(values: Array, positions: Array) -> Array:
    """A count sketch: linear, so the difference of two is as long as that of the tensors, however those are stored."""
    rows, bins = np.divmod(positions, SKETCH_LENGTH)
    return np.bincount(bins, values * _signs(rows), SKETCH_LENGTH)


def _folded(values: Array, first: int) -> Array:
    """The same for values that follow one another, many times faster."""
    row, skipped = divmod(first, SKETCH_LENGTH)
    grid = np.zeros((-(-(skipped + len(values)) // SKETCH_LENGTH), SKETCH_LENGTH))
    grid.reshape(-1)[skipped : skipped + len(values)] = values
    return np.asarray(np.einsum("r,rb->b", _signs(np.arange(row, row + len(grid))), grid))
