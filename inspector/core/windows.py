"""Windows: rectangular parts of a tensor, and the one interface that reads them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Shape

Window = tuple[range, ...]
"""One ascending range of indices for each axis."""


@dataclass(frozen=True)
class Pace:
    """How to go through a tensor: threads, values at a time, and its axes from outermost in storage to innermost."""

    workers: int
    chunk_values: int
    order: Shape


class Values(Protocol):
    """A tensor's values, stored or computed."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType:
        """The type of what `read` returns."""

    def pace(self) -> Pace: ...

    def read(self, window: Window, job: Job) -> Array:
        """An array in the window's shape, with any strides, that the caller owns."""


@runtime_checkable
class Flowing(Protocol):
    def read(self, window: Window, job: Job) -> Array:
        """As `Values.read`."""

    def flow(self, window: Window, job: Job) -> Iterator[Array] | None:
        """The window as flat pieces that stay in the processor's cache, or None where it has to be read whole.

        Each is overwritten by the next. All but the last hold a power of two of values.
        """


def whole(shape: Sequence[int]) -> Window:
    return tuple(map(range, shape))


def shape_of(window: Window) -> Shape:
    return tuple(map(len, window))


def count_of(window: Window) -> int:
    return math.prod(map(len, window))


def tile_count(window: Window, tile: Sequence[int]) -> int:
    return math.prod(-(-len(axis) // length) for axis, length in zip(window, tile, strict=True))


def tile_at(window: Window, tile: Sequence[int], order: Sequence[int], number: int) -> Window:
    part = list(window)
    for axis in reversed(order):
        number, step = divmod(number, -(-len(window[axis]) // tile[axis]))
        part[axis] = window[axis][step * tile[axis] : (step + 1) * tile[axis]]
    return tuple(part)


def tiles(window: Window, tile: Sequence[int], order: Sequence[int]) -> Iterator[Window]:
    """Cover `window` with tiles of at most the shape `tile`. The last axis of `order` varies fastest."""
    return (tile_at(window, tile, order, number) for number in range(tile_count(window, tile)))


def tile_for(window: Window, most_values: int, order: Sequence[int]) -> Shape:
    """The largest tile of at most `most_values` whose values follow one another in `order`."""
    tile = [1] * len(window)
    room = most_values
    for axis in reversed(order):
        length = max(len(window[axis]), 1)
        tile[axis] = min(length, room)
        if room < length:
            break
        room //= length
    return tuple(tile)


def split(window: Window, most_values: int, order: Sequence[int]) -> Iterator[Window]:
    return tiles(window, tile_for(window, most_values, order), order)


def chunks(values: Values) -> Iterator[Window]:
    pace = values.pace()
    return split(whole(values.shape), pace.chunk_values, pace.order)


def position(part: Window, window: Window) -> tuple[slice, ...]:
    """Where `part` lies in an array that holds `window`."""
    starts = [(inner.start - outer.start) // outer.step for inner, outer in zip(part, window, strict=True)]
    return tuple(slice(start, start + len(inner)) for start, inner in zip(starts, part, strict=True))


def unravel(flat: int, shape: Sequence[int]) -> Shape:
    index = []
    for length in reversed(shape):
        flat, coordinate = divmod(flat, length)
        index.append(coordinate)
    return tuple(reversed(index))


def flat_start(window: Window, shape: Sequence[int]) -> int:
    """The row-major position in the tensor of its first value."""
    position = 0
    for axis, length in zip(window, shape, strict=True):
        position = position * length + axis.start
    return position


def flat_span(shape: Shape, start: int, stop: int) -> Iterator[Window]:
    """The few windows that hold exactly the row-major positions `start` to `stop`, in order."""
    while start < stop:
        index = unravel(start, shape)
        window = [range(coordinate, coordinate + 1) for coordinate in index]
        inner = 1
        for axis in reversed(range(len(shape))):
            length = min(shape[axis] - index[axis], (stop - start) // inner)
            if length:
                window[axis] = range(index[axis], index[axis] + length)
            if length < shape[axis]:
                break
            inner *= length
        yield tuple(window)
        start += count_of(tuple(window))


def flat_positions(window: Window, shape: Sequence[int]) -> Array:
    """The row-major position in the tensor of each value of `window`."""
    positions = np.zeros(1, np.int64)
    for axis, length in zip(window, shape, strict=True):
        positions = (positions[:, None] * length + np.arange(axis.start, axis.stop, axis.step)).ravel()
    return positions


@dataclass(frozen=True)
class Transposed:
    """The last two axes swapped."""

    base: Values

    @property
    def shape(self) -> Shape:
        *leading, rows, columns = self.base.shape
        return (*leading, columns, rows)

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    def pace(self) -> Pace:
        pace, last = self.base.pace(), len(self.shape) - 1
        swapped = {last: last - 1, last - 1: last}
        return Pace(pace.workers, pace.chunk_values, tuple(swapped.get(axis, axis) for axis in pace.order))

    def read(self, window: Window, job: Job) -> Array:
        return self.base.read((*window[:-2], window[-1], window[-2]), job).swapaxes(-1, -2)
