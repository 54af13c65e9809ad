"""Exact statistics: from counted bit patterns, or from all the values."""

import math
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from inspector import dtypes
from inspector.dtypes import Array
from inspector.stats.moments import Moments
from inspector.stats.result import PERCENTILES, Stats, between, bin_edges, histogram_from, percentile_ranks


@dataclass(frozen=True)
class CodeTable:
    """Every bit pattern of a dtype: the finite ones in order of value, and those that are NaN or infinite."""

    finite: Array
    values: Array
    nan: Array
    inf: Array
    places: Array
    """For each pattern its place in `finite`, or -1."""


@cache
def code_table(numpy: np.dtype[Any]) -> CodeTable:
    values = dtypes.to_real(np.arange(256**numpy.itemsize, dtype=f"u{numpy.itemsize}").view(numpy))
    finite = np.flatnonzero(np.isfinite(values))
    finite = finite[np.argsort(values[finite], kind="stable")]
    places = np.full(len(values), -1, np.int32)
    places[finite] = np.arange(len(finite))
    return CodeTable(finite, values[finite], np.flatnonzero(np.isnan(values)), np.flatnonzero(np.isinf(values)), places)


def kernels_loaded() -> bool:
    """Once the compiler's half second is paid, as on a server, the compiled loops win at any size."""
    return "inspector.stats.kernels" in sys.modules


def count_codes(flat: Array, compiled: bool) -> Array:
    """How often each bit pattern occurs in contiguous values of one or two bytes."""
    codes = flat.view(f"u{flat.itemsize}")
    if not (compiled or kernels_loaded()) or flat.nbytes < 1 << 16 or not flat.flags.aligned:
        return np.bincount(codes, minlength=256**flat.itemsize)
    from inspector.stats import kernels

    # Bytes are counted in pairs too: half the increments, and a run of equal values stalls less.
    bulk = len(codes) - len(codes) % 8
    counts: Array = np.zeros(1 << 16, np.uint32)
    kernels.count_pairs(codes[:bulk].view(np.uint64), counts)
    if flat.itemsize == 1:
        pairs = counts.reshape(256, 256)
        counts = pairs.sum(axis=0, dtype=np.uint32) + pairs.sum(axis=1, dtype=np.uint32)
    for code in codes[bulk:]:
        counts[code] += 1
    return counts


def added(counts: Array, more: Array, total: int) -> Array:
    """In place, and in 32 bits for as long as `total` fits them."""
    counts = counts.astype(np.int64, copy=False) if total >= 1 << 32 else counts
    np.add(counts, more, out=counts, casting="unsafe")
    return counts


@dataclass
class CodeCounts:
    """A dtype of 16 bits or fewer has at most 65,536 values, so their counts say everything."""

    numpy: np.dtype[Any]
    counts: Array
    total: int

    @property
    def nan(self) -> int:
        return int(self.counts[code_table(self.numpy).nan].sum())

    @property
    def inf(self) -> int:
        return int(self.counts[code_table(self.numpy).inf].sum())

    def merge(self, other: "CodeCounts") -> None:
        self.total += other.total
        self.counts = added(self.counts, other.counts, self.total)

    def stats(self) -> Stats:
        table = code_table(self.numpy)
        # Few of the patterns occur, so sorting those is quicker than gathering all in order.
        places = table.places[(self.counts != 0).nonzero()[0]]
        used = np.sort(places[places >= 0])
        return _describe(table.values[used], self.counts[table.finite[used]].astype(np.int64), self.nan, self.inf)


@dataclass
class KeptValues:
    """The finite values themselves, for tensors small enough to sort."""

    parts: list[Array]
    nan: int
    inf: int

    @classmethod
    def of(cls, flat: Array) -> "KeptValues":
        finite, nan, inf = finite_part(dtypes.to_real(flat))
        return cls([finite], nan, inf)

    def merge(self, other: "KeptValues") -> None:
        self.parts += other.parts
        self.nan += other.nan
        self.inf += other.inf

    def stats(self) -> Stats:
        values = np.concatenate(self.parts)
        values.sort()
        return _describe(values, None, self.nan, self.inf)


def finite_part(values: Array) -> tuple[Array, int, int]:
    """The finite values, and how many NaN and infinite ones were left out."""
    if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
        return values, 0, 0
    kept, nan = values[finite], int(np.count_nonzero(np.isnan(values)))
    return kept, nan, len(values) - len(kept) - nan


def _describe(values: Array, weights: Array | None, nan: int, inf: int) -> Stats:
    """From sorted finite values, each of which occurs `weights` times."""
    if not len(values):
        return Stats(nan + inf, nan=nan, inf=inf, l2=None if nan + inf else 0.0)
    before = None if weights is None else np.concatenate([[0], np.cumsum(weights)])

    def count_before(places: Any) -> Any:
        return places if before is None else before[places]

    moments = Moments.of(values, weights)
    count, low, high = moments.count, values[0].item(), values[-1].item()
    zero = values.dtype.type(0)
    zeros = int(count_before(values.searchsorted(zero, side="right")) - count_before(values.searchsorted(zero)))
    wanted = [percentile_ranks(percent, count) for percent in PERCENTILES]
    ranks = np.array([each[:2] for each in wanted])
    neighbours = (
        values[ranks if before is None else before.searchsorted(ranks, side="right") - 1].astype(float).tolist()
    )
    percentiles = {
        str(percent): between(lower, upper, share)
        for percent, (lower, upper), (_, _, share) in zip(PERCENTILES, neighbours, wanted, strict=True)
    }
    edges = bin_edges(low, high)
    return Stats(
        count=count + nan + inf,
        min=low,
        max=high,
        mean=moments.mean,
        std=moments.std,
        nan=nan,
        inf=inf,
        zeros=zeros,
        unique=1 + int(np.count_nonzero(values[1:] != values[:-1])),
        sparsity=zeros / count,
        l2=moments.l2,
        percentiles=percentiles,
        histogram=histogram_from(edges, count_before(values.searchsorted(_at_least(edges[1:-1], values))), count),
    )


def _at_least(edges: Array, values: Array) -> Array:
    """Float32 edges that split float32 values as the float64 ones do, sparing NumPy a float64 copy of the values."""
    if values.dtype != np.float32:
        return edges
    rounded = edges.astype(np.float32)
    return np.where(rounded < edges, np.nextafter(rounded, np.float32(math.inf)), rounded)
