"""Windows of a tensor that is stored in pieces. Only the pieces that a window touches are read."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from inspector.checkpoint import runs
from inspector.checkpoint.stored import StoredValues, bytes_of, is_plain, nameless
from inspector.core import dtypes
from inspector.core.bytefile import LOCAL_LINK, ByteFile, Link
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Entry, Piece, Shape
from inspector.core.windows import Pace, Window, count_of, shape_of, whole
from inspector.errors import FormatError


class _Part(NamedTuple):
    """What a window takes from one piece. It lies from `low` to `high` in the result, and at `first` in the piece."""

    number: int
    low: list[int]
    high: list[int]
    first: list[int]

    @property
    def target(self) -> tuple[slice | EllipsisType, ...]:
        """The ellipsis makes a view even of a scalar."""
        return (*map(slice, self.low, self.high), ...)

    def inside(self, window: Window) -> Window:
        axes = zip(self.first, self.low, self.high, window, strict=True)
        return tuple(range(first, first + (high - low) * axis.step, axis.step) for first, low, high, axis in axes)


@dataclass(frozen=True, repr=False, eq=False)
class PiecedValues:
    entry: Entry
    files: Mapping[str, ByteFile]
    _located: dict[int, StoredValues] = field(default_factory=dict)
    _fronts: dict[Shape, bytes] = field(default_factory=dict)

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
        link = self._link
        left = None if link.waits or job.is_limited else self._fill_runs(values, window, job)
        if left is not None and not left:
            return values
        parts = [part for part in self._parts(window) if left is None or part.number in left]
        if self.entry.problem and not self._is_sound(parts, window):
            raise FormatError(f"{self.entry.name} cannot be read: {self.entry.problem}")

        def place(part: _Part) -> None:
            piece, target = self.entry.pieces[part.number], values[part.target]
            if piece.locator and link.waits and target.shape == piece.entry.shape:
                # One request brings the header and the values.
                length = min(piece.locator.header_bytes + target.nbytes, piece.entry.nbytes)
                with self.files[piece.entry.file].holding(piece.entry.offset, length, job):
                    self._fill(part.number, target, part.inside(window), job)
            else:
                self._fill(part.number, target, part.inside(window), job)

        for _ in job.map(place, parts, link.workers) if link.waits else map(place, parts):
            pass
        return values

    def _fill_runs(self, values: Array, window: Window, job: Job) -> set[int] | None:
        """The quick way, with one read and little else for each piece. Gives the numbers of those that it left."""
        first = runs.start_of(window, self.shape)
        if first is None or not self._runs:
            return None
        view, left = bytes_of(values), set()
        low = first * values.itemsize
        high = low + len(view)
        for start, stop, number, offset, front in self._runs[bisect_left(self._runs, (low + 1,)) - 1 :]:
            if start >= high:
                break
            entry, target = self.entry.pieces[number].entry, view[max(start - low, 0) : stop - low]
            if len(target) < stop - start and front != b"":
                left.add(number)
            elif front is None:
                self._fill_located(number, entry, target, job)
            elif not self.files[entry.file].read_behind(offset + max(low - start, 0), front, target, job):
                left.add(number)
        return left

    def _fill_located(self, number: int, entry: Entry, target: memoryview, job: Job) -> None:
        """Pieces of one shape nearly always have the same header, and comparing it is far quicker than locating."""
        front = self._fronts.get(entry.shape)
        if front and len(front) + len(target) <= entry.nbytes and self._fill_behind(entry, front, target, job):
            return
        stored, locator = self._stored(number, job), self.entry.pieces[number].locator
        self._fill(number, np.frombuffer(target, self.dtype.numpy).reshape(entry.shape), whole(entry.shape), job)
        length = stored.entry.offset - entry.offset
        if not front and is_plain(stored.entry) and locator and length <= locator.header_bytes:
            self._fronts[entry.shape] = stored.file.read(entry.offset, length, job)

    def _fill_behind(self, entry: Entry, front: bytes, values: memoryview, job: Job) -> bool:
        return self.files[entry.file].read_behind(entry.offset, front, values, job)

    def _fill(self, number: int, target: Array, inside: Window, job: Job) -> None:
        self._stored(number, job).fill(target, inside, job)

    @cached_property
    def _runs(self) -> list[runs.Run]:
        return runs.of(self.entry)

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        size = len(self.entry.pieces), len(self.shape)
        starts = np.array([piece.origin for piece in self.entry.pieces], np.int64).reshape(size)
        return starts, starts + np.array([piece.entry.shape for piece in self.entry.pieces], np.int64).reshape(size)

    def _parts(self, window: Window) -> list[_Part]:
        """Worked out for all pieces at once, because a large run has hundreds for each tensor."""
        starts, stops = self._bounds
        first, step, count = (
            np.array([(axis.start, axis.step, len(axis)) for axis in window], np.int64).reshape(-1, 3).T
        )
        low, high = np.maximum(-((first - starts) // step), 0), np.minimum(-((first - stops) // step), count)
        touched = np.flatnonzero((low < high).all(axis=1))
        columns = (each[touched].tolist() for each in (low, high, first + low * step - starts))
        return list(map(_Part, touched.tolist(), *columns))

    def _is_sound(self, parts: list[_Part], window: Window) -> bool:
        """Whether each value of the window is in exactly one piece that can be read, whatever is wrong elsewhere."""
        if any(self.entry.pieces[part.number].entry.problem for part in parts):
            return False
        if sum(count_of(part.inside(window)) for part in parts) != count_of(window):
            return False
        covered = np.zeros(shape_of(window), bool)
        for part in parts:
            covered[part.target] = True
        return bool(covered.all())

    def _stored(self, number: int, job: Job) -> StoredValues:
        """Threads may locate a piece at once, and come to the same."""
        if number not in self._located:
            self._located[number] = _located(self.entry.pieces[number], self.files, job)
        return self._located[number]


def _located(piece: Piece, files: Mapping[str, ByteFile], job: Job) -> StoredValues:
    file = files[piece.entry.file]
    entry = piece.locator.locate(piece.entry, file, job) if piece.locator else piece.entry
    return StoredValues(entry, entry.container.open(file) if entry.container else file)
