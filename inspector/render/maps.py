"""One figure for each tensor, laid out by layer and role, or by layer and expert."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from inspector.core import names, words

_MOST_ROWS, _MOST_COLUMNS = 80, 400
_WIDEST_RANGE = 1e4
_KIND_HUES = (235, 28, 150, 320, 190, 60, 0, 275)


@dataclass(frozen=True)
class Cell:
    name: str
    text: str
    colour: str


@dataclass(frozen=True)
class LayerMap:
    """`legend` pairs a colour with its meaning."""

    across: str
    columns: list[int]
    rows: list[tuple[str, list[Cell | None]]]
    legend: list[tuple[str, str]]
    cut: bool


def _slots(values: Mapping[str, float], by_expert: bool) -> dict[str, dict[int, str]]:
    """For each row and column, the name with the largest value among those that fall there."""
    slots: dict[str, dict[int, str]] = defaultdict(dict)
    for name, value in values.items():
        numbers = names.counters(name)
        if not numbers or (by_expert and (len(numbers) < 2 or "expert" not in name)):
            continue
        row, column = (f"layer {numbers[0]}", numbers[1]) if by_expert else (names.series_of(name), numbers[0])
        if column not in slots[row] or not value <= values[slots[row][column]]:
            slots[row][column] = name
    return slots


def _shared_length(labels: list[str]) -> int:
    """The length of a `model.layers.*.` that all labels start with."""
    prefix = "".join(labels[0].partition("*.")[:2]) if labels and "*." in labels[0] else ""
    return len(prefix) if all(label.startswith(prefix) for label in labels) else 0


def _arrange(
    values: Mapping[str, float], by_expert: bool, cell: Callable[[str], Cell], legend: list[tuple[str, str]]
) -> LayerMap | None:
    slots = _slots(values, by_expert)
    if not slots:
        return None
    columns, labels = sorted({column for row in slots.values() for column in row}), names.natural_sorted(slots)
    shared = _shared_length(labels)
    shown = columns[:_MOST_COLUMNS]
    rows = [
        (label[shared:], [cell(slots[label][at]) if at in slots[label] else None for at in shown])
        for label in labels[:_MOST_ROWS]
    ]
    cut = len(labels) > _MOST_ROWS or len(columns) > _MOST_COLUMNS
    return LayerMap("expert" if by_expert else "layer", shown, rows, legend, cut)


def of_kinds(
    kinds: Mapping[str, str], colours: Mapping[str, str] | None = None, by_expert: bool = False
) -> LayerMap | None:
    """Where several tensors share a cell, the kind that comes last in `colours` shows."""
    used = dict.fromkeys(kind for name, kind in kinds.items() if names.counters(name))
    palette = colours or {kind: f"hsl({_KIND_HUES[n % len(_KIND_HUES)]} 65% 58% / 75%)" for n, kind in enumerate(used)}
    ranks = {kind: rank for rank, kind in enumerate(palette)}
    legend = [(colour, kind) for kind, colour in palette.items() if kind in used]
    values = {name: ranks[kind] for name, kind in kinds.items() if kind in ranks}
    return _arrange(values, by_expert, lambda name: Cell(name, kinds[name], palette[kinds[name]]), legend)


def of_numbers(values: Mapping[str, float], by_expert: bool = False) -> LayerMap | None:
    """On a logarithmic scale. Where several tensors share a cell, the largest shows."""
    sizes = [value for name, value in values.items() if 0 < value < math.inf and names.counters(name)] or [1.0]
    low, high = math.log(max(min(sizes), max(sizes) / _WIDEST_RANGE)), math.log(max(sizes))

    def colour(value: float) -> str:
        if not math.isfinite(value):
            return "rgb(224 40 235)"
        share = 0 if value <= 0 else 0.15 + 0.85 * ((math.log(value) - low) / (high - low) if high > low else 0.5)
        return f"rgb(99 102 241 / {max(share, 0.1 if value > 0 else 0.04):.0%})"

    steps = dict.fromkeys(math.exp(low + (high - low) * step / 4) for step in range(5))
    legend = [
        (colour(value), words.number(float(f"{value:.2g}"))) for value in (steps if any(values.values()) else [0.0])
    ]
    if not all(map(math.isfinite, values.values())):
        legend.append((colour(math.inf), "not finite"))
    return _arrange(
        values, by_expert, lambda name: Cell(name, words.number(values[name], 3), colour(values[name])), legend
    )


def curves(values: Mapping[str, float]) -> list[tuple[str, str, float, float]]:
    """For each role: its label, the points of an SVG line over depth in a 100 × 30 box, and its range."""
    found = []
    slots = _slots(values, by_expert=False)
    shared = _shared_length(list(slots))
    for label in names.natural_sorted(slots)[:_MOST_ROWS]:
        line = [(layer, values[name]) for layer, name in sorted(slots[label].items()) if math.isfinite(values[name])]
        if len(line) > 2:
            low, high = min(value for _, value in line), max(value for _, value in line)
            first, depth = line[0][0], line[-1][0] - line[0][0]
            points = " ".join(
                f"{100 * (layer - first) / depth:.1f},{29 - 28 * value / (high or 1):.1f}" for layer, value in line
            )
            found.append((label[shared:].removesuffix(".weight"), points, low, high))
    return found
