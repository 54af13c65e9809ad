"""Every statistic of values that are sorted."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.native.loop import Loop
from inspector.stats.moments import Moments
from inspector.stats.result import PERCENTILES, Stats, between, bin_edges, histogram_from, percentile_ranks

_digest_in_one = Loop("inspector.stats.kernels", "digest")
_UNWEIGHTED = np.empty(0, np.int64)
_LABELS = tuple(map(str, PERCENTILES))

Digest = tuple[Moments, int, int, Array, Array]
"""The moments, the zeros, the distinct values, the values at some ranks, and how many lie below some edges."""


def describe(values: Array, weights: Array | None, total: int, nan: int, inf: int, compiled: bool) -> Stats:
    """Each of the finite `values` occurs `weights` times. With `nan` and `inf` they make `total`."""
    if not len(values):
        return Stats(total, nan=nan, inf=inf, l2=None if total else 0.0)
    digest = _compiled_digest if compiled and values.dtype == np.float32 else _digest
    bounds = values[0].item(), values[-1].item()
    return assemble(partial(digest, values, weights, total - nan - inf), bounds, total, nan, inf)


def assemble(
    digest: Callable[[Array, Array], Digest], bounds: tuple[Any, Any], total: int, nan: int, inf: int
) -> Stats:
    """`digest` is given the ranks and the edges."""
    count, (low, high) = total - nan - inf, bounds
    (ranks, shares), edges = _ranks_and_shares(count), bin_edges(low, high)
    moments, zeros, unique, at_ranks, below = digest(np.array(ranks), edges[1:-1])
    neighbours = at_ranks.tolist()
    return Stats(
        count=total,
        min=low,
        max=high,
        mean=moments.mean,
        std=moments.std,
        nan=nan,
        inf=inf,
        zeros=zeros,
        unique=unique,
        sparsity=zeros / count,
        l2=moments.l2,
        kurtosis=moments.kurtosis,
        percentiles=dict(zip(_LABELS, map(between, neighbours[::2], neighbours[1::2], shares), strict=True)),
        histogram=histogram_from(edges, below, count),
    )


@lru_cache(256)
def _ranks_and_shares(count: int) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Two ranks and a share for each percentile. The many tensors of a model come in a few sizes."""
    wanted = [percentile_ranks(percent, count) for percent in PERCENTILES]
    return tuple(rank for each in wanted for rank in each[:2]), tuple(each[2] for each in wanted)


def _digest(values: Array, weights: Array | None, count: int, ranks: Array, edges: Array) -> Digest:
    before = None if weights is None else np.concatenate([[0], np.cumsum(weights)])

    def count_before(places: Any) -> Any:
        return places if before is None else before[places]

    zero = values.dtype.type(0)
    return (
        Moments.of(values, weights),
        int(count_before(values.searchsorted(zero, side="right")) - count_before(values.searchsorted(zero))),
        1 + int(np.count_nonzero(values[1:] != values[:-1])),
        values[ranks if before is None else before.searchsorted(ranks, side="right") - 1].astype(float),
        count_before(values.searchsorted(at_least(edges, values))),
    )


def _compiled_digest(values: Array, weights: Array | None, count: int, ranks: Array, edges: Array) -> Digest:
    """One call in place of forty, which for a small tensor are most of its cost."""
    weights = _UNWEIGHTED if weights is None else weights
    before, sums, out = np.empty(len(weights) + 1, np.int64), np.empty(4), np.empty(len(ranks) + len(edges) + 1)
    unique = _digest_in_one(values, weights, before, ranks, np.ascontiguousarray(edges), sums, out)
    below = out[len(ranks) : -1].astype(np.int64)
    return Moments.from_sums(count, *sums.tolist()), int(out[-1]), unique, out[: len(ranks)], below


def at_least(edges: Array, values: Array) -> Array:
    """Float32 edges that split float32 values as the float64 ones do, sparing NumPy a float64 copy of the values."""
    if values.dtype != np.float32:
        return edges
    rounded = edges.astype(np.float32)
    return np.where(rounded < edges, np.nextafter(rounded, np.float32(math.inf)), rounded)
