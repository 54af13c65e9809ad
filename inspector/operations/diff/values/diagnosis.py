"""Why a pair is far off."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.core.findings import Rule
from inspector.core.job import Job
from inspector.core.views import as_float64
from inspector.core.windows import Window
from inspector.errors import BudgetError
from inspector.models.anatomy import has_stacked_experts
from inspector.models.family import PERMUTATION
from inspector.operations.diff.operand import Match, rope_order
from inspector.operations.diff.values import places, rounding
from inspector.operations.diff.values.measure import Sums, ratio
from inspector.operations.scan.checks.values import NON_FINITE

TRANSPOSED = Rule(
    "transposed",
    "error",
    "values",
    "B's tensor is A's, transposed.",
    "The port multiplies by the wrong matrix.",
    "Transpose it when converting.",
)
PERMUTED = Rule(
    "permuted",
    "error",
    "values",
    "B's tensor holds A's values in another order.",
    "Rows meet the wrong inputs, as when Q and K lack the rotary permutation.",
)
SCALED = Rule(
    "scaled", "error", "values", "B's tensor is A's times one factor.", "A scale was dropped, or applied twice."
)
OFFSET = Rule(
    "offset", "error", "values", "B's tensor is A's plus one constant.", "A norm's + 1 was added on one side only."
)
SHAPE = Rule(
    "shape",
    "error",
    "values",
    "The two tensors of a pair have different shapes.",
    "They cannot be the same weight.",
    "Check that they are the same model.",
)
SWAPPED = Rule(
    "swapped",
    "error",
    "values",
    "B's tensor holds the values of another tensor of A.",
    "A layer, a role or an expert is in the wrong place.",
)

_CORNER, _LONG_CORNER, _MOST_ROWS, _MOST_EXPERTS = 48, 256, 1 << 18, 1024
_LEAST_FAULT = 0.01


@dataclass(frozen=True)
class Cause:
    """`text` finishes a sentence that begins with the tensor's name."""

    rule: Rule
    text: str
    constant: float | None = None
    region: str | None = None
    partner: str | None = None


def _apart(a: Array, b: Array) -> float:
    with np.errstate(all="ignore"):
        return ratio(float(((a - b) ** 2).sum()), float((a**2).sum()))


def _read(match: Match, in_a: Window, in_b: Window, job: Job) -> tuple[Array, Array, tuple[float, float]]:
    (a, a_scale), (b, b_scale) = match.a.read(in_a, job), match.b.read(in_b, job)
    return as_float64(a), as_float64(b), (a_scale, b_scale)


def _close(match: Match, a: Array, b: Array, squared_scales: tuple[float, float]) -> bool:
    allowed = rounding.tolerance(match, float((a**2).sum()), a.size, squared_scales)
    return bool(a.any()) and _apart(a, b) <= min(2 * allowed, 0.7)


def of_shapes(match: Match, job: Job) -> Cause:
    a, b = match.a.shape, match.b.shape
    with suppress(BudgetError):
        if len(a) >= 2 and match.a.count and a == (*b[:-2], *b[:-3:-1]) and _is_transposed(match, job):
            return Cause(TRANSPOSED, f"is transposed in B: {words.shape(b)} for {words.shape(a)}.")
    return Cause(SHAPE, f"has shape {words.shape(a)} in A, but {words.shape(b)} in B.")


def _is_transposed(match: Match, job: Job) -> bool:
    corner = match.a.corner_window(*[1] * (len(match.a.shape) - 2), _CORNER)
    a, b, scales = _read(Match(match.a, match.b.transposed(None)), corner, corner, job)
    return _close(match, a, b, scales) or _apart(a, b) < 0.5


def of_values(match: Match, sums: Sums, job: Job) -> Cause | None:
    if sums.unlike:
        where = words.shape(sums.unlike_at or ())
        return Cause(
            NON_FINITE,
            f"is NaN or infinite on one side only, at {words.plural(sums.unlike, 'position')}, first {where}. "
            "A cast may have overflowed.",
        )
    if rounding.underflows(match, sums):
        return _underflow(match, sums)
    if cause := _by_a_constant(match, sums) or _by_moving(match, sums, job):
        return cause
    if factor := rounding.bias(match, sums):
        return _scaled_by(factor)
    return next((of_spot(spot) for spot in sums.spots if not spot.calibration_explains), None)


def of_spot(spot: places.Spot) -> Cause:
    return Cause(places.ZEROED if spot.zeroed else places.DAMAGED, spot.text, region=spot.region)


def _underflow(match: Match, sums: Sums) -> Cause:
    side, narrow = ("B", match.b) if sums.bb < sums.aa or sums.zeros else ("A", match.a)
    zeros = f" {words.percent(sums.zeros / sums.count)} of them are zero in B." if sums.zeros else ""
    typical = words.number(math.sqrt(max(sums.aa, sums.bb) / sums.count), 2)
    return Cause(
        places.ZEROED,
        f"underflowed in {side}: its values, of about {typical}, are too small for {narrow.tensor.dtype}.{zeros} "
        "Keep it in a wider type, or store a scale with it.",
        region=places.WHOLE,
    )


def _by_moving(match: Match, sums: Sums, job: Job) -> Cause | None:
    whole = sums.count == match.a.count
    allowed = 1e-9
    if not rounding.is_one_plain_type(match):
        allowed = rounding.tolerance(match, sums.aa, sums.count, sums.squared_scales)
    # Moving values about keeps their norm, which rules it out for nearly every pair without another read.
    if not sums.aa or (abs(math.sqrt(sums.bb / sums.aa) - 1) > allowed if whole else sums.rel_error < 0.5):
        return None
    with suppress(BudgetError):
        if cause := _rearranged(match, sums, job):
            return cause
    if (
        whole
        and sums.count > 2
        and abs(sums.bb - sums.aa) <= 1e-11 * sums.aa < sums.dd
        and abs(sums.d) <= 1e-9 * math.sqrt(sums.aa)
    ):
        return Cause(PERMUTED, "holds the same values in another order. Check the converter's reshapes.")
    return None


