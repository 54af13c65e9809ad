"""The numbers that a model's code puts into its graph: scales, epsilons, shapes and masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inspector.core import windows
from inspector.core.views import as_float64
from inspector.models import anatomy
from inspector.operations.diff.graphs import constants, places
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Operand

_MOST_SHOWN, _MOST_VALUES = 8, 1 << 22
_TINY, _HUGE, _ENDLESS = 2e-7, 1e4, 1e9
"""Converters to float16 clamp what lies beyond the first two. That is harmless for masks and stand-ins for infinity."""


def difference(sides: Sequence[Side], *operands: Operand) -> tuple[str, bool]:
    """How two literals differ, and whether the tensors are fit to be judged as a pair."""
    both = list(zip(sides, operands, strict=True))
    are_literals = all(_is_literal(*each) for each in both)
    is_cast = operands[0].values.dtype != operands[1].values.dtype
    may_be_mask = is_cast and all(constants.is_constant(*each) and each[1].count <= _MOST_VALUES for each in both)
    if not (are_literals or (may_be_mask and len(operands[0].shape) > 1)):
        return "", True
    with sides[0].looking():
        job = sides[0].checkpoint.job
        ours, theirs = (as_float64(each.values.read(windows.whole(each.shape), job)).ravel() for each in operands)
        if are_literals and ours.shape == theirs.shape and agree(ours, theirs, is_cast):
            return "", operands[0].shape == operands[1].shape and np.array_equal(ours, theirs, equal_nan=True)
        if are_literals:
            return f"{shown(tuple(ours))} in A and {shown(tuple(theirs))} in B", True
        is_mask = ours.shape == theirs.shape and (np.abs(ours) > _HUGE).any()
        return "", not (is_mask and agree(ours, theirs, is_cast))
    return "", True


def _is_literal(side: Side, operand: Operand) -> bool:
    """A number or a shape in the model's code."""
    is_small = operand.count <= 1 or (operand.count <= _MOST_SHOWN and not anatomy.is_float(operand.tensor.info))
    return is_small and bool(places.uses_of(side, operand)) and constants.is_constant(side, operand)


def set_aside_namesakes(a: Side, b: Side) -> None:
    """In graphs that are built differently, two constants have one name by chance."""
    for key in [key for key in a.left if key in b.left]:
        operands = (a, a.left[key]), (b, b.left[key])
        are_used = all(places.uses_of(*each) and constants.is_constant(*each) for each in operands)
        if are_used and (a.left[key].shape != b.left[key].shape or any(_is_literal(*each) for each in operands)):
            a.set_aside([key])
            b.set_aside([key])


def agree(ours: Any, theirs: Any, rounded: bool) -> bool:
    if not rounded:
        are_whole = np.array_equal(ours, np.round(ours)) and np.array_equal(theirs, np.round(theirs))
        return bool(np.allclose(ours, theirs, rtol=0 if are_whole else 1e-6, atol=0, equal_nan=True))
    low, high = np.minimum(ours, theirs), np.maximum(ours, theirs)
    are_limits = (high <= -_HUGE) | ((low >= _HUGE) & (high > _ENDLESS))
    return bool((are_limits | np.isclose(ours, theirs, rtol=2**-8, atol=_TINY, equal_nan=True)).all())


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        items = [*map(shown, value[:_MOST_SHOWN]), *(["…"] if value[_MOST_SHOWN:] else [])]
        return items[0] if len(items) == 1 else f"[{', '.join(items)}]"
    if isinstance(value, float):
        return f"{value:.7g}"
    return "unset" if value is None else str(value)[:100]
