"""Quantisation that went wrong. Missing and unfitting scales are found earlier, when weights are bound."""

from collections.abc import Iterator

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.operations.scan.checks.emptiness import is_zero
from inspector.operations.scan.evidence import Evidence

ZERO_SCALE = Rule(
    "zero-scale",
    "warning",
    "values",
    "A quantisation scale of zero.",
    "It erases the values that it covers.",
    "Unless those were zero before, quantise it again.",
)
SATURATION = Rule(
    "saturation",
    "warning",
    "values",
    "The share of a quantised weight at the ends of its range is above 2 % + 3 / values a scale + 5 / levels.",
    "Large values were clipped.",
    "Its scale is too small: calibrate and quantise it again.",
)


def bad_scales(evidence: Evidence) -> Iterator[Finding]:
    for info, profile in evidence.scanned():
        usage, name = profile.usage, info.name
        if not usage or is_zero(profile):
            continue
        if usage.zero_scales and not profile.faint_rows:
            link = "{}:{}".format(*profile.zero_rows[0]) if profile.zero_rows and len(info.shape) == 2 else None
            yield ZERO_SCALE.found(f"{name} has scales of zero, which erase the values they cover.", name, link)
        if usage.saturated and usage.saturated > profile.saturation_limit and len(info.shape) > 1:
            share = f"{words.percent(usage.saturated)} of {name}"
            yield SATURATION.found(f"{share} sits at the ends of its range, so large values were clipped.", name)
