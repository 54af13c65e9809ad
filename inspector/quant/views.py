"""Lazy views that turn stored parts into codes and scales."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from inspector import dtypes, windows
from inspector.dtypes import DTYPES, Array, DType
from inspector.job import Job
from inspector.manifest import Shape
from inspector.windows import Pace, Values, Window

_SMALL_VALUES = 16 << 10
_REMEMBERED_VALUES = 8 << 20
_FLAT_SPAN = 1 << 18


@dataclass(frozen=True)
class View:
    """Unless it says otherwise, a view has the shape, type and pace of its base."""

    base: Values

    @property
    def shape(self) -> Shape:
        return self.base.shape

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    def pace(self) -> Pace:
        return self.base.pace()


@dataclass(frozen=True)
class Mapped(View):
    """`change` is given the base's values, their window and the job, and keeps the shape."""

    change: Callable[[Array, Window, Job], Array] = field(repr=False)

    def read(self, window: Window, job: Job) -> Array:
        return self.change(self.base.read(window, job), window, job)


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


class Remembered:
    """A part as float32. It is kept once most of it is asked for, since the next chunk will ask again."""

    def __init__(self, base: Values) -> None:
        self.base = base
        self._kept: Array | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return repr(self.base)

    def read(self, window: Window, job: Job) -> Array:
        """`window` has steps of one. The result is shared, and must not be changed."""
        whole = windows.whole(self.base.shape)
        count = windows.count_of(whole)
        worth_keeping = count <= _SMALL_VALUES or count <= min(2 * windows.count_of(window), _REMEMBERED_VALUES)
        if self._kept is None and not worth_keeping:
            return as_float32(self.base.read(window, job))
        with self._lock:
            if (kept := self._kept) is None:
                kept = self._kept = as_float32(self.base.read(whole, job))
        return np.asarray(kept[windows.position(window, whole)])

    def forget(self) -> None:
        self._kept = None


def as_float32(values: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values, np.float32)
