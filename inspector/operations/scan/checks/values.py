"""Single values that should not be there."""

import math
import re
from collections.abc import Iterator

from inspector.checkpoint.tensor import TensorInfo
from inspector.core import names, words
from inspector.core.findings import Finding, Rule, Severity
from inspector.core.mends import ROUND
from inspector.core.slicing import around
from inspector.models import anatomy
from inspector.models.training.training_state import Kind
from inspector.operations.scan.checks import experts
from inspector.operations.scan.evidence import Evidence
from inspector.operations.scan.profile import Profile
from inspector.stats.result import Stats

NON_FINITE = Rule(
    "non-finite",
    "error",
    "values",
    "Any NaN or Inf; in a comparison, one that the other side lacks. Inf in a mask or in a tiny bound is a note.",
    "It spreads to every output that it touches.",
)
ABSURD_VALUES = Rule(
    "absurd-values",
    "warning",
    "values",
    "A value above 100 that is 400 × the bulk of its matrix, or 5,000 × that of a vector.",
    "Training does not leave such values.",
    "Flipped bits or a bad merge do that. Compare it with the original, or download it again.",
)
FLOAT16_OVERFLOW = Rule(
    "float16-overflow",
    "warning",
    "values",
    "A learned value beyond 65,504.",
    "It becomes Inf when the model is loaded in float16.",
    "Keep it in bfloat16 or float32.",
)
FRACTIONAL_IDS = Rule(
    "fractional-ids",
    "warning",
    "values",
    "A float tensor named `*_ids` holds a fraction of 0.5 or more. A note for smaller ones, which a cast repairs.",
    "A cast to integers cuts the fraction off, so 2.99999 becomes 2.",
    "A merge or an average probably treated the ids as weights. Round them, and store them as integers.",
    fix="Stores position_ids as integers, if they round to 0, 1, 2 and so on.",
)

FLOAT16_MAX = 65504
_ABSURD_IN_A_MATRIX, _ABSURD_IN_A_VECTOR, _NEVER_ABSURD, _ENOUGH_VALUES = 400, 5000, 100, 200
_BLOCK_TYPE = re.compile(r"[IT]?Q\d|MXFP|NVFP")
_SPOILT_STATE = (
    "A gradient overflowed or was NaN, or the file is corrupt, and the optimiser never forgets it. "
    "Resume from an earlier checkpoint, or without the optimiser."
)
_SENTINEL = re.compile(r"best|loss|score|(^|[._])(min|max)($|[._])")


def bulk(stats: Stats) -> float:
    """The size of all but the most extreme values."""
    return max(abs(stats.percentiles["1"] or 0), abs(stats.percentiles["99"] or 0))


def is_quantised(info: TensorInfo) -> bool:
    """Its values are codes times scales, whether those are stored apart or in blocks."""
    return bool(info.scheme) or bool(_BLOCK_TYPE.match(info.dtype))


def _why_not_finite(info: TensorInfo, profile: Profile) -> str:
    if profile.usage and not profile.usage.non_finite_scales:
        return "Its scales are finite, so the original had them or overflowed the codes. Scan the original."
    if is_quantised(info):
        return "A scale is not finite. Scan the original, and quantise it again."
    # FP8 E4M3 has no Inf, and overflows to NaN.
    if info.dtype.startswith("F8") or (info.dtype == "F16" and profile.stats.inf):
        return f"The cast to {info.dtype} probably overflowed. Convert the original to BF16, or scale it first."
    return (
        "Training or a merge diverged, or the file is corrupt. Go back to an earlier checkpoint, or download it again."
    )


