"""Findings in the order and grouping that people want them in."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from inspector.core import names

Severity = Literal["error", "warning", "note"]
SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Severity
    tensor: str | None
    message: str
    where: str | None = None
    """A slice of the tensor that shows the trouble."""


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    unique = list(dict.fromkeys(findings))
    checks = {check: place for place, check in enumerate(dict.fromkeys(finding.check for finding in unique))}
    return tuple(
        sorted(
            unique,
            key=lambda each: (
                SEVERITIES.index(each.severity),
                checks[each.check],
                names.natural_key(each.tensor or ""),
            ),
        )
    )


def folded(findings: Iterable[Finding]) -> list[tuple[Finding, str]]:
    """One line for the same finding in many layers: the first of them, and a sentence on the others."""
    groups = defaultdict(list)
    for finding in findings:
        groups[
            finding.check, finding.severity, names.series_of(finding.tensor) if finding.tensor else finding.message
        ].append(finding)
    lines = []
    for first, *others in groups.values():
        label = names.Series("", [other.tensor or "" for other in others]).label if others else ""
        lines.append((first, f"The same in {len(others):,} more: {label}." if others else ""))
    return lines


def lines_of(findings: Iterable[Finding]) -> list[str]:
    return [f"{finding.severity}: {finding.message} {others}".rstrip() for finding, others in folded(findings)]
