"""What shows only when all pairs are seen together."""

from collections.abc import Mapping, Sequence

from inspector.core.findings import Finding
from inspector.core.job import Job
from inspector.operations.diff import awq_rescaling
from inspector.operations.diff.measure import Sums, ratio
from inspector.operations.diff.operand import Match
from inspector.operations.diff.result import Pair


def review(
    matches: list[Match], pairs: list[Pair], sums: dict[int, Sums], found: dict[int, Finding], job: Job, workers: int
) -> list[Finding]:
    """All findings about values. `found` has each pair's own; the first three arguments are revised in place."""
    findings = list(found.values())
    if awq_rescaling.applies(matches, pairs):
        awq_rescaling.unfold(matches, pairs, sums, job, workers)
        findings.append(awq_rescaling.NOTE)
    return findings


def overall_error(pairs: Sequence[Pair], sums: Mapping[int, Sums]) -> float | None:
    """A sampled pair stands for all of itself, so its sums are scaled up."""
    measured = [(each, pairs[number].coverage) for number, each in sums.items() if each.count]
    if not measured:
        return 0.0 if pairs and all(pair.verdict == "identical" for pair in pairs) else None
    return ratio(sum(each.dd / share for each, share in measured), sum(each.aa / share for each, share in measured))
