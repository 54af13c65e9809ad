"""Ranks that do not come from one save."""

from collections.abc import Collection, Iterator, Sequence

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Entry
from inspector.formats.split import joining

MIXED_SAVES = Rule(
    "mixed-saves",
    "error",
    "files",
    "The files of a split checkpoint show that they are not the ranks of one save.",
    "Put together, they are a model that never existed.",
    "Copy all the files from one save into an empty folder.",
)


def findings(entries: Sequence[Entry], lost: Collection[str], mixed: Collection[str]) -> Iterator[Finding]:
    """`lost` and `mixed` are sentences about files. Each is reported, with the tensors whose pieces it spoils."""
    spoiled: dict[str, list[str]] = {cause: [] for cause in (*lost, *mixed)}
    for entry in (entry for entry in entries if entry.problem):
        causes = dict.fromkeys(
            each.problem for each in entry.ranges if each.problem and (entry.pieces or each.problem in spoiled)
        )
        for cause in causes:
            spoiled.setdefault(cause, []).append(entry.name)
        if not causes:
            yield from joining.findings([entry])
    for cause, names in spoiled.items():
        if cause in mixed:
            tensors = f" It has pieces of {words.plural(len(names), 'tensor')}: {words.some(names)}." if names else ""
            yield MIXED_SAVES.found(cause + tensors, others=names)
        else:
            yield joining.lost_rank(cause, names)
