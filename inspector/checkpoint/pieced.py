"""Windows of a tensor that is stored in pieces. Only the pieces that a window touches are read."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from inspector.checkpoint.stored import StoredValues, nameless
from inspector.core import dtypes
from inspector.core.bytefile import LOCAL_LINK, ByteFile, Link
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Entry, Piece, Shape
from inspector.core.windows import Pace, Window, count_of, shape_of
from inspector.errors import FormatError


class _Part(NamedTuple):
    """What a window takes from one piece: where that goes in the result, and where it is in the piece."""

    number: int
    target: tuple[slice, ...]
    inside: Window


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
        parts = self._parts(window)
        if self.entry.problem and not self._is_sound(parts, values.shape):
            raise FormatError(f"{self.entry.name} cannot be read: {self.entry.problem}")
        link = self._link

        def place(part: _Part) -> None:
            piece, target = self.entry.pieces[part.number], values[(*part.target, ...)]
            if target.shape != piece.entry.shape:
                self._stored(part.number, job).fill(target, part.inside, job)
                return
            with self._held(piece, target.nbytes, job) if link.waits else nullcontext():
                _located(piece, self.files, job).fill(target, part.inside, job)

        for _ in job.map(place, parts, link.workers if link.waits else 1):
            pass
        return values

    def _held(self, piece: Piece, nbytes: int, job: Job) -> AbstractContextManager[None]:
        """A piece that is wanted whole takes one request together with its header."""
        if not piece.locator:
            return nullcontext()
        entry = piece.entry
        return self.files[entry.file].holding(entry.offset, min(piece.locator.header_bytes + nbytes, entry.nbytes), job)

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
        bounds = np.stack([low, high, first + low * step - starts, first + high * step - starts], axis=1)[touched]
        steps = step.tolist()
        return [
            _Part(number, tuple(map(slice, begin, end)), tuple(map(range, inner_begin, inner_end, steps)))
            for number, (begin, end, inner_begin, inner_end) in zip(touched.tolist(), bounds.tolist(), strict=True)
        ]

    def _is_sound(self, parts: list[_Part], shape: Shape) -> bool:
        """Whether each value of the window is in exactly one piece that can be read, whatever is wrong elsewhere."""
        if any(self.entry.pieces[part.number].entry.problem for part in parts):
            return False
        if sum(count_of(part.inside) for part in parts) != math.prod(shape):
            return False
        covered = np.zeros(shape, bool)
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
