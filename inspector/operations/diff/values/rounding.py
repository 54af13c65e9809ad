"""What a change of type should cost."""

import math

import ml_dtypes
import numpy as np

from inspector.operations.diff.operand import Match, Operand
from inspector.operations.diff.values import steps
from inspector.operations.diff.values.measure import Sums, ratio

_GAUSSIAN_ERROR = {
    "Q8_0": 0.007,
    "Q8_1": 0.007,
    "Q8_K": 0.009,
    "Q6_K": 0.018,
    "Q5_K": 0.037,
    "Q5_0": 0.044,
    "Q5_1": 0.038,
    "Q4_K": 0.073,
    "Q4_0": 0.087,
    "Q4_1": 0.079,
    "IQ4_NL": 0.077,
    "IQ4_XS": 0.078,
    "MXFP4": 0.117,
    "NVFP4": 0.1,
    "Q3_K": 0.152,
    "IQ3_S": 0.17,
    "IQ3_XXS": 0.215,
    "Q2_K": 0.3,
    "IQ2_S": 0.28,
    "IQ2_XS": 0.31,
    "IQ2_XXS": 0.36,
    "IQ1_M": 0.45,
    "IQ1_S": 0.5,
    "Q2_0": 0.62,
    "Q1_0": 0.55,
    "TQ1_0": 0.62,
    "TQ2_0": 0.62,
    "F8_E4M3": 0.027,
    "F8_E4M3FNUZ": 0.027,
    "MXFP8": 0.03,
    "MXFP6": 0.03,
    "F8_E5M2": 0.053,
    "F8_E5M2FNUZ": 0.053,
    "NF4": 0.093,
    "FP4": 0.122,
}
"""The relative error of each scheme whose step is not simply its scale, on normally distributed weights."""
PLAIN_MARGIN = 1.5
_MARGIN_WHEN_CALIBRATED = 2.5
_MOST_CAST_ERROR = 0.15
_LEAST_AVERAGED, _LEAST_BIAS, _BIAS_TO_NOISE = 4096, 0.02, 0.6


def is_quantised(operand: Operand) -> bool:
    return bool(operand.tensor.weight) or operand.tensor.dtype != operand.tensor.full.dtype.name


def float_slack(match: Match) -> tuple[float, float]:
    """One step of the coarser float type, relative and at its smallest."""
    relative = absolute = 0.0
    for dtype in (operand.tensor.full.dtype for operand in (match.a, match.b)):
        if dtype.kind in ("float", "complex"):
            limits = ml_dtypes.finfo(dtype.numpy)
            relative, absolute = max(relative, float(limits.eps)), max(absolute, float(limits.smallest_subnormal))
    return relative, absolute


def changes_type(match: Match) -> bool:
    return match.a.tensor.encoding != match.b.tensor.encoding and not match.a.source and not match.b.source


def has_steps(match: Match) -> bool:
    return is_quantised(match.a) or is_quantised(match.b)


def is_one_plain_type(match: Match) -> bool:
    """Then values that were only moved keep their norm to the last digit."""
    return match.a.tensor.dtype == match.b.tensor.dtype and not has_steps(match)


def tolerance(
    match: Match,
    squares: float,
    count: int,
    squared_scales: tuple[float, float],
    undeclared: float = _MARGIN_WHEN_CALIBRATED,
) -> float:
    """The relative error that the two types can explain, for values with this sum of `squares`.

    `undeclared` is the margin for a layout that may hold a calibration, and does not say so.
    """
    errors = [float_slack(match)[0] / 2]
    for operand, squared_scale in zip((match.a, match.b), squared_scales, strict=True):
        if not is_quantised(operand):
            continue
        weight = operand.tensor.weight
        margin = undeclared if steps.may_pass_errors_on(operand) else PLAIN_MARGIN
        if weight and weight.encoding.calibrated:
            margin = _MARGIN_WHEN_CALIBRATED
        # Rounding to steps of s leaves an error of s / √12. Past 0.7 nothing of the weight is left to call rounded.
        by_steps = min(margin * ratio(squared_scale * count / 12, squares), 0.7)
        known = margin * _GAUSSIAN_ERROR.get(steps.kind_of(operand), 0)
        # Outliers make a block's steps wide. Float codes have wide steps only under a scale that is far too large.
        errors.append(max(known, by_steps) if steps.grain_of(operand) else known or by_steps)
    return math.hypot(*errors)


def explains(match: Match, sums: Sums) -> bool:
    """A quantiser that may have been calibrated has the benefit of the doubt here; `calibration` may withdraw it."""
    if not changes_type(match) or bias(match, sums):
        return False
    if not has_steps(match):
        return not (sums.beyond or underflows(match, sums) or _must_be_exact(match))
    return fits_overall(match, sums) and all(spot.calibration_explains for spot in sums.spots)


def bias(match: Match, sums: Sums) -> float | None:
    """The factor by which a whole matrix is off, although each value is within its step. Rounding averages out."""
    # It need not in a few values, or where outliers make the error.
    if len(match.a.shape) < 2 or sums.count < _LEAST_AVERAGED or sums.spots or 100 * sums.max_abs**2 > sums.dd:
        return None
    if not sums.aa or not sums.bb:
        return None
    factor = sums.ab / sums.aa
    noise = ratio(sums.bb - factor * sums.ab, sums.aa)
    # The best fit to a coarse grid shrinks by the square of its error. Values of one size all round the same way.
    least = max(_LEAST_BIAS + 2 * noise**2, _BIAS_TO_NOISE * noise)
    is_rounded_too = noise <= tolerance(match, min(sums.aa, sums.bb), sums.count, sums.squared_scales)
    return factor if is_rounded_too and least < abs(factor - 1) < 10 * noise else None


def _must_be_exact(match: Match) -> bool:
    """Integers are positions and ids, where 256 for 257 is another one. A BatchNorm's count is never looked up."""
    has_integers = any(np.dtype(operand.values.dtype.numpy).kind in "iu" for operand in (match.a, match.b))
    return has_integers and not match.name.endswith("num_batches_tracked")


def fits_overall(match: Match, sums: Sums, undeclared: float = _MARGIN_WHEN_CALIBRATED) -> bool:
    error = ratio(sums.dd - sums.excused, sums.aa)
    return error <= tolerance(match, min(sums.aa, sums.bb), sums.count, sums.squared_scales, undeclared)


def underflows(match: Match, sums: Sums) -> bool:
    """Each value of a cast is within a step, yet much is lost: the type's smallest step is too wide for them."""
    if not changes_type(match) or has_steps(match) or sums.beyond:
        return False
    return sums.rel_error > max(float_slack(match)[0] / 2, _MOST_CAST_ERROR)
