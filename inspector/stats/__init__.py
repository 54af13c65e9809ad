"""From chunks of values to statistics and pictures."""

import math
from functools import reduce
from itertools import islice

from inspector.core import windows
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.processor import keep_freed_memory
from inspector.core.windows import Flowing, Values, Window
from inspector.stats.heatmap import Grid, Heatmap, stronger
from inspector.stats.result import Stats
from inspector.stats.summary import Summary

_LONGEST_RUN = 8


Partial = tuple[Summary, Array | None]


def survey(values: Values, job: Job, *, picture: bool = False) -> tuple[Stats, Heatmap | None]:
    """Everything in one pass over the bytes."""
    total, pace = math.prod(values.shape), values.pace()
    grid = Grid(values.shape)
    flowing = values if isinstance(values, Flowing) and not picture else None

    def examine(window: Window) -> Partial:
        if flowing and (summary := Summary.flowed(flowing, values.dtype.numpy, window, total, job)):
            return summary, None
        chunk = values.read(window, job)
        return Summary.of(chunk, window, total), grid.pooled(chunk, window) if picture else None

    if not total:
        values.read(windows.whole(values.shape), job)  # A damaged entry must fail, not pass for an empty one.
        return Stats(0, l2=0.0), None
    if total > pace.chunk_values:
        keep_freed_memory(pace.workers)
    # Handing a result to another thread costs a third as much as counting a chunk, so each takes several in a row.
    run_length = min(max(total // pace.chunk_values // (4 * pace.workers), 1), _LONGEST_RUN)
    chunks = windows.chunks(values)
    runs = iter(lambda: list(islice(chunks, run_length)), [])
    summary, cells = reduce(_merged, job.map(lambda run: reduce(_merged, map(examine, run)), runs, pace.workers))
    return summary.stats(), None if cells is None else Heatmap(grid, cells)


def _merged(first: Partial, second: Partial) -> Partial:
    first[0].merge(second[0])
    return first[0], None if first[1] is None or second[1] is None else stronger(first[1], second[1])
