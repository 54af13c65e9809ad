"""Statistics of large tensors of a wide dtype, in fixed memory.

Values are counted by sign, exponent and seven bits of mantissa. Such a bucket is under 0.8 % wide, which bounds
the error of every percentile. An evenly spaced sample refines the figures where the values fill few buckets.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from inspector.core import dtypes
from inspector.core.dtypes import Array
from inspector.stats.bucketing import bucketed
from inspector.stats.exact import added, finite_part
from inspector.stats.moments import Moments
from inspector.stats.result import PERCENTILES, Histogram, Stats, between, bin_edges, histogram_from, percentile_ranks

_SAMPLE_SIZE = 1 << 18
_FLOAT32_SHIFT, _FLOAT64_SHIFT = 16, 45


@lru_cache(256)
def sample_step(count: int) -> int:
    """A prime, so that the sample does not keep landing on the same columns."""
    step = max(count // _SAMPLE_SIZE, 2)
    while any(step % divisor == 0 for divisor in range(2, math.isqrt(step) + 1)):
        step += 1
    return step


@dataclass
class Sketch:
    moments: Moments
    low: Any
    high: Any
    nan: int
    inf: int
    zeros: int
    buckets: Array
    samples: list[Array]

    @classmethod
    def of(cls, flat: Array, step: int) -> "Sketch":
        values = dtypes.to_real(flat)
        if values.dtype == np.float32:
            return cls._of_float32(values, step)
        values, nan, inf = finite_part(values)
        keys = values.astype(np.float64, copy=False).view(np.uint64) >> np.uint64(_FLOAT64_SHIFT)
        buckets = np.bincount(keys.view(np.int64), minlength=1 << (64 - _FLOAT64_SHIFT)).astype(np.uint32)
        low, high = (values.min().item(), values.max().item()) if len(values) else (math.inf, -math.inf)
        return cls(Moments.of(values), low, high, nan, inf, int((values == 0).sum()), buckets, [values[::step].copy()])

    @classmethod
    def _of_float32(cls, values: Array, step: int) -> "Sketch":
        if sketch := cls.of_pieces([values], step):
            return sketch
        finite, nan, inf = finite_part(values)
        return replace(cls._of_float32(finite, step), nan=nan, inf=inf)

    @classmethod
    def of_pieces(cls, pieces: Iterable[Array], step: int) -> "Sketch | None":
        """Of flat float32 pieces that follow one another. None if a value is not finite."""
        samples: list[Array] = []

        def sampled() -> Iterator[Array]:
            seen = 0
            for piece in pieces:
                samples.append(piece[-seen % step :: step].copy())
                seen += len(piece)
                yield piece

        if not (found := bucketed(sampled())):
            return None
        return cls(found.moments, found.low, found.high, 0, 0, found.zeros, found.buckets, samples)

    def merge(self, other: "Sketch") -> None:
        self.moments += other.moments
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.nan += other.nan
        self.inf += other.inf
        self.zeros += other.zeros
        self.buckets = added(self.buckets, other.buckets, self.moments.count)
        self.samples += other.samples

    def stats(self, compiled: bool) -> Stats:
        count = self.moments.count
        if not count:
            return Stats(self.nan + self.inf, nan=self.nan, inf=self.inf)
        lower, upper, counts = self._ordered_buckets()
        before = np.concatenate([[0], np.cumsum(counts)])
        sample = np.sort(np.concatenate(self.samples)).astype(np.float64)

        def at_rank(rank: int) -> float:
            bucket = np.searchsorted(before, rank, side="right") - 1
            share = (rank - before[bucket] + 0.5) / counts[bucket]
            inside = sample[sample.searchsorted(lower[bucket]) : sample.searchsorted(upper[bucket], side="right")]
            if len(inside):
                return float(inside[int(share * len(inside))])
            return between(float(lower[bucket]), float(upper[bucket]), float(share))

        percentiles: dict[str, float | None] = {}
        for percent in PERCENTILES:
            first, second, share = percentile_ranks(percent, count)
            percentiles[str(percent)] = between(at_rank(first), at_rank(second), share)
        constant = self.low == self.high
        return Stats(
            count=count + self.nan + self.inf,
            min=self.low,
            max=self.high,
            mean=self.moments.mean,
            std=self.moments.std,
            nan=self.nan,
            inf=self.inf,
            zeros=self.zeros,
            unique=1 if constant else None,
            sparsity=self.zeros / count,
            l2=self.moments.l2,
            kurtosis=None if constant else self.moments.kurtosis,
            percentiles=percentiles,
            histogram=self._histogram(lower, upper, before, sample),
            approximate=("percentiles", "histogram"),
        )

    def _ordered_buckets(self) -> tuple[Array, Array, Array]:
        """The lower and upper bounds and counts of the used buckets, with exact zeros as a bucket of their own."""
        half = len(self.buckets) // 2
        negative, positive = self.buckets[half:].astype(np.int64), self.buckets[:half].astype(np.int64)
        # Zeros of either sign were counted with the smallest subnormals; which sign each had no longer matters.
        taken = min(self.zeros, int(positive[0]))
        positive[0] -= taken
        negative[0] -= self.zeros - taken
        down, up = np.flatnonzero(negative)[::-1], np.flatnonzero(positive)
        lower = np.concatenate([-self._bound(down + 1), [0.0], self._bound(up)])
        upper = np.concatenate([-self._bound(down), [0.0], self._bound(up + 1)])
        counts = np.concatenate([negative[down], [self.zeros], positive[up]])
        low, high = float(self.low), float(self.high)
        return np.clip(lower, low, high), np.clip(upper, low, high), counts

    def _bound(self, keys: Array) -> Array:
        if len(self.buckets) == 1 << (32 - _FLOAT32_SHIFT):
            return (keys << _FLOAT32_SHIFT).astype(np.uint32).view(np.float32).astype(np.float64)
        return (keys << _FLOAT64_SHIFT).view(np.float64)

    def _histogram(self, lower: Array, upper: Array, before: Array, sample: Array) -> Histogram:
        edges = bin_edges(self.low, self.high)
        below = []
        for edge in edges[1:-1]:
            bucket = min(int(upper.searchsorted(edge)), len(upper) - 1)
            first, cut = sample.searchsorted([lower[bucket], edge])
            last = sample.searchsorted(upper[bucket], side="right")
            if edge <= lower[bucket]:
                share = 0.0
            elif last > first:
                share = (cut - first) / (last - first)
            else:
                share = (edge - lower[bucket]) / (upper[bucket] - lower[bucket])
            below.append(before[bucket] + round(share * (before[bucket + 1] - before[bucket])))
        return histogram_from(edges, np.array(below), self.moments.count)