def _by_a_constant(match: Match, sums: Sums) -> Cause | None:
    if sums.count < 3 or sums.rel_error < _LEAST_FAULT or not sums.aa:
        return None
    if not sums.bb:
        return Cause(SCALED, "is all zeros in B: scaled by 0. It was probably never written.", 0.0, places.WHOLE)
    factor, shift = sums.ab / sums.aa, sums.d / sums.count
    left = {"scaled": sums.bb - factor * sums.ab, "offset": sums.dd - shift * sums.d}
    name = min(left, key=left.__getitem__)
    allowed = rounding.tolerance(match, sums.bb, sums.count, sums.squared_scales)
    # Rounding is relative to the larger side for an offset, and scales along with a factor.
    against = sums.bb if name == "scaled" else max(sums.aa, sums.bb)
    if ratio(left[name], against) > max(allowed, 1e-6) or left[name] > 0.2 * sums.dd:
        return None
    if name == "scaled":
        return _scaled_by(factor)
    hint = (
        "A converter adds 1 to some norms; this one added too much or too little."
        if round(abs(shift), 1) == 1
        else "Check the zero points."
    )
    return Cause(OFFSET, f"is offset by {words.number(shift, 4)} in B. {hint}", shift)


def _scaled_by(factor: float) -> Cause:
    return Cause(SCALED, f"is scaled by {words.number(factor, 4)} in B. A scale was dropped, or applied twice.", factor)


def _rearranged(match: Match, sums: Sums, job: Job) -> Cause | None:
    shape = match.a.shape
    if (
        match.heads
        and shape
        and shape[0] % (2 * match.heads) == 0
        and (cause := _rope_fault(match, shape[0] // match.heads, job))
    ):
        return cause
    if len(shape) >= 2 and shape[-1] == shape[-2] and sums.rel_error > 0.5 and _is_transposed(match, job):
        return Cause(TRANSPOSED, "is transposed in B.")
    if len(shape) == 3 and sums.max_at and (cause := _swapped_expert(match, sums.max_at[0], job)):
        return cause
    if len(shape) == 2 and sums.max_at:
        for axis, (a, b) in enumerate([(match.a, match.b), (match.a.transposed(None), match.b.transposed(None))]):
            if (moved := _moved_row(Match(a, b), sums.max_at[axis], job)) is not None:
                kind = ("row", "column")[axis]
                return Cause(
                    PERMUTED,
                    f"has its {kind}s permuted: {kind} {sums.max_at[axis]} of A is {kind} {moved} of B. "
                    "Check the converter's reshapes.",
                )
    return None


def _swapped_expert(match: Match, expert: int, job: Job) -> Cause | None:
    """Whose values the most different matrix of B's stack holds."""
    count, rows, columns = match.a.shape
    if not has_stacked_experts(match.a.tensor.info) or count > _MOST_EXPERTS or rows * columns < _CORNER:
        return None
    corner = range(min(rows, -(-_LONG_CORNER // columns))), range(min(columns, _LONG_CORNER))
    candidates, (held,), scales = _read(match, (range(count), *corner), (range(expert, expert + 1), *corner), job)
    apart = np.nan_to_num([_apart(each, held) for each in candidates], nan=np.inf)
    nearest = int(apart.argmin())
    if apart[expert] <= 2 * apart[nearest] or not _close(match, candidates[nearest], held, scales):
        return None
    text = f"holds A's expert {nearest} as its expert {expert} in B. Check the order in which the experts were stacked."
    return Cause(SWAPPED, text, region=f"{expert}:{expert + 1}", partner=f"{match.a.name} (expert {nearest})")


def _rope_fault(match: Match, width: int, job: Job) -> Cause | None:
    """Tried on the first head: would one more permutation, or one fewer, make the sides agree?"""
    corner = match.a.corner_window(width, 256)
    a, b, scales = _read(match, corner, corner, job)
    order = rope_order(width, 1)
    if _close(match, a, b, scales):
        return None
    undone_in_a, undone_in_b = (PERMUTATION in operand.transforms for operand in (match.a, match.b))
    for b_is_ahead, (first, second) in ((True, (a, b[order])), (False, (a[order], b))):
        if _close(match, first, second, scales):
            if undone_in_a or undone_in_b:
                fault = (
                    "applied the Q/K permutation twice" if b_is_ahead == undone_in_b else "skipped the Q/K permutation"
                )
            else:
                fault = f"left {'B' if b_is_ahead else 'A'} with one Q/K permutation more than the other"
            return Cause(PERMUTED, f"has its rows permuted within each head: the converter {fault}.")
    return None


def _moved_row(match: Match, row: int, job: Job) -> int | None:
    """Where in B the most different row of A has gone, if it is there at all."""
    rows, columns = match.a.shape
    if rows > _MOST_ROWS or columns < 8:
        return None
    start = range(min(columns, _CORNER))
    (wanted,), candidates, scales = _read(match, (range(row, row + 1), start), (range(rows), start), job)
    with np.errstate(all="ignore"):
        nearest = int(np.nan_to_num(((candidates - wanted) ** 2).sum(axis=1), nan=np.inf).argmin())
    clearly = _apart(wanted, candidates[row]) > 2 * _apart(wanted, candidates[nearest])
    return nearest if clearly and nearest != row and _close(match, wanted, candidates[nearest], scales) else None
