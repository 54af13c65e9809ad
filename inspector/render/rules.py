"""Rules as text and JSON."""

from collections.abc import Iterator, Sequence

from inspector.core.findings import Rule
from inspector.render import documents, text


def document(rules: Sequence[Rule]) -> documents.Document:
    return {"rules": documents.plain(rules)}


def lines(rules: Sequence[Rule]) -> Iterator[str]:
    if len(rules) > 1:
        yield from text.table([(rule.code, rule.severity, "--fix" if rule.fix else "", rule.summary) for rule in rules])
        return
    (rule,) = rules
    yield f"{rule.code} ({rule.severity})"
    parts = [("Raised when", rule.summary), ("Why it matters", rule.reason), ("What to do", rule.remedy)]
    parts.append(("convert --fix", rule.fix))
    yield from text.table([part for part in parts if part[1]], indent="  ")
