"""A scan as a table, as figures for the maps, and as JSON."""

import math
from collections.abc import Callable

from inspector.core.manifest import Table
from inspector.operations.scan.result import Scan
from inspector.render.documents import Document, plain
from inspector.stats.result import Stats

METRICS: dict[str, Callable[[Stats], float | None]] = {
    "std": lambda stats: stats.std,
    "largest magnitude": lambda stats: math.inf if stats.nan or stats.inf else stats.largest,
    "sparsity": lambda stats: stats.sparsity,
}
STATES = {
    "nothing found": "rgb(22 163 74 / 28%)",
    "sampled": "rgb(128 134 150 / 40%)",
    "not read": "rgb(128 134 150 / 14%)",
    "note": "rgb(99 102 241 / 55%)",
    "warning": "rgb(245 158 11)",
    "error": "rgb(220 38 38)",
}
_FIGURES = ("min", "max", "mean", "std", "sparsity", "nan", "inf")


def tone(result: Scan) -> str:
    if result.count("error"):
        return "error"
    if result.count("warning") or (result.finished and not result.saw_values):
        return "warning"
    return "good" if result.coverage == 1 and result.finished and not result.unchecked else "note"


def figures(result: Scan, metric: str) -> dict[str, float]:
    read = METRICS[metric]
    return {each.name: value for each in result.tensors if each.stats and (value := read(each.stats)) is not None}


def states(result: Scan) -> dict[str, str]:
    found = {
        each.name: "nothing found" if each.coverage == 1 else "sampled" if each.stats else "not read"
        for each in result.tensors
    }
    return found | {finding.tensor: finding.severity for finding in reversed(result.findings) if finding.tensor}


def table(result: Scan) -> Table:
    checks: dict[str | None, list[str]] = {}
    for finding in result.findings:
        checks.setdefault(finding.tensor, []).append(finding.check)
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


def document(result: Scan) -> Document:
    fields = ("verdict", "coverage", "nbytes", "pattern", "finished", "findings", "checked", "tensors")
    return {name: plain(getattr(result, name)) for name in fields}
