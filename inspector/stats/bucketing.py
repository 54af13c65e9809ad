"""One compiled pass over float32 values: their moments and bounds, and how often each top half occurs."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.native.loop import Loop
from inspector.stats.moments import Moments

_describe = Loop("inspector.stats.kernels", "describe")


class Bucketed(NamedTuple):
    moments: Moments
    low: float
    high: float
    zeros: int
    buckets: Array


def bucketed(pieces: Iterable[Array]) -> Bucketed | None:
    """Of flat pieces. None if a value is not finite."""
    buckets, figures = np.zeros(1 << 16, np.uint32), np.array([0, 0, 0, 0, 0, math.inf, -math.inf, 0])
    for piece in pieces:
        _describe(piece, buckets, figures)
    count, *sums, low, high, zeros = figures.tolist()
    if not math.isfinite(sums[0]):
        return None
    return Bucketed(Moments.from_sums(int(count), *sums) if count else Moments(), low, high, int(zeros), buckets)
