"""A base's weight with an adapter's change made, as lazy values in float64."""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np

from inspector.checkpoint.tensor import Tensor
from inspector.core import dtypes, windows
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.views import View, as_float32, as_float64
from inspector.core.windows import Values, Window

_F64 = dtypes.DTYPES["F64"]


def _slices(window: Window) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in window)


class Whole:
    """A small tensor, read once and kept until all the weights that use it have been read."""

    def __init__(self, values: Values, users: int = 1) -> None:
        self._values, self._users = values, users
        self._done: set[object] = set()
        self._kept: Array | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return repr(self._values)

    def get(self, job: Job) -> Array:
        with self._lock:
            if self._kept is None:
                self._kept = as_float64(self._values.read(windows.whole(self._values.shape), job))
            return self._kept

    def forget(self, user: object = None) -> None:
        with self._lock:
            self._done.add(user)
            if len(self._done) >= self._users:
                self._kept, self._done = None, set()


@dataclass(frozen=True)
class Change(View, ABC):
    @property
    def dtype(self) -> DType:
        return _F64

    def read(self, window: Window, job: Job) -> Array:
        with np.errstate(all="ignore"):
            return self.changed(as_float64(self.base.read(window, job)), window, job)

    @abstractmethod
    def changed(self, values: Array, window: Window, job: Job) -> Array: ...

    def forget(self, user: object) -> None:
        for each in vars(self).values():
            if isinstance(each, Whole | Change):
                each.forget(user)


@dataclass(frozen=True)
class LowRank(Change):
    """Plus `scale` × up @ down. A `flipped` weight is [in, out]. A convolution's kernel is in `down`."""

    down: Whole
    up: Whole
    scale: float
    flipped: bool = False

    def changed(self, values: Array, window: Window, job: Job) -> Array:
        down, up = self.down.get(job), self.up.get(job)
        outputs, *inputs = _slices(window[::-1] if self.flipped else window)
        down = down.reshape(len(down), *(self.shape[:1] if self.flipped else self.shape[1:]))
        update = np.tensordot(self.scale * up.reshape(len(up), -1)[outputs], down[:, *inputs], 1)
        total: Array = values + (update.T if self.flipped else update)
        return total


@dataclass(frozen=True)
class ExpertsLowRank(LowRank):
    """The factors serve a stack of `experts`. The base is that stack, or the rows from `first_row` of one `expert`."""

    experts: int = 1
    expert: int | None = None
    first_row: int = 0

    def changed(self, values: Array, window: Window, job: Job) -> Array:
        if self.expert is not None:
            rows = range(window[0].start + self.first_row, window[0].stop + self.first_row, window[0].step)
            window = (range(self.expert, self.expert + 1), rows, window[1])
        chosen, *axes = _slices(window)
        outputs, inputs = axes[::-1] if self.flipped else axes
        down, up = self.down.get(job), self.up.get(job)
        # PEFT lays out one factor expert by expert, and the other rank by rank.
        right = down.reshape(self.experts, -1, down.shape[1])[chosen, :, inputs]
        left = up.reshape(len(up), -1, self.experts)[outputs, :, chosen].transpose(2, 0, 1)
        update = (self.scale * left) @ right
        total: Array = values + (update.swapaxes(1, 2) if self.flipped else update).reshape(values.shape)
        return total


def _along(vector: Array, axis: int, window: Window) -> Array:
    """The window's part of `vector`, shaped to multiply its values."""
    shape = [-1 if each == axis else 1 for each in range(len(window))]
    return vector.reshape(-1)[_slices(window)[axis]].reshape(shape)


@dataclass(frozen=True)
class Scaled(Change):
    """IA3: one gain for each index of `axis`."""

    gains: Whole
    axis: int

    def changed(self, values: Array, window: Window, job: Job) -> Array:
        scaled: Array = values * _along(self.gains.get(job), self.axis, window)
        return scaled


