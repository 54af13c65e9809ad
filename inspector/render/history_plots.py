"""The geometry and colours of a run's map of layers by steps, and of its curves."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.operations.history import labels
from inspector.operations.history.result import History, Track

METRICS = {"update": "relative_update", "norm": "norm", "largest magnitude": "max_abs"}
_LAYER = re.compile(r"(.*?(?<![^./])\d+)[./]")
_MOST_ROWS, _MOST_COLUMNS, _MOST_POINTS, _MOST_TENSORS = 130, 160, 600, 24
_WIDEST_RANGE = 1e4
_NOT_FINITE, _NOT_READ = "rgb(224 40 235)", "transparent"


@dataclass(frozen=True)
class Cell:
    """`tone` is the severity of what was found there."""

    tensor: str
    place: int
    text: str
    colour: str
    tone: str


@dataclass(frozen=True)
class StepMap:
    places: Sequence[int]
    rows: list[tuple[str, list[Cell | None]]]
    legend: list[tuple[str, str]]
    cut: bool


@dataclass(frozen=True)
class Curve:
    """`lines` are SVG points in a 100 × 30 box, broken where a value is unknown. `texts` has one for each place."""

    title: str
    lines: list[str]
    extent: str
    texts: list[str]
    lost: list[bool]


def layer_of(name: str) -> str:
    match = _LAYER.match(name)
    return match[1] if match else name.rpartition(".")[0] or name


def layers(result: History) -> dict[str, list[Track]]:
    grouped = defaultdict(list)
    for track in result.tensors:
        grouped[layer_of(track.name)].append(track)
    return dict(grouped)


def places(result: History) -> range:
    """The steps that are drawn: all, or of very many those around the first anomaly."""
    count, first = len(result.steps), result.first_anomaly
    start = max(min(result.place_of(first.step) - _MOST_COLUMNS // 2 if first else count, count - _MOST_COLUMNS), 0)
    return range(start, min(start + _MOST_COLUMNS, count))


def tick(result: History, place: int) -> str:
    step = result.steps[place]
    return step.label[:7] if step.number is None else words.magnitude(step.number)


def _tones(result: History) -> dict[tuple[str, int], tuple[int, str, str]]:
    """For each layer and step with an anomaly: its rank, its tone and its tensor."""
    found: dict[tuple[str, int], tuple[int, str, str]] = {}
    for rank, anomaly in enumerate(result.anomalies):
        tone, place = "note" if anomaly.finding.accepted else anomaly.finding.severity, result.place_of(anomaly.step)
        for name in (anomaly.tensor, *anomaly.finding.others):
            found.setdefault((layer_of(name), place), (rank, tone, name))
    return found


def outlines(result: History) -> list[tuple[str, str]]:
    used = {tone for _, tone, _ in _tones(result).values()}
    meanings = {"error": "an error begins", "warning": "a warning begins", "note": "accepted"}
    return [(tone, meaning) for tone, meaning in meanings.items() if tone in used]


def _values(track: Track, metric: str) -> Array:
    """Infinite where the tensor is not finite. Sizes are over the first that is not zero, so that layers compare."""
    values = getattr(track, METRICS[metric])
    if metric == "update":
        # From zero, any update is infinitely large.
        values = np.where(np.isinf(values), 1, values)
    elif (values > 0).any():
        values = values / values[np.argmax(values > 0)]
    return np.where(track.non_finite > 0, np.inf, values)


def step_map(result: History, metric: str) -> StepMap | None:
    """A cell shows its layer's anomaly if it has one, and else the matrix with the largest figure."""
    shown, tones, grouped = places(result), _tones(result), layers(result)
    flagged = {layer for layer, _ in tones}
    kept = set(sorted(grouped, key=lambda layer: layer not in flagged)[:_MOST_ROWS])
    picked: dict[str, list[tuple[str, float]]] = {}
    for layer in (each for each in grouped if each in kept):
        tracks = grouped[layer]
        table, rows = np.array([_values(track, metric) for track in tracks]), {t.name: n for n, t in enumerate(tracks)}
        is_matrix = np.array([len(track.shape) > 1 for track in tracks])
        may_show = (is_matrix | ~is_matrix.any())[:, None] & ~np.isnan(table)
        best = np.where(may_show, table, -1).argmax(axis=0)
        chosen = [rows[tones[layer, place][2]] if (layer, place) in tones else best[place] for place in shown]
        picked[layer] = [(tracks[row].name, float(table[row, at])) for row, at in zip(chosen, shown, strict=True)]
    if not picked:
        return None
    everything = [value for row in picked.values() for _, value in row]
    sizes = [value for value in everything if 0 < value < math.inf] or [1.0]
    # A blow-up must not wash out all that came before it.
    middle = float(np.median(sizes))
    low, high = max(min(sizes), middle / math.sqrt(_WIDEST_RANGE)), min(max(sizes), middle * math.sqrt(_WIDEST_RANGE))

    def colour(value: float) -> str:
        if not math.isfinite(value):
            return _NOT_READ if math.isnan(value) else _NOT_FINITE
        share = math.log(min(max(value, low), high) / low) / math.log(high / low) if high > low else 0.5
        return f"rgb(99 102 241 / {0.15 + 0.85 * share if value else 0.04:.0%})"

    def cell(layer: str, place: int, name: str, value: float) -> Cell | None:
        if result.steps[place].problem:
            return None
        text = "not measured" if math.isnan(value) else "not finite" if math.isinf(value) else words.number(value, 3)
        return Cell(name, place, text, colour(value), tones.get((layer, place), (0, "", ""))[1])

    marks = dict.fromkeys([*([0.0] if 0 in everything else []), *np.geomspace(low, high, 5).tolist()])
    legend = [(colour(value), words.number(float(f"{value:.2g}"))) for value in marks]
    legend += [(_NOT_FINITE, "not finite")] if math.inf in everything else []
    drawn = [
        (layer, [cell(layer, place, *each) for place, each in zip(shown, row, strict=True)])
        for layer, row in picked.items()
    ]
    return StepMap(shown, drawn, legend, len(kept) < len(grouped) or len(shown) < len(result.steps))


