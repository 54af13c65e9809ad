"""Sums over a pair of windows, in float64. Every metric follows from them, and they merge by addition."""

import json
import math
from dataclasses import dataclass, replace

import numpy as np

from inspector.core import dtypes
from inspector.core.dtypes import Array
from inspector.core.manifest import Shape
from inspector.core.native.loop import Loop
from inspector.core.views import as_float64
from inspector.core.windows import Window, unravel
from inspector.operations.diff.values.places import Spot

_COLUMNS = ("aa", "bb", "ab", "d", "dd", "changed", "beyond", "zeros")
_AA, _DD, _BEYOND, _ZEROS = map(_COLUMNS.index, ("aa", "dd", "beyond", "zeros"))
_WIDEST = len(_COLUMNS)
_BF16 = dtypes.DTYPES["BF16"].numpy
_BLOCK_VALUES = 1 << 16
_SHORTEST_ROW, _JOINED_VALUES = 32, 1024
_NO_ROWS = np.empty(0, np.intp)
_compiled_row_sums = Loop("inspector.operations.diff.values.kernels", "row_sums")


@dataclass
class Sums:
    """Over the positions where both sides are finite; d is b - a.

    `beyond` counts differences larger than a float's rounding. `unlike` counts positions where a side is not
    finite and the other is not the same. `worst_row` is the largest error of a row, relative to a usual row.
    `a_scales` and `b_scales` add up the squared step of each value, where a side is quantised. `zeros` are B's.
    `spots` are the places that are off by more than their own rounding, and `excused` is the part of `dd`
    that calibration may have caused; a merge leaves both alone.
    """

    count: int = 0
    aa: float = 0.0
    bb: float = 0.0
    ab: float = 0.0
    d: float = 0.0
    dd: float = 0.0
    changed: float = 0.0
    beyond: float = 0.0
    zeros: float = 0.0
    max_abs: float = 0.0
    max_at: Shape | None = None
    worst_row: float = 0.0
    unlike: int = 0
    unlike_at: Shape | None = None
    a_scales: float = 0.0
    b_scales: float = 0.0
    excused: float = 0.0
    spots: tuple[Spot, ...] = ()

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Sums":
        sums = cls(**json.loads(data))
        sums.max_at, sums.unlike_at = (None if at is None else tuple(at) for at in (sums.max_at, sums.unlike_at))
        sums.spots = tuple(Spot(*spot) for spot in sums.spots)
        return sums

    def merge(self, other: "Sums") -> None:
        self.count += other.count
        for name in (*_COLUMNS, "a_scales", "b_scales"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        if other.max_abs > self.max_abs:
            self.max_abs, self.max_at = other.max_abs, other.max_at
        self.worst_row = max(self.worst_row, other.worst_row)
        self.unlike, self.unlike_at = self.unlike + other.unlike, self.unlike_at or other.unlike_at

    @property
    def squared_scales(self) -> tuple[float, float]:
        return self.a_scales / max(self.count, 1), self.b_scales / max(self.count, 1)

    @property
    def rel_error(self) -> float:
        return ratio(self.dd, self.aa)

    @property
    def cosine(self) -> float | None:
        if not self.aa or not self.bb:
            return None
        return max(min(self.ab / math.sqrt(self.aa) / math.sqrt(self.bb), 1.0), -1.0) if self.changed else 1.0


def ratio(squared: float, against: float) -> float:
    """Of two norms, given their squares."""
    return math.sqrt(max(squared, 0) / against) if against else math.inf if squared > 0 else 0.0


def measure(a: Array, b: Array, window: Window, slack: tuple[float, float], compiled: bool) -> tuple[Sums, Array]:
    """The sums, and the rows in which B may have lost a value to zero.

    `slack` is the relative and the absolute difference that a change of float type can make.
    """
    shape, rows = a.shape, len(a) if a.ndim > 1 else 1

    def index(flat: int) -> Shape:
        return tuple(axis[step] for axis, step in zip(window, unravel(flat, shape), strict=True))

    same_bits = a.dtype == b.dtype and a.dtype.kind in "iu" and a.itemsize == 8
    inexact = int(np.count_nonzero(a != b)) if same_bits else None
    width = 2 if "c" in (a.dtype.kind, b.dtype.kind) else 1
    a, b = (
        np.ascontiguousarray(each, np.complex128).view(float)
        if width == 2
        else each
        if each.dtype == _BF16
        else dtypes.to_real(each)
        for each in (a, b)
    )
    length = a.size // rows
    # Short rows cost more than their values do, so several are summed as one.
    joined = _JOINED_VALUES // length if length < _SHORTEST_ROW and a.size > _JOINED_VALUES else 1
    a, b = a.reshape(rows, length), b.reshape(rows, length)
    table, result = _joined_sums(a, b, joined, slack, compiled), Sums(a.size // width)
    if not np.isfinite(table).all():
        a, b = as_float64(a), as_float64(b)
        broken = ~(np.isfinite(a) & np.isfinite(b))
        unlike = broken & (a != b) & ~(np.isnan(a) & np.isnan(b))
        result.unlike = int(unlike.sum())
        result.unlike_at = index(int(unlike.argmax()) // width) if result.unlike else None
        a, b = np.where(broken, 0, a), np.where(broken, 0, b)
        table = _joined_sums(a, b, joined, slack, compiled=False)
    result = replace(result, **dict(zip(_COLUMNS, table[:, :_WIDEST].sum(axis=0).tolist(), strict=True)))
    if inexact is not None:
        # Large integers can differ by less than float64 resolves.
        result.changed = inexact
    if (widest := float(table[:, _WIDEST].max())) > 0:
        row = int(table[:, _WIDEST].argmax()) * joined
        with np.errstate(all="ignore"):
            column = int(np.abs(as_float64(b[row : row + joined]) - as_float64(a[row : row + joined])).argmax())
            usual = np.maximum(table[:, _AA], table[:, _AA].mean())
            result.worst_row = math.sqrt(np.nan_to_num(table[:, _DD] / usual).max()) if length >= _SHORTEST_ROW else 0
        result.max_abs, result.max_at = widest, index((row * length + column) // width)
    if not result.zeros:
        return result, _NO_ROWS
    return result, np.flatnonzero((table[:, _ZEROS] * table[:, _BEYOND] > 0).repeat(joined)[:rows])


def _joined_sums(a: Array, b: Array, joined: int, slack: tuple[float, float], compiled: bool) -> Array:
    """A row of sums for each `joined` rows, and one for those left over."""
    if joined == 1:
        return _row_sums(a, b, slack, compiled)
    bulk = len(a) // joined * joined
    parts = ((slice(bulk), bulk // joined), (slice(bulk, None), 1))
    pairs = ((a[rows].reshape(count, -1), b[rows].reshape(count, -1)) for rows, count in parts if len(a[rows]))
    return np.concatenate([_row_sums(*pair, slack, compiled) for pair in pairs])


def _row_sums(a: Array, b: Array, slack: tuple[float, float], compiled: bool) -> Array:
    table = np.empty((len(a), _WIDEST + 1))
    if compiled and {a.dtype, b.dtype} <= {dtypes.F32.numpy, _BF16}:
        first, second = (
            np.ascontiguousarray(each).view(np.uint16 if each.dtype == _BF16 else np.float32) for each in (a, b)
        )
        _compiled_row_sums(first, second, *map(float, slack), table)
        return table
    band = max(_BLOCK_VALUES // a.shape[1], 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(a), band):
            x, y = as_float64(a[start : start + band]), as_float64(b[start : start + band])
            step = y - x
            size = np.abs(step)
            beyond = size > slack[0] * np.abs(x) + slack[1]
            terms = (x * x, y * y, x * y, step, step * step, step != 0, beyond, y == 0)
            table[start : start + band] = np.stack([*(term.sum(axis=1) for term in terms), size.max(axis=1)], axis=1)
    return table
