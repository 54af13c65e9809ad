"""Casts that round as torch's do, and what they lose beyond rounding."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array, DType
from inspector.operations.convert.draft import RefusedError
from inspector.operations.convert.plan import Change

_HARMFUL_SHARE = 0.05
"""A few weights of any real model lie too near zero for float16, and nothing depends on those."""
_LISTED = 20


class Loss(NamedTuple):
    """Counts of values. `normal` are those that keep the new type's full precision."""

    overflowed: int = 0
    flushed: int = 0
    nonzero: int = 0
    normal: int = 0

    def plus(self, other: "Loss") -> "Loss":
        return Loss(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    @property
    def is_harmful(self) -> bool:
        is_faded = not self.normal or self.flushed >= _HARMFUL_SHARE * self.nonzero
        return bool(self.overflowed or (self.flushed and is_faded))

    def __str__(self) -> str:
        counts = ((self.overflowed, "to infinity"), (self.flushed, "to zero"))
        lost = words.listed([f"{count:,} {where}" for count, where in counts if count])
        return f"{lost}, of {words.plural(self.nonzero, 'non-zero value')}"


@cache
def can_lose(source: DType, target: DType) -> bool:
    if source == target or source.kind != "float":
        return False
    before, after = ml_dtypes.finfo(source.numpy), ml_dtypes.finfo(target.numpy)
    is_finer = float(before.smallest_subnormal) < float(after.smallest_subnormal)
    return is_finer or float(before.max) > float(after.max)


def _cast(values: Array, target: DType) -> Array:
    with np.errstate(all="ignore"):
        # torch goes from float64 to a 16-bit type by way of float32, and so rounds twice.
        wide = values.astype(np.float32, copy=False) if target.bits == 16 else values
        return wide.astype(target.numpy, copy=False)


@cache
def _table(source: np.dtype[np.generic], target: DType) -> Array:
    return _cast(np.arange(1 << 16, dtype=np.uint16).view(source), target)


def _magnitudes(values: Array) -> Array:
    """As integers, which sort as the floats do, and are many times faster to go through than 16-bit ones."""
    codes: Array = values.view(f"u{values.itemsize}") & ((1 << (8 * values.itemsize - 1)) - 1)
    return codes


def _count_finite(magnitudes: Array, numpy: np.dtype[np.generic]) -> int:
    return int(np.count_nonzero(magnitudes < _magnitudes(np.full(1, np.inf, numpy))))


def cast(values: Array, source: DType, target: DType) -> tuple[Array, Loss]:
    """`values` are flat and dense."""
    if source.numpy == target.numpy:
        return values, Loss()
    result = _table(values.dtype, target).take(values.view(np.uint16)) if source.bits == 16 else _cast(values, target)
    if not can_lose(source, target):
        return result, Loss()
    values = values if source.bits >= 16 else values.astype(np.float32)
    before, after = _magnitudes(values), _magnitudes(result)
    least_normal = _magnitudes(np.full(1, ml_dtypes.finfo(target.numpy).smallest_normal, target.numpy))
    nonzero, finite = int(np.count_nonzero(before)), _count_finite(after, result.dtype)
    overflowed = _count_finite(before, values.dtype) - finite if finite < after.size else 0
    normal = int(np.count_nonzero(after >= least_normal))
    return result, Loss(overflowed, nonzero - int(np.count_nonzero(after)), nonzero, normal)


def judged(losses: Mapping[str, Loss], dtype: DType, force: bool) -> tuple[Change, ...]:
    """Raises if the cast does harm, unless that is forced."""
    harmful = [f"{name}: {loss}" for name, loss in losses.items() if loss.is_harmful]
    count = words.plural(len(harmful), "tensor")
    if harmful and not force:
        wider = "bfloat16 or float32" if dtype.name == "F16" else "a wider type"
        more = [f"and {len(harmful) - _LISTED:,} more; --force --dry-run lists all"] if harmful[_LISTED:] else []
        raise RefusedError(
            f"The cast to {dtype.torch} would overflow or flush values of {count}. Choose {wider} with --dtype, "
            "or pass --force to lose them." + "".join(f"\n  {line}" for line in (*harmful[:_LISTED], *more))
        )
    changes = []
    if harmful:
        named = words.some([name for name, loss in losses.items() if loss.is_harmful])
        message = f"As forced, the cast overflows or flushes values of {count}: {named}."
        changes.append(Change("loss", message, tuple(harmful)))
    if slight := {name: loss for name, loss in losses.items() if loss.flushed and not loss.is_harmful}:
        share = max(loss.flushed / loss.nonzero for loss in slight.values())
        message = (
            f"Rounded {words.plural(sum(loss.flushed for loss in slight.values()), 'tiny value')} to zero in "
            f"{words.plural(len(slight), 'tensor')}, at most {words.percent(share)} of any."
        )
        changes.append(Change("flush", message, tuple(f"{name}: {loss}" for name, loss in slight.items())))
    return tuple(changes)
