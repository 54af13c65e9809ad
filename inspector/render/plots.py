"""The geometry and colours of plots. Templates turn them into HTML that needs no plotting library."""

import base64
import io
import json
import math
from dataclasses import dataclass

import numpy as np

from inspector.core import words
from inspector.core.slicing import Selection
from inspector.stats.heatmap import Grid, Heatmap
from inspector.stats.result import Histogram

# Strength is shown as opacity, so one image suits light and dark pages. These match views.css.
_NEGATIVE, _POSITIVE = (37, 118, 235), (226, 62, 52)
_CLIPPED, _NAN, _INF = (250, 176, 5, 255), (224, 40, 235, 255), (16, 190, 110, 255)
_OUTLIER_FACTOR = 2


@dataclass(frozen=True)
class Bar:
    height: float
    label: str


def bars(histogram: Histogram, logarithmic: bool) -> list[Bar]:
    """Heights in percent. A bin with anything in it stays visible."""
    scale = math.log1p if logarithmic else float
    tallest, total = scale(max(histogram.counts)), sum(histogram.counts)
    # The edges of 1000 ± 0.001 differ only far behind the point.
    digits = next(
        (n for n in range(3, 17) if len({f"{edge:.{n}g}" for edge in histogram.edges}) == len(set(histogram.edges))), 17
    )
    return [
        Bar(
            round(max(100 * scale(count) / tallest, 1), 1) if count else 0,
            f"{words.number(low, digits + 1)} to {words.number(high, digits + 1)}: "
            f"{words.plural(count, 'value')} ({words.percent(count / total)})",
        )
        for low, high, count in zip(histogram.edges, histogram.edges[1:], histogram.counts, strict=False)
    ]


@dataclass(frozen=True)
class Picture:
    """`marks` rings a few cells that would be easy to miss: left and top in percent, and the kind."""

    url: str
    limit: float
    special: set[str]
    marks: list[tuple[float, float, str]]
    cells_json: str


def colour_limit(heatmap: Heatmap) -> float:
    sizes = np.abs(heatmap.cells[np.isfinite(heatmap.cells) & (heatmap.cells != 0)])
    if not len(sizes):
        return 0.0
    return min(float(sizes.max()), _OUTLIER_FACTOR * float(np.percentile(sizes, 95, method="lower")))


def _axes(grid: Grid, indices: Selection | None) -> list[int | tuple[int, int, int, int]]:
    """For each axis of the whole tensor: a fixed index, or its start, step, length and whether it runs across."""
    axes: list[int | tuple[int, int, int, int]] = []
    shown = 0
    for item in (indices or Selection.everything(grid.shape)).items:
        if isinstance(item, range):
            axes.append((item.start, item.step, len(item), int(shown >= grid.split)))
        elif item is not None:
            axes.append(item)
        shown += not isinstance(item, int)
    return axes


def picture(heatmap: Heatmap, limit: float | None = None, indices: Selection | None = None) -> Picture:
    from PIL import Image

    cells, grid = heatmap.cells, heatmap.grid
    limit = colour_limit(heatmap) if limit is None else limit
    finite = np.where(np.isfinite(cells), cells, 0)
    pixels = np.empty((*cells.shape, 4), np.uint8)
    pixels[..., :3] = np.where((finite < 0)[..., None], _NEGATIVE, _POSITIVE)
    pixels[..., 3] = 255 * (np.minimum(np.abs(finite), limit) / (limit or 1))
    special = {"clipped": np.abs(finite) > limit, "inf": np.isinf(cells), "nan": np.isnan(cells)}
    marks = []
    for (kind, mask), colour in zip(special.items(), (_CLIPPED, _INF, _NAN), strict=True):
        pixels[mask] = colour
        if mask.sum() <= 8 and cells.size > 1000:
            centres = 100 * (np.argwhere(mask) + 0.5) / cells.shape
            marks += [(round(left, 2), round(top, 2), kind) for top, left in centres.tolist()]
    png = io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG")
    labels = " ".join(words.number(value, 5) for value in cells.ravel().tolist())
    return Picture(
        "data:image/png;base64," + base64.b64encode(png.getvalue()).decode(),
        limit,
        {kind for kind, mask in special.items() if mask.any()},
        marks,
        json.dumps(
            {
                "cells": cells.shape,
                "pool": grid.pool,
                "extent": grid.extent,
                "axes": _axes(grid, indices),
                "values": labels,
            }
        ),
    )
