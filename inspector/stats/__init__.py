"""From chunks of values to statistics and pictures."""

import math
from dataclasses import dataclass

import numpy as np

from inspector import windows
from inspector.dtypes import Array
from inspector.job import Job
from inspector.stats.heatmap import Grid, Heatmap, stronger
from inspector.stats.result import Stats
from inspector.stats.summary import Summary
from inspector.windows import Values, Window


@dataclass(frozen=True)
class Survey:
    stats: Stats
    heatmap: Heatmap | None = None


def survey(values: Values, job: Job, *, picture: bool = False) -> Survey:
    """Everything in one pass over the bytes."""
    total = math.prod(values.shape)
    grid = Grid(values.shape)

    def examine(window: Window) -> tuple[Summary, Array | None]:
        chunk = values.read(window, job)
        return Summary.of(chunk, window, total), grid.pooled(chunk, window) if picture else None

    if not total:
        values.read(windows.whole(values.shape), job)  # A damaged entry must fail, not pass for an empty one.
        return Survey(Stats(0, l2=0.0))
    results = job.map(examine, windows.chunks(values), values.pace().workers)
    summary, cells = next(results)
    for more, more_cells in results:
        summary.merge(more)
        if cells is not None and more_cells is not None:
            cells = stronger(cells, more_cells)
    return Survey(summary.stats(), None if cells is None else Heatmap(grid, np.asarray(cells)))