def non_finite(evidence: Evidence) -> Iterator[Finding]:
    for info, profile in evidence.scanned(with_state=True):
        stats = profile.stats
        if not stats.nan and not stats.inf:
            continue
        indices = sorted(stats.nan_at + stats.inf_at)
        counts = " and ".join(f"{count:,} {kind}" for count, kind in ((stats.nan, "NaN"), (stats.inf, "Inf")) if count)
        where = f", first at {', '.join(map(words.shape, indices[:3]))}" if info.shape else ""
        if spoilt := [expert for expert, peak in enumerate(profile.expert_peaks) if peak == math.inf]:
            where = f" in {experts.named(spoilt)}{where}"
        found = f"{info.name} has {'at least ' if profile.coverage < 1 else ''}{counts}{where}."
        if (state := evidence.state.get(info.name)) and state.kind != Kind.PROGRESS:
            yield NON_FINITE.found(f"{found} {_SPOILT_STATE}", info.name, around(indices[0]))
            continue
        masks = anatomy.is_buffer(info.name) and not re.search("running_|exp_avg", info.name)
        if not stats.nan and (masks or (info.numel <= 4 and (_SENTINEL.search(info.name) or "." not in info.name))):
            yield NON_FINITE.found(f"{found} That is usual for a mask or a bound.", info.name, severity="note")
            continue
        yield NON_FINITE.found(f"{found} {_why_not_finite(info, profile)}", info.name, around(indices[0]))


def _absurd_above(info: TensorInfo, profile: Profile) -> float:
    stats = profile.stats
    ratio = _ABSURD_IN_A_MATRIX if anatomy.is_matrix(info) else _ABSURD_IN_A_VECTOR
    typical = bulk(stats) if stats.finite >= _ENOUGH_VALUES else abs(stats.percentiles["50"] or 0) * 100
    return max(ratio * typical, _NEVER_ABSURD) if typical > 0 else math.inf


def _experts_above(limit: float, profile: Profile) -> str:
    above = [expert for expert, peak in enumerate(profile.expert_peaks) if limit < peak < math.inf]
    return f" Such values are in {experts.named(above)}." if above else ""


def too_large(evidence: Evidence) -> Iterator[Finding]:
    for info, profile in evidence.scanned():
        stats, name = profile.stats, info.name
        largest = stats.largest or 0
        if largest <= _NEVER_ABSURD or not anatomy.is_float(info) or names.is_auxiliary(name):
            continue
        value = words.number(stats.max if stats.max == largest else stats.min, 4)
        found = f"{name} holds {value}" + (f" at {words.shape(profile.peak_at)}" if profile.peak_at else "")
        link, overflows = around(profile.peak_at or ()), largest > FLOAT16_MAX
        learned = not anatomy.is_buffer(name) and (info.numel > 4 or name.endswith(("weight", "bias")))
        if learned and largest > (limit := _absurd_above(info, profile)):
            more = "; it would overflow float16" if overflows else ""
            message = f"{found}, while 98% of its values lie within ±{words.number(bulk(stats), 2)}{more}."
            remedy = "A scale is probably wrong. Scan the original, and quantise it again."
            message += _experts_above(limit, profile)
            yield ABSURD_VALUES.found(message, name, link, remedy=remedy if is_quantised(info) else None)
        elif overflows and (learned or "running_" in name):
            message = (
                f"{found}, which would overflow float16 (largest {FLOAT16_MAX}).{_experts_above(FLOAT16_MAX, profile)}"
            )
            yield FLOAT16_OVERFLOW.found(message, name, link, severity="warning" if learned else "note")


def fractional_ids(evidence: Evidence) -> Iterator[Finding]:
    for info, profile in evidence.scanned():
        if fraction := profile.fraction:
            found = f"{info.name} holds ids that are not whole, such as {words.number(fraction.value, 8)}"
            message = f"{found} at {words.shape(fraction.at)}, which a loader reads as {int(fraction.value)}."
            severity: Severity = "warning" if fraction.lost >= 0.5 else "note"
            mend = ROUND if info.name.endswith("position_ids") else None
            yield FRACTIONAL_IDS.found(message, info.name, around(fraction.at), severity=severity, mend=mend)
