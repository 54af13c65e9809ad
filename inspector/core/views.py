"""Lazy values that are made from other values, window by window."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from inspector.core import dtypes, windows
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.windows import Pace, Values, Window

_SMALL_VALUES = 16 << 10
_REMEMBERED_VALUES = 8 << 20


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


def as_float64(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(dtypes.to_real(np.asarray(values)), np.float64)
