"""What `--fix` did not mend, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.findings import Finding, folded
from inspector.operations import rules
from inspector.operations.check import offers
from inspector.operations.check.result import Check

_LOST = ("missing-", "no-", "lost-", "truncated", "empty-tensor", "tokens-past-rows", "rows-without", "unreadable-")


@dataclass(frozen=True)
class Left:
    check: str
    message: str
    why: str


def among(findings: Sequence[Finding], checkpoint: Checkpoint, after: Check | None) -> tuple[Left, ...]:
    """A note is no fault, and is listed only if its rule has a remedy that one might have expected."""
    if not findings:
        return ()
    remedies = {rule.code: rule.fix for rule in rules.all_rules()}
    # Another option may have put it right. Only a scan would say so of the values.
    gone = {each.check for each in findings if after and each.aspect != "values"}
    gone -= {each.check for each in (after.findings if after else ())}
    return tuple(
        Left(each.check, f"{each.message} {others}".rstrip(), _why(each, findings, checkpoint, remedies[each.check]))
        for each, others in folded(findings)
        if not each.fix and each.check not in gone and (each.severity != "note" or remedies[each.check])
    )


def _why(finding: Finding, findings: Sequence[Finding], checkpoint: Checkpoint, remedy: str) -> str:
    if finding.mend and (obstacle := offers.obstacle(finding.mend, findings, checkpoint)):
        return obstacle
    if remedy:
        return f"This case is not settled. --fix {remedy[0].lower()}{remedy[1:]}"
    if finding.check.startswith(_LOST):
        return "What is missing would have to be invented."
    return "The files do not settle what was meant."
