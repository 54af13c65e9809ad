"""The one formula behind every layout: value = (level of the code - zero) × scale + offset."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from inspector.core import dtypes, windows
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.native.loop import Loop, are_loaded
from inspector.core.views import Remembered, as_float32
from inspector.core.windows import Pace, Transposed, Values, Window
from inspector.errors import FormatError
from inspector.quant.scheme import Scheme

_CHUNK_VALUES = 1 << 21
_WORTH_COMPILING = 1 << 22
_COUNTABLE_BLOCK, _COUNTABLE_RUN = 4096, 32
_decode, _count_in_blocks = (Loop("inspector.quant.kernels", name) for name in ("decode", "count_in_blocks"))

Levels = Callable[[Job], Array]
"""The float32 value of each code."""
Observer = Callable[[Array | None, Array], None]
"""Is shown the codes and the scales of each window that is read."""


def levels_of(dtype: DType, shift: int = 0) -> Levels:
    return lambda job: as_float32(np.arange(1 << int(dtype.bits), dtype=np.uint8).view(dtype.numpy)) - np.float32(shift)


def integer_levels(bits: int, shift: int = 0) -> Levels:
    return lambda job: np.arange(1 << bits, dtype=np.float32) - np.float32(shift)


@dataclass(frozen=True)
class BlockValues:
    """One value for each block of the weight. With `groups`, a stored list assigns the last axis to its blocks."""

    part: Remembered
    blocks: Shape
    groups: Remembered | None = None

    def read(self, window: Window, job: Job) -> tuple[Array, Array]:
        """The values for each row of the window, and for each column which of them applies."""
        places = [
            np.arange(axis.start, axis.stop, axis.step) // block
            for axis, block in zip(window, self.blocks, strict=True)
        ]
        if self.groups:
            listed = self.groups.read(windows.whole(self.groups.base.shape), job)
            if listed.min() >= 0 and listed.max() < self.part.base.shape[-1]:
                places[-1] = listed[window[-1].start : window[-1].stop : window[-1].step].astype(np.intp)
            elif (listed != -1).any():
                raise FormatError("The weight's g_idx names groups that have no scale. Use --raw, or quantise again.")
        values = self.part.read(tuple(range(int(axis.min()), int(axis.max()) + 1) for axis in places), job)
        for number, axis in enumerate(places[:-1]):
            values = values.take(axis - axis.min(), axis=number)
        return values.reshape(-1, values.shape[-1]), places[-1] - places[-1].min()


@dataclass(frozen=True)
class Dequantised:
    """Without `levels` the codes are wider than a byte, and are their own levels."""

    codes: Values
    levels: Levels | None = field(repr=False)
    scale: BlockValues
    zero: BlockValues | None = None
    offset: BlockValues | None = None
    observer: Observer | None = field(default=None, repr=False)

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    @property
    def dtype(self) -> DType:
        return dtypes.F32

    def pace(self) -> Pace:
        pace = self.codes.pace()
        values = _CHUNK_VALUES if pace.chunk_values >= 1 << 20 else pace.chunk_values
        # Many threads pay only while they wait for a network, and each holds a decoded chunk.
        return Pace(min(pace.workers, 8), values, pace.order)

    def read(self, window: Window, job: Job) -> Array:
        if not windows.count_of(window):
            return np.empty(windows.shape_of(window), np.float32)
        return self._decode(window, job)[0]

    def read_with_steps(self, window: Window, job: Job) -> tuple[Array, Array]:
        """The values, and for each how far the next one is that its scale could have given."""
        values, codes, scales, columns = self._decode(window, job)
        steps = np.abs(scales).take(columns, axis=1)
        if self.levels and ((gaps := _gaps(self.levels(job))) != 1).any():
            with np.errstate(all="ignore"):
                steps = steps * gaps.take(codes, mode="wrap")
        return values, steps.reshape(values.shape)

    @property
    def is_countable(self) -> bool:
        """Whether so many values share each scale that counting codes is quicker than looking at every value."""
        if not self.levels or self.zero or self.offset or self.scale.groups or not self.shape:
            return False
        block = list(map(min, self.scale.blocks[-2:], self.shape[-2:]))
        return block[-1] >= _COUNTABLE_RUN and math.prod(block) >= _COUNTABLE_BLOCK

    def read_counted(self, window: Window, job: Job) -> tuple[Array, tuple[Array, Array]]:
        """The values. Also the value of each pair of a scale and a code that occurs, and how often it does."""
        assert self.levels
        values, codes, scales, columns = self._decode(window, job)
        ends = np.append(np.flatnonzero(np.diff(columns)) + 1, len(columns))
        scales = scales.take(columns[ends - 1], 1)
        # A band is a stretch of rows with the same scales, down to the sign of a zero.
        bits = scales.view(np.uint32)
        starts_band = np.append(True, (bits[1:] != bits[:-1]).any(axis=1))
        scales = scales[starts_band]
        counts = np.zeros((*scales.shape, 256), np.uint32)
        _count_in_blocks(codes, starts_band.cumsum(dtype=np.int64) - 1, ends, counts)
        with np.errstate(all="ignore"):
            products = scales[:, :, None] * np.resize(self.levels(job), 256)
        used = counts != 0
        return values, (products[used], counts[used])

    def _decode(self, window: Window, job: Job) -> tuple[Array, Array, Array, Array]:
        codes = self.codes.read(window, job).reshape(-1, len(window[-1]) if window else 1)
        codes = np.ascontiguousarray(codes).view(np.uint8) if self.levels else codes
        shape, window = windows.shape_of(window), window or (range(1),)
        scales, columns = self.scale.read(window, job)
        zeros, zero_columns = self.zero.read(window, job) if self.zero else (np.zeros_like(scales), columns)
        if self.observer:
            self.observer(codes if self.levels else None, scales)
        with np.errstate(all="ignore"):
            if self.levels and (math.prod(self.shape) > _WORTH_COMPILING or are_loaded()):
                values = _decode_in_runs(codes, self.levels(job), scales, columns, zeros, zero_columns)
            else:
                values = self.levels(job)[codes] if self.levels else as_float32(codes)
                values = (values - zeros[:, zero_columns] if self.zero else values) * scales[:, columns]
            if self.offset:
                offsets, columns = self.offset.read(window, job)
                values += offsets[:, columns]
        return values.reshape(shape), codes, scales, columns


def _gaps(levels: Array) -> Array:
    """For each level, the distance to the farther of its neighbours."""
    ladder = np.unique(levels[np.isfinite(levels)])
    if len(ladder) < 2:
        return np.zeros_like(levels)
    between = np.pad(np.diff(ladder), 1)
    return np.asarray(np.maximum(between[:-1], between[1:]).take(np.searchsorted(ladder, levels), mode="clip"))


def observed(values: Any, observer: Observer) -> Values:
    """The same views of a quantised weight, with `observer` on the weight beneath them."""
    if isinstance(values, Dequantised):
        return replace(values, observer=observer)
    rebuilt: Values = replace(values, base=observed(values.base, observer))
    return rebuilt


def _decode_in_runs(
    codes: Array, levels: Array, scales: Array, columns: Array, zeros: Array, zero_columns: Array
) -> Array:
    ends = np.append(np.flatnonzero(np.diff(columns) | np.diff(zero_columns)) + 1, len(columns))
    values = np.empty(codes.shape, np.float32)
    # The kernel checks no bounds, so every byte gets a level.
    padded = np.resize(levels, 256)
    _decode(codes, padded, scales.take(columns[ends - 1], 1), zeros.take(zero_columns[ends - 1], 1), ends, values)
    return values


@dataclass(frozen=True)
class Weight:
    """A quantised weight, bound to its parts. `core` is the transpose of it where the layout stores it that way."""

    encoding: Scheme
    core: Dequantised
    transposed: bool = False

    def values(self) -> Values:
        return Transposed(self.core) if self.transposed else self.core

    def forget(self) -> None:
        for grid in filter(None, (self.core.scale, self.core.zero, self.core.offset)):
            grid.part.forget()
            if grid.groups:
                grid.groups.forget()
