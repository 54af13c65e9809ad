"""From chunks to summaries that merge, whatever the order or size of the chunks."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inspector.core import dtypes
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.windows import Flowing, Window, count_of, unravel
from inspector.stats.counted import CountedValues
from inspector.stats.exact import CodeCounts, KeptValues
from inspector.stats.result import Stats
from inspector.stats.sketch import Sketch, sample_step

EXACT_VALUES = 1 << 22
_WORTH_A_TABLE = 1 << 13
_MOST_LOCATED = 8


@dataclass
class Summary:
    tally: Any
    """CodeCounts, KeptValues, CountedValues or Sketch: the same kind for every chunk of one tensor."""
    nan_at: tuple[Shape, ...] = ()
    inf_at: tuple[Shape, ...] = ()

    @classmethod
    def of(cls, chunk: Array, window: Window, total: int, compiled: bool | None = None) -> "Summary":
        """Summarise the `window` of a tensor that has `total` values in all.

        A loop's first use on a machine takes a second or two, so by default only a large tensor is `compiled`.
        """
        flat = chunk.ravel(order="K")
        tally: CodeCounts | KeptValues | Sketch
        if flat.itemsize <= 2 and total > _WORTH_A_TABLE:
            tally = CodeCounts.of(flat, total > EXACT_VALUES if compiled is None else compiled)
        elif total <= EXACT_VALUES:
            tally = KeptValues.of(flat)
        else:
            tally = Sketch.of(flat, sample_step(total))
        return cls._located(tally, chunk, window)

    @classmethod
    def of_counted(cls, chunk: Array, window: Window, values: Array, counts: Array) -> "Summary":
        """The same as `of` for up to `EXACT_VALUES`, where it is known how often `chunk` holds each of `values`."""
        return cls._located(CountedValues.of(values, counts), chunk, window)

    @classmethod
    def _located(cls, tally: Any, chunk: Array, window: Window) -> "Summary":
        if not tally.nan and not tally.inf:
            return cls(tally)
        real = dtypes.to_real(chunk)
        return cls(tally, locate(np.isnan(real), window), locate(np.isinf(real), window))

    @classmethod
    def flowed(cls, values: Flowing, numpy: np.dtype[Any], window: Window, total: int, job: Job) -> "Summary | None":
        """The same as `of`, but quicker. None, with nothing read, for a small tensor or values that cannot flow."""
        if total <= EXACT_VALUES or (numpy.itemsize > 2 and numpy != np.float32):
            return None
        if (pieces := values.flow(window, job)) is None:
            return None
        if numpy == np.float32:
            tally: Sketch | CodeCounts | None = Sketch.of_pieces(pieces, sample_step(total))
        else:
            tally = CodeCounts.of_pieces(pieces, numpy, count_of(window))
        if tally and not tally.nan and not tally.inf:
            return cls(tally)
        # Locating NaN and Inf takes the whole window. Its bytes must not count twice towards progress or a limit.
        return cls.of(values.read(window, Job()), window, total)

    def merge(self, other: "Summary") -> None:
        self.tally.merge(other.tally)
        self.nan_at = tuple(sorted(self.nan_at + other.nan_at)[:_MOST_LOCATED])
        self.inf_at = tuple(sorted(self.inf_at + other.inf_at)[:_MOST_LOCATED])

    def stats(self, compiled: bool = False) -> Stats:
        """The compiled loops add in another order, so one job must use them for all of its tensors or for none."""
        stats: Stats = self.tally.stats(compiled)
        return replace(stats, nan_at=self.nan_at, inf_at=self.inf_at) if self.nan_at or self.inf_at else stats


def locate(mask: Array, window: Window) -> tuple[Shape, ...]:
    """The indices in the tensor of the first cells of `window` where `mask` is set."""
    return tuple(
        tuple(axis[step] for axis, step in zip(window, unravel(int(flat), mask.shape), strict=True))
        for flat in np.flatnonzero(mask)[:_MOST_LOCATED]
    )
