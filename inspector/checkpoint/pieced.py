"""Windows of a tensor that is stored in pieces. Only the pieces that a window touches are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from inspector.checkpoint.stored import StoredValues, nameless
from inspector.core import dtypes
from inspector.core.bytefile import LOCAL_LINK, ByteFile, Link
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Entry, Piece, Shape
from inspector.core.windows import Pace, Window, count_of, position, shape_of
from inspector.errors import FormatError


@dataclass(frozen=True, repr=False, eq=False)
class PiecedValues:
    entry: Entry
    files: Mapping[str, ByteFile]
    _located: dict[int, StoredValues] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"PiecedValues{nameless(self.entry)}"

    @property
    def shape(self) -> Shape:
        return self.entry.shape

    @property
    def dtype(self) -> DType:
        return dtypes.F32 if self.entry.dtype.is_block_quantised else self.entry.dtype

    @property
    def _link(self) -> Link:
        return next((file.link for file in self.files.values()), LOCAL_LINK)

    def pace(self) -> Pace:
        values = max(self._link.chunk_bytes // self.dtype.numpy.itemsize, 1)
        return Pace(self._link.workers, values, tuple(range(len(self.shape))))

    def read(self, window: Window, job: Job) -> Array:
        values = np.empty(shape_of(window), self.dtype.numpy)
        if not values.size:
            return values
        parts = [(number, part) for number in self._near(window) if count_of(part := self._part(number, window))]
        if self.entry.problem and not self._is_sound(parts, window):
            raise FormatError(f"{self.entry.name} cannot be read: {self.entry.problem}")

        def place(touched: tuple[int, Window]) -> None:
            number, part = touched
            starts = zip(part, self.entry.pieces[number].origin, strict=True)
            inside = tuple(range(axis.start - start, axis.stop - start, axis.step) for axis, start in starts)
            values[position(part, window)] = self._stored(number, job).read(inside, job)

        for _ in job.map(place, parts, self._link.workers if self._link.waits else 1):
            pass
        return values

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        size = len(self.entry.pieces), len(self.shape)
        starts = np.array([piece.origin for piece in self.entry.pieces], np.int64).reshape(size)
        return starts, starts + np.array([piece.entry.shape for piece in self.entry.pieces], np.int64).reshape(size)

    def _near(self, window: Window) -> list[int]:
        """The pieces between the window's ends. One with steps may still jump over some."""
        starts, stops = self._bounds
        touches = (starts <= [axis[-1] for axis in window]) & (stops > [axis[0] for axis in window])
        return list(np.flatnonzero(touches.all(axis=1)).tolist())

    def _part(self, number: int, window: Window) -> Window:
        piece = self.entry.pieces[number]
        return tuple(map(_within, window, piece.origin, piece.entry.shape))

    def _is_sound(self, parts: list[tuple[int, Window]], window: Window) -> bool:
        """Whether each value of the window is in exactly one piece that can be read, whatever is wrong elsewhere."""
        if any(self.entry.pieces[number].entry.problem for number, _ in parts):
            return False
        if sum(count_of(part) for _, part in parts) != count_of(window):
            return False
        covered = np.zeros(shape_of(window), bool)
        for _, part in parts:
            covered[position(part, window)] = True
        return bool(covered.all())

    def _stored(self, number: int, job: Job) -> StoredValues:
        """Threads may locate a piece at once, and come to the same."""
        if number not in self._located:
            self._located[number] = _located(self.entry.pieces[number], self.files, job)
        return self._located[number]


def _within(axis: range, start: int, length: int) -> range:
    first, last = (max(-((axis.start - bound) // axis.step), 0) for bound in (start, start + length))
    return axis[first:last]


def _located(piece: Piece, files: Mapping[str, ByteFile], job: Job) -> StoredValues:
    file = files[piece.entry.file]
    entry = piece.locator.locate(piece.entry, file, job) if piece.locator else piece.entry
    return StoredValues(entry, entry.container.open(file) if entry.container else file)
