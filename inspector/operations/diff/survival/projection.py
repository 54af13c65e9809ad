"""Reads the same windows of the base, A and B, and projects what B changed onto what A changed."""

import json
from dataclasses import astuple, dataclass, replace

import numpy as np

from inspector.checkpoint.tensor import Tensor
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.views import as_float64
from inspector.core.windows import Window
from inspector.engine import budget
from inspector.engine.reducer import Planned, Reducer
from inspector.errors import BudgetError
from inspector.models.family import PERMUTATION
from inspector.operations.diff.operand import Operand
from inspector.operations.diff.survival.alignment import Triple

_CHUNK_VALUES, _BAND_VALUES = 1 << 20, 1 << 14


@dataclass
class Projection:
    """Sums of products, where w is the base, c is A's change A - w, and g is the gap B - A. All three are finite.

    `rounded_away` is the sum of c times what a cast of A to the base's type would add. `moved_in_a` counts the values
    of A that are no mere cast of the base's, and `moved_in_b` those of B that differ from the base's.
    """

    count: int = 0
    ww: float = 0.0
    wc: float = 0.0
    cc: float = 0.0
    cg: float = 0.0
    gg: float = 0.0
    cccc: float = 0.0
    cccg: float = 0.0
    ccgg: float = 0.0
    rounded_away: float = 0.0
    moved_in_a: int = 0
    moved_in_b: int = 0

    def merge(self, other: "Projection") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def to_bytes(self) -> bytes:
        return json.dumps(astuple(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Projection":
        return cls(*json.loads(data))


def short_float(operand: Operand) -> DType | None:
    """The type that it is stored in, if that is a plain float of 16 bits or fewer."""
    dtype = operand.tensor.full.dtype
    return dtype if dtype.kind == "float" and dtype.numpy.itemsize <= 2 else None


def _cast(values: Array, dtype: DType | None) -> Array:
    return values if dtype is None else as_float64(values.astype(np.float32).astype(dtype.numpy))


def _dot(first: Array, second: Array) -> float:
    """Not by BLAS, whose threads would make the last digits depend on the machine."""
    return float(np.einsum("i,i", first, second))


def project(base: Array, a: Array, b: Array, base_type: DType | None, a_type: DType | None) -> Projection:
    """The arrays are flat, in float64."""
    if not (finite := np.isfinite(base + a + b)).all():
        return replace(project(base[finite], a[finite], b[finite], base_type, a_type), count=len(a))
    c, g = a - base, b - a
    cc, cg = c * c, c * g
    products = ((base, base), (base, c), (c, c), (c, g), (g, g), (cc, cc), (cc, cg), (cg, cg))
    is_recast = base_type != a_type
    rounded_away = _dot(c, _cast(a, base_type) - a) if is_recast and base_type else 0.0
    moved_in_a = np.count_nonzero(a - _cast(base, a_type) if is_recast else c)
    sums = [_dot(*each) for each in products]
    return Projection(len(a), *sums, rounded_away, int(moved_in_a), int(np.count_nonzero(b != base)))  # type: ignore[call-arg,arg-type]


class Projector(Reducer[Triple, Projection, Projection]):
    result, label, noun = Projection, "Measuring {size} against the base, in {subjects}", "pair"

    def __init__(self, planned: Planned[Triple], job: Job, among: int, compiled: bool) -> None:
        super().__init__(planned, job, among, compiled)
        a = self.subject.a
        pace = a.values.pace()
        pace = replace(pace, chunk_values=min(pace.chunk_values, _CHUNK_VALUES))
        self.nbytes = max(operand.nbytes for operand in self.subject.operands)
        self.windows = budget.sample(a.name, a.shape, pace, planned.share, a.nbytes, among)

    @staticmethod
    def tensors_of(subject: Triple) -> tuple[Tensor, ...]:
        return subject.tensors

    @staticmethod
    def sampling_cost(subject: Triple, nbytes: int) -> int:
        return nbytes + sum(each.nbytes for each in subject.operands if PERMUTATION in each.transforms)

    def examine(self, window: Window) -> Projection:
        triple, total = self.subject, Projection()
        try:
            arrays = [np.reshape(operand.values.read(window, self.job), -1) for operand in triple.operands]
        except BudgetError:
            return total
        if any(each.dtype.kind == "c" for each in arrays):
            arrays = [np.ascontiguousarray(each, np.complex128).view(float) for each in arrays]
        with np.errstate(all="ignore"):
            for start in range(0, len(arrays[0]), _BAND_VALUES):
                base, a, b = (as_float64(each[start : start + _BAND_VALUES]) for each in arrays)
                total.merge(project(base, a, b, short_float(triple.base), short_float(triple.a)))
        return total

    def finish(self, merged: Projection) -> Projection:
        return merged
