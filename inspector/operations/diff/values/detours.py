"""Values that were rounded to 16 bits on the way, and then stored in another type."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from inspector.core import dtypes
from inspector.core.dtypes import Array, DType
from inspector.errors import BudgetError, FormatError
from inspector.models import anatomy
from inspector.operations.diff.operand import Match
from inspector.operations.diff.values import rounding
from inspector.operations.diff.values.judgements import Judgements

_NARROW = (dtypes.DTYPES["BF16"], dtypes.DTYPES["F16"])
_MOST_ERROR = 2**-8 + 2**-11
"""Half a step of each."""
_CORNER, _MOST_MISSES = 32, 3


def find(judged: Judgements) -> None:
    """Only if B is exactly A so rounded. A gentle fine-tune is as close, so the search soon gives up."""
    if not any(map(rounding.changes_type, judged.matches)):
        return  # Nothing was converted, so no loss was to be expected.
    misses = 0
    with suppress(BudgetError, FormatError):
        for number in judged.unexplained():
            if _may_be_one(judged, number) and not any(_settle(judged, number, narrow) for narrow in _NARROW):
                misses += 1
            if misses >= _MOST_MISSES:
                return


def _may_be_one(judged: Judgements, number: int) -> bool:
    match = judged.matches[number]
    # A table of positions or frequencies does not bear such rounding.
    if rounding.has_steps(match) or match.a.source or match.b.source or anatomy.is_buffer(match.name):
        return False
    are_floats = all(each.values.dtype.kind == "float" for each in (match.a, match.b))
    return are_floats and judged.sums[number].rel_error <= _MOST_ERROR


def _settle(judged: Judgements, number: int, narrow: DType) -> bool:
    match = _by_way_of(judged.matches[number], narrow)
    if not np.array_equal(match.a.corner(judged.job, 1, _CORNER), match.b.corner(judged.job, 1, _CORNER)):
        return False
    sums = judged.measure(number, match)
    if sums.changed or sums.unlike or sums.count < judged.sums[number].count:
        return False
    judged.settle(number, replace(judged.pairs[number], verdict="rounded", transform=match.transform))
    return True


def _by_way_of(match: Match, narrow: DType) -> Match:
    stored = match.b.values.dtype

    def rounded(values: Array, *_: object) -> Array:
        with np.errstate(over="ignore"):
            return values.astype(narrow.numpy).astype(np.float32).astype(stored.numpy).astype(np.float32)

    return replace(match, a=match.a.changed(rounded, f"rounded to {narrow.name} on the way"))