def _curve(title: str, at_steps: Array, lost: Array, between: tuple[Array, Array] | None = None) -> Curve:
    """On a logarithmic scale where the values span more than a factor of 20."""
    across, values = between or (np.arange(len(at_steps)), np.where(lost, np.nan, at_steps))
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    least = float(finite[finite > 0].min()) if high > 0 else 0.0
    is_log = low >= 0 and high > 20 * least
    with np.errstate(all="ignore"):
        heights = np.log(np.maximum(values, least) / least) / np.log(high / least) if is_log else values - min(low, 0)
        heights = heights if is_log else heights / ((high - min(low, 0)) or 1)
    lines = []
    for start, stop in pairwise([-1, *np.flatnonzero(~np.isfinite(values)).tolist(), len(values)]):
        part = zip(across[start + 1 : stop], heights[start + 1 : stop], strict=True)
        points = [f"{100 * (x + 0.5) / len(at_steps):.2f},{28 - 26 * y:.2f}" for x, y in part]
        lines += [" ".join(points * (2 if len(points) == 1 else 1))] if points else []
    extent = f"{words.number(low, 3)} to {words.number(high, 3)}{', log scale' if is_log else ''}"
    extent += "; shaded: not finite" if lost.any() else ""
    texts = [
        "not finite" if gone else "not measured" if math.isnan(value) else words.number(value, 3)
        for value, gone in zip(at_steps.tolist(), lost.tolist(), strict=True)
    ]
    return Curve(title, lines, extent if len(finite) else "not measured", texts, lost.tolist())


def run_curves(result: History) -> list[Curve]:
    steps, found = [result.steps[place] for place in places(result)], []
    titles = {"loss": "Loss", "grad_norm": "Gradient norm", "norm": "Norm of all weights", "update": "Update over norm"}
    for key, title in titles.items():
        figures = [getattr(step, key) for step in steps]
        if any(each is not None for each in figures):
            lost = np.array([each is not None and not math.isfinite(each) for each in figures])
            between = _logged(result, key) if key in ("loss", "grad_norm") else None
            found.append(_curve(title, np.array(figures, float), lost, between))
    return found


def _logged(result: History, key: str) -> tuple[Array, Array] | None:
    """Every logged value, placed between the steps. Of very many, the largest of each stretch."""
    steps = [result.steps[place] for place in places(result)]
    known = [(step.number, at) for at, step in enumerate(steps) if step.number is not None]
    if len(known) < 2 or labels.counts_epochs(steps[0].label) or any(a[0] >= b[0] for a, b in pairwise(known)):
        return None
    numbers, across = zip(*known, strict=True)
    entries = [each for each in result.log if numbers[0] <= each.step <= numbers[-1] and getattr(each, key) is not None]
    if len(entries) < 2:
        return None
    starts = np.arange(0, len(entries), -(-len(entries) // _MOST_POINTS))
    values = np.maximum.reduceat(np.array([getattr(each, key) for each in entries]), starts)
    return np.interp([entries[start].step for start in starts], numbers, across), values


def chosen_layer(result: History, asked: str | None) -> str | None:
    known, first = layers(result), result.first_anomaly
    return (
        asked
        if asked in known
        else layer_of(first.tensor)
        if first
        else max(known, key=lambda each: len(known[each]), default=None)
    )


def layer_curves(result: History, layer: str, metric: str) -> tuple[list[Curve], int]:
    """For its tensors, those with an anomaly first; and how many more it has."""
    named = [name for each in result.anomalies for name in (each.tensor, *each.finding.others)]
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys(named))}
    tracks = sorted(layers(result)[layer], key=lambda track: ranks.get(track.name, len(ranks)))
    shown = places(result)
    curves = [
        _curve(
            track.name,
            getattr(track, "update" if metric == "update" else METRICS[metric])[shown],
            track.non_finite[shown] > 0,
        )
        for track in tracks[:_MOST_TENSORS]
    ]
    return curves, len(tracks) - len(curves)
