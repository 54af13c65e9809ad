"""The geometry of the profiles along a heatmap's edges. A bar lies beside each row or column of its cells."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inspector.core import words
from inspector.operations.channels.edges import Edges
from inspector.operations.channels.result import Channels, Outlier
from inspector.operations.closer.tokens import TokenRows
from inspector.render import channels
from inspector.stats.peaks import STANDS_OUT, typical

FIGURES = {"max_abs": "Largest magnitude", "l2": "Norm", "mean": "Mean", "std": "Std"}
_MOST_BANDS, _MOST_NAMED = 128, 24


class Bar(NamedTuple):
    """It reaches from `start` to `stop` percent of the profile's depth. `where` is the slice of its channel."""

    start: float
    stop: float
    tone: str
    label: str
    where: str


class Band(NamedTuple):
    """A head or an expert, from `start` percent of the heatmap for `size` percent."""

    start: float
    size: float
    role: str
    text: str
    label: str
    where: str


class Ranked(NamedTuple):
    label: str
    where: str
    cells: list[str]
    fault: str
    token: str


@dataclass(frozen=True)
class Profile:
    bars: list[Bar]
    low: float
    high: float


@dataclass(frozen=True)
class Profiles:
    figure: str
    rows: Profile
    columns: Profile
    bands: list[Band]
    bands_across: bool
    ranked: list[list[Ranked]]
    bands_of: str = ""
    figures = FIGURES
    headings = channels.HEADINGS


def of(edges: Edges, figure: str, tokens: TokenRows | None = None) -> Profiles:
    down, across = edges.grid.pool
    bands_across = edges.groups is not None and edges.groups.division.axes[0] >= edges.grid.split
    ranked = [_ranked(part, 3, tokens) for part in (edges.rows, edges.columns, edges.groups) if part is not None]
    rows, columns = _profile(edges.rows, figure, down, tokens), _profile(edges.columns, figure, across)
    return Profiles(
        figure,
        rows,
        columns,
        _bands(edges, figure, int(bands_across)),
        bands_across,
        ranked,
        edges.groups.per if edges.groups else "",
    )


def alone(part: Channels) -> Profiles:
    """Without a heatmap: one profile of the norms, which runs across."""
    profile = _profile(part, "l2", -(-len(part) // _MOST_BANDS))
    return Profiles("l2", profile, profile, [], True, [_ranked(part, 8)])


def _ranked(part: Channels, most: int, tokens: TokenRows | None = None) -> list[Ranked]:
    def line(each: Outlier) -> Ranked:
        token = channels.token(part, each.index, tokens)
        return Ranked(each.label, each.where, channels.cells(part, each), channels.fault(each), token)

    return list(map(line, part.outliers(most)))


def _label(part: Channels, figure: str, number: int, tokens: TokenRows | None = None) -> str:
    value = getattr(part, figure).item(number)
    amount = words.number(None if math.isnan(value) else value, 4)
    name = f"{part.division.label(number)} {channels.token(part, number, tokens)}".rstrip()
    text = f"{name}: {FIGURES[figure].lower()} {amount}"
    return text + (f", {count:,} NaN or Inf" if (count := part.not_finite[number]) else "")


def _profile(part: Channels, figure: str, pool: int, tokens: TokenRows | None = None) -> Profile:
    """Each bar is the strongest of its `pool` channels, so that one outlier survives."""
    values = np.nan_to_num(getattr(part, figure))
    strengths, median = np.where(part.not_finite > 0, np.inf, np.abs(values)), typical(values)
    chosen = [start + int(strengths[start : start + pool].argmax()) for start in range(0, len(values), pool)]
    low, high = min(float(values[chosen].min()), 0.0), max(float(values[chosen].max()), 0.0)

    def share(value: float) -> float:
        return round((value / 2 - low / 2) / (high / 2 - low / 2 or 1) * 100, 1)

    def bar(number: int) -> Bar:
        value, label, where = values.item(number), _label(part, figure, number, tokens), part.division.where(number)
        if part.not_finite[number]:
            return Bar(0, 100, "lost", label, where)
        tone = "high" if figure != "mean" and median and value >= STANDS_OUT * median else ""
        return Bar(share(min(value, 0)), share(max(value, 0)), tone, label, where)

    return Profile(list(map(bar, chosen)), low, high)


def _bands(edges: Edges, figure: str, side: int) -> list[Band]:
    part, grid = edges.groups, edges.grid
    if part is None or len(part) > _MOST_BANDS:
        return []
    division, (axis,) = part.division, part.division.axes
    first_axis = grid.split if side else 0
    if math.prod(grid.shape[first_axis:axis]) > 1:
        return []
    # The last cell is drawn at full size even if it holds fewer lines.
    unit = 100 * (grid.extent[side] // grid.shape[axis]) / (grid.cells[side] * grid.pool[side])
    if division.heads:
        is_mixed = len({head.role for head, _ in division.heads}) > 1
        spans = [(span, head.role, f"{head.role[0] if is_mixed else ''}{head.number}") for head, span in division.heads]
    else:
        spans = [(range(n, n + 1), "", str(expert)) for n, expert in enumerate(division.indices.axes[axis])]
    every = -(-len(spans) // (_MOST_NAMED // 2 if side else _MOST_NAMED))
    return [
        Band(
            round(span.start * unit, 3),
            round(len(span) * unit, 3),
            role,
            "" if number % every else text,
            _label(part, figure, number),
            division.where(number),
        )
        for number, (span, role, text) in enumerate(spans)
    ]
