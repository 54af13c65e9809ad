"""Rules, their findings, and the order and grouping that people want those in."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from inspector.core import names
from inspector.core.mends import Mend

Severity = Literal["error", "warning", "note"]
Aspect = Literal["files", "loading", "settings", "tokenizer", "template", "values"]
Gap = Literal["undecided", "partial"]
"""Not a fault but a gap in the evidence: one that keeps a result from passing, or a part that was left out."""
SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Severity
    tensor: str | None
    message: str
    where: str | None = None
    """A slice of the tensor that shows the trouble."""
    aspect: Aspect = "values"
    accepted: bool = False
    """A policy has let it pass. It stays listed, and counts for nothing."""
    accepted_because: str | None = None
    others: tuple[str, ...] = ()
    """The further tensors that it stands for."""
    gap: Gap | None = None
    mend: Mend | None = None
    """The remedy, where the evidence settles it."""
    fix: str | None = None
    """The command that carries out `mend`, where a check or scan has found that the checkpoint allows it."""

    @property
    def label(self) -> str:
        return f"accepted {self.severity}" if self.accepted else self.severity

    def line(self, others: str = "") -> str:
        because = self.accepted_because and f"Accepted because: {self.accepted_because}"
        command = self.fix and f"To mend it: {self.fix}"
        return " ".join(filter(None, (f"{self.label}:", self.message, others, because, command)))


@dataclass(frozen=True)
class Rule:
    """Stands beside the code that applies it. `summary` says when it is raised, and `reason` why that matters."""

    code: str
    severity: Severity
    aspect: Aspect
    summary: str
    reason: str
    remedy: str = ""
    gap: Gap | None = None
    fix: str = ""
    """What `convert --fix` does about it, and when."""

    def found(
        self,
        fact: str,
        tensor: str | None = None,
        where: str | None = None,
        *,
        severity: Severity | None = None,
        remedy: str | None = None,
        others: Iterable[str] = (),
        mend: Mend | None = None,
    ) -> Finding:
        """The message is the `fact`, then the remedy: the rule's own, unless this case has another."""
        message = f"{fact} {self.remedy if remedy is None else remedy}".rstrip()
        severity = severity or self.severity
        return Finding(
            self.code, severity, tensor, message, where, self.aspect, others=tuple(others), gap=self.gap, mend=mend
        )


def count(findings: Iterable[Finding], severity: str) -> int:
    return sum(finding.severity == severity and not finding.accepted for finding in findings)


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    unique = list(dict.fromkeys(findings))
    checks = {check: place for place, check in enumerate(dict.fromkeys(finding.check for finding in unique))}
    return tuple(
        sorted(
            unique,
            key=lambda each: (
                each.accepted,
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
        subject = names.series_of(finding.tensor) if finding.tensor else finding.message
        groups[finding.check, finding.label, finding.accepted_because, finding.fix, subject].append(finding)
    lines = []
    for first, *others in groups.values():
        label = names.Series("", [other.tensor or "" for other in others]).label if others else ""
        lines.append((first, f"The same in {len(others):,} more: {label}." if others else ""))
    return lines


def lines_of(findings: Iterable[Finding]) -> list[str]:
    return [finding.line(others) for finding, others in folded(findings)]