@dataclass(frozen=True)
class Shifted(Change):
    """A bias plus `scale` × the up factor's own."""

    shift: Whole
    scale: float

    def changed(self, values: Array, window: Window, job: Job) -> Array:
        shifted: Array = values + self.scale * _along(self.shift.get(job), 0, window)
        return shifted


@dataclass(frozen=True)
class RowsReplaced(Change):
    """Trainable tokens. Despite PEFT's name for them, the stored rows are no deltas."""

    rows: Whole
    indices: tuple[int, ...]

    def changed(self, values: Array, window: Window, job: Job) -> Array:
        for number, index in enumerate(self.indices):
            if index in window[0]:
                values[window[0].index(index)] = self.rows.get(job)[number, _slices(window)[1]]
        return values


def _squares(values: Array, axis: int) -> Array:
    total: Array = np.square(values).sum(tuple(each for each in range(values.ndim) if each != axis), keepdims=True)
    return total


@dataclass(frozen=True)
class _Norms(View):
    """The norm of all that lies at each index of `axis`. Reading it streams the whole base."""

    axis: int

    @property
    def shape(self) -> tuple[int]:
        return (self.base.shape[self.axis],)

    def read(self, window: Window, job: Job) -> Array:
        squares = np.zeros(self.shape)
        for chunk in windows.chunks(self.base):
            squares[_slices(chunk)[self.axis]] += _squares(self.base.read(chunk, job), self.axis).reshape(-1)
        return np.sqrt(squares)[_slices(window)]


@dataclass(frozen=True)
class Renormed(Change):
    """DoRA: what lies at each index of `axis` keeps its direction, and is given the length in `magnitudes`."""

    magnitudes: Whole
    axis: int
    norms: Whole = field(repr=False)

    @classmethod
    def of(cls, base: Values, magnitudes: Whole, axis: int) -> "Renormed":
        return cls(base, magnitudes, axis, Whole(_Norms(base, axis)))

    def changed(self, values: Array, window: Window, job: Job) -> Array:
        has_all = all(len(window[each]) == length for each, length in enumerate(self.shape) if each != self.axis)
        norms = np.sqrt(_squares(values, self.axis)) if has_all else _along(self.norms.get(job), self.axis, window)
        renormed: Array = values * (_along(self.magnitudes.get(job), self.axis, window) / norms)
        return renormed


@dataclass(frozen=True)
class _Narrowed(Change):
    @property
    def dtype(self) -> DType:
        return dtypes.F32

    def changed(self, values: Array, window: Window, job: Job) -> Array:
        return as_float32(values)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MergedTensor(Tensor):
    """It has the name and the bytes of the `original`. `parts_used` are the adapter's, and `how` is in words."""

    original: Tensor
    parts_used: tuple[Tensor, ...]
    how: tuple[str, ...]

    @classmethod
    def of(cls, before: Tensor, values: Change, parts: tuple[Tensor, ...], how: str) -> "MergedTensor":
        """`values` are made from those of `before`, which may have been changed already."""
        if isinstance(before, cls):
            return replace(before, full=values, parts_used=before.parts_used + parts, how=(*before.how, how))
        info = before.info._replace(dtype=dtypes.F32.name, scheme=None)
        files = tuple(dict.fromkeys([*before.files, *(file for part in parts for file in part.files)]))
        stored = (before.entries, files, before.cache, before.job)
        return cls(info, values, *stored, parts=before.parts, original=before, parts_used=parts, how=(how,))

    def in_float32(self) -> "MergedTensor":
        return replace(self, full=_Narrowed(self.full))

    @property
    def encoding(self) -> DType:
        """No file holds these values, so any file's may be a rounding of them."""
        return _F64

    @property
    def recipe(self) -> tuple[object, ...]:
        return self.original.recipe, repr(self.full), str(self.selection)

    def forget(self) -> None:
        self.original.forget()
        if isinstance(self.full, Change):
            self.full.forget(self.name)
