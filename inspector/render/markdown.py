"""A verdict as Markdown, for a CI job's summary or a discussion on the Hub."""

import re
from collections.abc import Iterator, Sequence

from inspector.core import words
from inspector.core.findings import folded
from inspector.core.manifest import Table
from inspector.operations.check.result import Judged
from inspector.render.sections import cells, heading

_MOST_FINDINGS, _LONGEST_TEXT, _MOST_ROWS, _LONGEST_DIFF = 60, 800, 20, 4000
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


def report(title: str, result: Judged, *figures: str, sections: Sequence[str] = ()) -> str:
    return "\n\n".join(["\n".join(_lines(title, result, figures)), *filter(None, sections)])


def table(content: Table) -> str:
    """A section, or nothing if there are no rows."""
    rows = [[_cell(text) for text in row] for row in cells(content, _MOST_ROWS)]
    lines = [
        f"| {' | '.join(row)} |" for row in [list(map(heading, content.columns)), ["---"] * len(content.columns), *rows]
    ]
    more = f"\n\nAnd {len(content.rows) - _MOST_ROWS:,} more, in the JSON." if len(content.rows) > _MOST_ROWS else ""
    return "\n".join([f"### {content.title}", "", *lines]) + more if rows else ""


def text_diff(title: str, text: str) -> str:
    """A section, in a fence that nothing in `text` can close."""
    shown = "\n".join(words.printable(line, keep="\t") for line in text[:_LONGEST_DIFF].splitlines())
    fence = "`" * max(max(map(len, re.findall("`+", shown)), default=0) + 1, 3)
    more = "\n\nThe rest is in the JSON." if len(text) > _LONGEST_DIFF else ""
    return f"### {title}\n\n{fence}diff\n{shown}\n{fence}{more}" if text else ""


def _lines(title: str, result: Judged, figures: tuple[str, ...]) -> Iterator[str]:
    yield from (f"## {title}", "", f"**Verdict:** {prose(result.verdict)}", "")
    sources = result.sources
    labelled = (
        {"Source": sources} if isinstance(sources, str) else {side.capitalize(): sources[side] for side in sources}
    )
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
        if finding.fix:
            yield f"  - To mend it: {code(finding.fix)}"
        if finding.accepted_because:
            yield f"  - Accepted because: {prose(finding.accepted_because)}"
    if len(lines) > _MOST_FINDINGS:
        yield f"- And {len(lines) - _MOST_FINDINGS:,} more, in the JSON."
