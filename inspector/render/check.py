"""A check as text and JSON, and what it has in common with a scan and a comparison."""

from collections.abc import Iterator

from inspector.core import words
from inspector.core.findings import Finding
from inspector.operations.check.result import Check, Checked, Judged, tally, unchecked
from inspector.render.documents import Document, plain

SUFFIXES = (".html", ".json", ".md")
SUFFIXES_WITH_A_TABLE = (".html", ".json", ".csv", ".md")


def tone(result: Check) -> str:
    if result.count("error"):
        return "error"
    return "warning" if result.count("warning") else "good" if result.is_clear else "note"


def tone_of_aspect(checked: Checked, result: Judged) -> str:
    own = [each for each in result.findings if each.aspect == checked.aspect]
    if checked.status == "failed":
        has_only_warnings = tally(own) and not any(each.severity == "error" and not each.accepted for each in own)
        return "warning" if has_only_warnings else "error"
    return "good" if checked.status == "passed" and not tally(own, accepted=True) else "note"


def capitalised(reason: str) -> str:
    """Unless it starts with the name of a file or a library."""
    first = reason.partition(" ")[0].rstrip(",;")
    return reason[0].upper() + reason[1:] if first.isalpha() and first not in ("transformers", "diffusers") else reason


def code_of(finding: Finding) -> str:
    return f"{finding.check} (accepted)" if finding.accepted else finding.check


def brief(result: Check) -> str:
    """The verdict in a few words."""
    if tally(result.findings) or result.accepted_faults:
        return result.verdict.removesuffix(".")
    if not result.loads:
        return "Not known whether it loads"
    return f"Loads; {words.listed([each.aspect for each in unchecked(result.checked)])} not checked"


def lines(result: Check) -> Iterator[str]:
    yield from repr(result).split("\n")
    yield f"Read {words.size(result.bytes_read)} from {result.source}"


def judgement(result: Judged) -> Document:
    """The fields that speak of the whole result, whichever page of its tensors goes with them."""
    fields = ("verdict", "passes", "fail_on", "unused_acceptances", "checked")
    return {name: plain(getattr(result, name)) for name in fields}


def document(result: Check) -> Document:
    return judgement(result) | {"loads": result.loads, "findings": plain(result.findings)}
