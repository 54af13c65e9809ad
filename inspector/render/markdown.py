"""A verdict as Markdown, for a CI job's summary or a discussion on the Hub."""

import re
from collections.abc import Iterator

from inspector.core import words
from inspector.core.findings import folded
from inspector.operations.check.result import Judged

_MOST_FINDINGS, _LONGEST_TEXT = 60, 800
"""Together they keep a report within the size of a comment."""
_WORD = re.compile(r"\(?`[^`]+`[.,:;?)]*(?!\S)|(?:\[[\d, ]+\]|\S)+")
_PUNCTUATED = re.compile(r"(\(?)(.+?)([.,:;?)]*)")
_HARMLESS = re.compile(r"[A-Za-z0-9]+(['-][A-Za-z]+)*'?|\d[\d,]*(\.\d+)?%?|[%·×]")
_COMMIT = re.compile(r"[0-9a-fA-F]{7,}")


def code(text: str) -> str:
    text = words.printable(text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def prose(text: str) -> str:
    """All but plain words and numbers become code. Escapes would not do: GitHub links an address or @name anyway."""

    def word(match: re.Match[str]) -> str:
        parts = _PUNCTUATED.fullmatch(match[0])
        assert parts
        before, core, after = parts.groups()
        if _HARMLESS.fullmatch(core) and not _COMMIT.fullmatch(core):
            return match[0]
        return before + code(core[1:-1] if re.fullmatch("`[^`]+`", core) else core) + after

    shown = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"
    return _WORD.sub(word, words.printable(shown))


def _cell(text: str) -> str:
    """A bar ends a cell even in code, and so does one whose backslash is itself escaped."""
    return re.sub(r"(\\*)\|", r"\1\1\\|", prose(text))


def report(title: str, result: Judged, *figures: str) -> str:
    return "\n".join(_lines(title, result, figures))


def _lines(title: str, result: Judged, figures: tuple[str, ...]) -> Iterator[str]:
    yield from (f"## {title}", "", f"**Verdict:** {prose(result.verdict)}", "")
    sources = result.sources
    labelled = {"Source": sources} if isinstance(sources, str) else {side.upper(): sources[side] for side in sources}
    yield from (f"- {label}: {code(source)}" for label, source in labelled.items())
    yield from (f"- {prose(line)}" for line in figures)
    yield f"- Gate: **{'passed' if result.passes else 'failed'}**, with `--fail-on {result.fail_on}`"
    yield from (f"- The acceptance {code(each)} matched nothing" for each in result.unused_acceptances)
    yield from ("", "| Aspect | Status | Reason |", "|---|---|---|")
    for each in result.checked:
        status = "**failed**" if each.status == "failed" else each.status
        yield f"| {each.aspect} | {status} | {_cell(each.reason)} |"
    if lines := folded(result.findings):
        yield from ("", "### Findings", "")
    for finding, others in lines[:_MOST_FINDINGS]:
        yield f"- **{finding.label}** `{finding.check}`: {prose(finding.message)} {prose(others)}".rstrip()
        if finding.accepted_because:
            yield f"  - Accepted because: {prose(finding.accepted_because)}"
    if len(lines) > _MOST_FINDINGS:
        yield f"- And {len(lines) - _MOST_FINDINGS:,} more, in the JSON."
