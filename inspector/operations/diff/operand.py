"""One side of a pair: a stored tensor, or a part of it, seen through the transforms that bring it into line."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from inspector.checkpoint.tensor import Tensor
from inspector.core import dtypes
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.slicing import Selection, SlicedValues
from inspector.core.views import Mapped, View, as_float32, as_float64
from inspector.core.windows import Transposed, Values, Window
from inspector.quant.weight import observed


def rope_order(rows: int, heads: int) -> Array:
    """For each row in transformers' order, where llama.cpp and Meta keep it."""
    return np.arange(rows).reshape(heads, -1, 2).swapaxes(1, 2).reshape(-1)


@dataclass(frozen=True)
class Unpermuted(View):
    """Q or K with each head's interleaved pairs put back into two halves."""

    heads: int

    def read(self, window: Window, job: Job) -> Array:
        places = rope_order(self.shape[0], self.heads)[window[0].start : window[0].stop : window[0].step]
        low, high = int(places.min()), int(places.max())
        if high - low < 2 * len(places):
            return self.base.read((range(low, high + 1), *window[1:]), job).take(places - low, axis=0)
        # A few rows from both halves of a head lie far apart; reading between them would waste a budget.
        runs = np.split(places, np.flatnonzero(np.diff(places) != 2 * window[0].step) + 1)
        step = 2 * window[0].step
        return np.concatenate([self.base.read((range(run[0], run[-1] + 1, step), *window[1:]), job) for run in runs])


@dataclass(frozen=True)
class Computed(Mapped):
    """A change that yields floats, whatever the base's type."""

    yields: DType = dtypes.F32

    @property
    def dtype(self) -> DType:
        return self.yields


@dataclass(frozen=True)
class Operand:
    tensor: Tensor
    values: Values
    transforms: tuple[str, ...] = ()
    part: str = ""
    """Which part of the tensor this is, if not all of it."""
    source: Tensor | None = None
    """The base weight, where `tensor` is an adapter's update to it."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Operand":
        return cls(tensor, tensor.values)

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def count(self) -> int:
        return math.prod(self.values.shape)

    @property
    def nbytes(self) -> int:
        stored = self.source or self.tensor
        return stored.nbytes * self.count // max(stored.count, 1)

    @property
    def recipe(self) -> tuple[object, ...]:
        """As `Tensor.recipe`."""
        if self.values is self.tensor.full:
            return self.tensor.recipe
        return self.tensor.recipe, self.source and self.source.recipe, self.transforms, repr(self.values)

    def read(self, window: Window, job: Job) -> tuple[Array, float]:
        """The values, and the mean square of their scales, which says what rounding should cost."""
        if not self.tensor.weight or self.source:
            return self.values.read(window, job), 0.0
        seen = [np.empty(0)]
        values = observed(self.values, lambda codes, scales: seen.append(scales)).read(window, job)
        finite = seen[-1][np.isfinite(seen[-1])]
        return values, float(np.square(finite, dtype=float).sum()) / max(finite.size, 1)

    def through(self, values: Values, transform: str | None = None) -> "Operand":
        return replace(self, values=values, transforms=(*self.transforms, transform) if transform else self.transforms)

    def sliced(self, key: object, transform: str | None = None, part: str = "") -> "Operand":
        sliced = self.through(SlicedValues(self.values, Selection.everything(self.shape).select(key)), transform)
        return replace(sliced, part=", ".join(filter(None, (self.part, part))))

    def transposed(self, transform: str | None) -> "Operand":
        return self.through(Transposed(self.values), transform)

    def changed(self, change: Callable[[Array, Window, Job], Array], transform: str) -> "Operand":
        return self.through(Computed(self.values, lambda values, *rest: change(as_float32(values), *rest)), transform)

    def corner_window(self, *lengths: int) -> Window:
        """The first values along each axis. The last length stands for all further axes."""
        limits = [*lengths, *lengths[-1:] * len(self.shape)]
        return tuple(range(min(length, limit)) for length, limit in zip(self.shape, limits, strict=False))

    def corner(self, job: Job, *lengths: int) -> Array:
        return as_float64(self.values.read(self.corner_window(*lengths), job))


@dataclass(frozen=True)
class Match:
    """Two operands that should hold the same values. `heads` is given for Q and K."""

    a: Operand
    b: Operand
    how: str | None = None
    heads: int | None = None

    @property
    def name(self) -> str:
        return self.a.name

    @property
    def count(self) -> int:
        return self.a.count

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.a.source or self.a.tensor, self.b.source or self.b.tensor

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + (0 if self.b.values is self.a.values else self.b.nbytes)

    @property
    def recipe(self) -> tuple[object, ...]:
        return self.a.recipe, self.b.recipe

    @property
    def transform(self) -> str | None:
        return "; ".join(dict.fromkeys(filter(None, (self.how, *self.a.transforms, *self.b.transforms)))) or None
