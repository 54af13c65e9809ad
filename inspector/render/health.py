"""A scan as a table, as figures for the maps, and as JSON."""

import math
from collections.abc import Callable, Iterator

from inspector.core import names, words
from inspector.core.manifest import Table
from inspector.operations.check.result import sentence_of_checked, tally
from inspector.operations.scan.channels import Channel, RecurringChannel
from inspector.operations.scan.result import Scan, ScannedTensor
from inspector.render.check import code_of, judgement
from inspector.render.documents import Document, plain
from inspector.stats.result import Stats

WORST_CHANNEL = "worst channel"
METRICS: dict[str, Callable[[ScannedTensor, Stats], float | None]] = {
    "std": lambda _, stats: stats.std,
    "largest magnitude": lambda _, stats: math.inf if stats.nan or stats.inf else stats.largest,
    "sparsity": lambda _, stats: stats.sparsity,
    "kurtosis": lambda _, stats: stats.kurtosis,
    WORST_CHANNEL: lambda each, stats: (
        math.inf if stats.nan or stats.inf else each.worst_channel.ratio if each.worst_channel else None
    ),
}
STATES = {
    "nothing found": "rgb(22 163 74 / 28%)",
    "sampled": "rgb(128 134 150 / 40%)",
    "not read": "rgb(128 134 150 / 14%)",
    "note": "rgb(99 102 241 / 55%)",
    "accepted": "rgb(14 165 233 / 55%)",
    "warning": "rgb(245 158 11)",
    "error": "rgb(220 38 38)",
}
_FIGURES = ("min", "max", "mean", "std", "sparsity", "nan", "inf")


def tone(result: Scan) -> str:
    if result.count("error"):
        return "error"
    if result.count("warning") or (result.finished and not result.saw_values):
        return "warning"
    is_whole = result.coverage == 1 and result.finished and not result.unchecked
    return "good" if is_whole and not result.accepted_faults else "note"


def brief(result: Scan) -> str:
    """The verdict of a scan that found a fault, in a few words."""
    return f"{'Damaged' if result.count('error') else 'Suspect'}: {tally(result.findings)}"


def figures(result: Scan, metric: str) -> dict[str, float]:
    read = METRICS[metric]
    found = ((each.name, read(each, each.stats)) for each in result.tensors if each.stats)
    return {name: value for name, value in found if value is not None}


def worst_channels(result: Scan) -> list[Channel]:
    """One for each weight, the worst first."""
    return sorted(filter(None, (each.worst_channel for each in result.tensors)), key=lambda each: -each.ratio)


def places(result: Scan) -> dict[str, str]:
    return {each.name: each.worst_channel.where for each in result.tensors if each.worst_channel}


def layers_of(channel: RecurringChannel) -> str:
    return f"{len(channel.layers)} of {channel.among}: {names.spans(channel.layers).replace(',', ', ')}"


def states(result: Scan) -> dict[str, str]:
    found = {
        each.name: "nothing found" if each.coverage == 1 else "sampled" if each.stats else "not read"
        for each in result.tensors
    }
    named = (each for each in reversed(result.findings) if each.tensor)
    return found | {str(each.tensor): "accepted" if each.accepted else each.severity for each in named}


def linked(result: Scan) -> set[str]:
    return {each.name for each in result.tensors}


def legend(result: Scan) -> dict[str, str]:
    has_accepted = any(each.accepted for each in result.findings)
    return {state: colour for state, colour in STATES.items() if has_accepted or state != "accepted"}


def table(result: Scan) -> Table:
    checks: dict[str | None, list[str]] = {}
    for finding in result.findings:
        checks.setdefault(finding.tensor, []).append(code_of(finding))
    rows = [
        (
            each.name,
            each.shape,
            each.dtype,
            *(each.stats and getattr(each.stats, name) for name in _FIGURES),
            each.coverage,
            checks.get(each.name, []),
        )
        for each in result.tensors
    ]
    return Table("tensors", "Tensors", ("name", "shape", "dtype", *_FIGURES, "coverage", "findings"), rows)


def lines(result: Scan) -> Iterator[str]:
    yield from repr(result).split("\n")
    yield f"Read {words.size(result.bytes_read)} from {result.source}"
    yield sentence_of_checked(result.checked)


def document(result: Scan) -> Document:
    fields = ("coverage", "nbytes", "pattern", "finished", "findings", "tensors", "recurring_channels")
    return judgement(result) | {name: plain(getattr(result, name)) for name in fields}
