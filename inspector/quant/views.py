"""Lazy views that turn stored parts into codes and scales."""

import math
from dataclasses import dataclass

import numpy as np

from inspector.core import dtypes, windows
from inspector.core.dtypes import DTYPES, Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.views import View
from inspector.core.windows import Pace, Window

_FLAT_SPAN = 1 << 18


@dataclass(frozen=True)
class Unpacked(View):
    """Codes of `bits` each, streamed along the last axis, least significant bit first.

    `order` says where each of a run of codes sits, if not in order. With `per_word`, codes never cross a word.
    """

    bits: int
    length: int
    order: Shape = ()
    per_word: int = 0

    @property
    def shape(self) -> Shape:
        return (*self.base.shape[:-1], self.length)

    @property
    def dtype(self) -> DType:
        return DTYPES["U8"]

    def read(self, window: Window, job: Job) -> Array:
        if not windows.count_of(window):
            return np.empty(windows.shape_of(window), np.uint8)
        *leading, wanted = window
        word_bits = 8 * self.base.dtype.numpy.itemsize
        # A run is the fewest words that hold a whole number of codes.
        run_words = 1 if self.per_word else self.bits // math.gcd(self.bits, word_bits)
        run_codes = self.per_word or run_words * word_bits // self.bits
        first, last = wanted[0] // run_codes, wanted[-1] // run_codes
        words = range(first * run_words, min((last + 1) * run_words, self.base.shape[-1]))
        data = np.ascontiguousarray(self.base.read((*leading, words), job)).view(np.uint8)
        rows = data.shape[:-1]
        if self.per_word:
            codes = dtypes.unpack_bits(data.reshape(*rows, -1, word_bits // 8), self.bits)[..., :run_codes]
        else:
            codes = dtypes.unpack_bits(data, self.bits)
        if self.order:
            codes = codes.reshape(*rows, -1, len(self.order)).take(self.order, axis=-1)
        start = wanted[0] - first * run_codes
        return codes.reshape(*rows, -1)[..., start : start + wanted[-1] - wanted[0] + 1 : wanted.step]


@dataclass(frozen=True)
class FromFlat(View):
    """A flat base laid out row-major in `target`, each of its values standing for `repeat` positions."""

    target: Shape
    repeat: int = 1

    @property
    def shape(self) -> Shape:
        return self.target

    def pace(self) -> Pace:
        pace = self.base.pace()
        return Pace(pace.workers, pace.chunk_values, tuple(range(len(self.target))))

    def read(self, window: Window, job: Job) -> Array:
        result = np.empty(windows.shape_of(window), self.dtype.numpy)
        row_step = math.prod(self.target[1:]) * window[0].step
        tile = (max(_FLAT_SPAN // max(row_step, 1), 1), *result.shape[1:])
        for band in windows.tiles(window, tile, range(len(window))):
            places = windows.flat_positions(band, self.target) // self.repeat
            flat = self.base.read((range(int(places[0]), int(places[-1]) + 1),), job)
            result[windows.position(band, window)] = flat[places - places[0]].reshape(windows.shape_of(band))
        return result


@dataclass(frozen=True)
class Untiled(View):
    """Scales kept in the 128 × 4 tiles that NVIDIA's kernels read, and padded to whole tiles."""

    target: Shape

    @property
    def shape(self) -> Shape:
        return self.target

    def read(self, window: Window, job: Job) -> Array:
        rows, columns = window
        first, width = rows[0] // 128 * 128, self.base.shape[1]
        tiled = self.base.read((range(first, (rows[-1] // 128 + 1) * 128), range(width)), job)
        plain = tiled.reshape(-1, width // 4, 32, 4, 4).transpose(0, 3, 2, 1, 4).reshape(-1, width)
        return np.asarray(plain[np.ix_(np.array(rows) - first, np.array(columns))])


@dataclass(frozen=True)
class StackedRows(View):
    """Codes of `bits` each. The lowest bits of the base hold the first rows, the next bits as many more, and so on."""

    bits: int
    rows: int

    @property
    def shape(self) -> Shape:
        return (self.rows, *self.base.shape[1:])

    def read(self, window: Window, job: Job) -> Array:
        wanted, height, bands = window[0], self.base.shape[0], []
        while wanted:
            level, first = divmod(wanted[0], height)
            rows = range(first, height, wanted.step)[: len(wanted)]
            bands.append((self.base.read((rows, *window[1:]), job) >> (self.bits * level)) & ((1 << self.bits) - 1))
            wanted = wanted[len(rows) :]
        return np.concatenate(bands) if bands else np.empty(windows.shape_of(window), np.uint8)
