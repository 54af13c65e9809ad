"""A run's history as text, tables and JSON."""

import math
from collections.abc import Iterator

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.core.manifest import Table
from inspector.operations.check.result import sentence_of_checked
from inspector.operations.history.anomalies import Anomaly
from inspector.operations.history.result import History, Track
from inspector.render import facts, text
from inspector.render.check import code_of, judgement
from inspector.render.documents import Document, plain

_FIGURES = ("norm", "max_abs", "update", "relative_update", "non_finite", "coverage")
_MOST_STEPS, _MOST_FINDINGS = 24, 6


def tone(result: History) -> str:
    if result.count("error"):
        return "error"
    return "warning" if result.count("warning") or result.saw_nothing else "good" if result.is_clear else "note"


def codes(result: History) -> list[list[str]]:
    """For each step, of what was found there."""
    found: list[list[str]] = [["unreadable-step"] if step.problem else [] for step in result.steps]
    for anomaly in result.anomalies:
        found[result.place_of(anomaly.step)].append(code_of(anomaly.finding))
    return found


def steps_table(result: History, most: int | None = None) -> Table:
    """With `most`, the steps around the first anomaly, or else the last."""

    def shown(value: float | None) -> str:
        return "" if value is None else words.number(value, 3)

    keys = [key for key in ("norm", "update", "loss", "grad_norm") if key == "norm" or has(result, key)]
    rows = [
        (step.label, *(shown(getattr(step, key)) for key in keys), ", ".join(found))
        for step, found in zip(result.steps, codes(result), strict=True)
    ]
    if most and len(rows) > most:
        first = result.first_anomaly
        start = max(min(result.place_of(first.step) - most // 2 if first else len(rows), len(rows) - most), 0)
        title = f"Steps {start + 1:,} to {start + most:,} of {len(rows):,}"
        return Table("steps", title, ("step", *keys, "found"), rows[start : start + most])
    return Table("steps", "Steps", ("step", *keys, "found"), rows)


def has(result: History, figure: str) -> bool:
    return any(getattr(step, figure) is not None for step in result.steps)


def table(result: History) -> Table:
    """A row for each tensor and step. A finding on no tensor has a row of its own."""
    found: dict[tuple[str, int], list[Anomaly]] = {}
    for anomaly in result.anomalies:
        for name in (anomaly.tensor, *anomaly.finding.others):
            found.setdefault((name, result.place_of(anomaly.step)), []).append(anomaly)
    rows: list[tuple[object, ...]] = []
    for track in result.tensors:
        for place, (step, *figures) in enumerate(zip(result.steps, *_figures(track).values(), strict=True)):
            own = found.get((track.name, place), [])
            messages = " ".join(each.finding.line() for each in own if each.tensor == track.name)
            codes_here = [code_of(each.finding) for each in own]
            rows.append(
                (track.name, step.label, step.number, *figures, step.loss, step.grad_norm, codes_here, messages)
            )
    columns = ("name", "step", "number", *_FIGURES, "loss", "grad_norm", "findings", "messages")
    blank = (None,) * (len(columns) - 3)
    rows += [(each.tensor, *blank, [code_of(each)], each.line()) for each in result.other_findings]
    return Table("tensors", "Tensors", columns, rows)


def _figures(track: Track) -> dict[str, list[float | None]]:
    def known(values: Array, kind: type) -> list[float | None]:
        return [None if math.isnan(value) else kind(value) for value in values.tolist()]

    return {name: known(getattr(track, name), int if name == "non_finite" else float) for name in _FIGURES}


def next_command(result: History) -> str | None:
    if not (first := result.first_anomaly):
        return None
    if first.before:
        return facts.command("diff", [first.before.source, first.step.source, first.tensor], [])
    return facts.command("show", [first.step.source, first.tensor], [])


def lines(result: History) -> Iterator[str]:
    yield result.verdict
    anomalies = [each.finding for each in result.anomalies]
    yield from text.findings(anomalies[:_MOST_FINDINGS])
    if len(anomalies) > _MOST_FINDINGS:
        yield f"And {len(anomalies) - _MOST_FINDINGS:,} later, in --json."
    yield from text.findings(result.other_findings)
    steps = steps_table(result, _MOST_STEPS)
    yield from ("", steps.title)
    yield from text.table([steps.columns, *steps.rows], range(1, len(steps.columns) - 1), "  ")
    yield ""
    if command := next_command(result):
        yield f"Look closer: {command}"
    yield f"Read {words.size(result.bytes_read)} from {result.source}"
    yield sentence_of_checked(result.checked)


def _anomaly(anomaly: Anomaly) -> Document:
    return {
        "label": anomaly.label,
        "tensor": anomaly.tensor,
        "message": anomaly.message,
        "check": anomaly.finding.check,
        "accepted": anomaly.finding.accepted,
        "before": anomaly.before and anomaly.before.label,
    }


def document(result: History) -> Document:
    tensors = [{"name": each.name, "shape": each.shape, **_figures(each)} for each in result.tensors]
    return judgement(result) | {
        "first_anomaly": result.first_anomaly and _anomaly(result.first_anomaly),
        "anomalies": list(map(_anomaly, result.anomalies)),
        **{name: plain(getattr(result, name)) for name in ("findings", "coverage", "pattern", "steps", "log")},
        "tensors": plain(tensors),
    }
