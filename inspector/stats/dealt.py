"""Exact statistics of float32 values in half the time that sorting them takes.

The values are dealt into piles by their top 16 bits. A rank or an edge then lies in one short pile, and the others stay
unsorted.
"""

from collections.abc import Sequence

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.native.loop import Loop
from inspector.stats import ordered
from inspector.stats.bucketing import bucketed
from inspector.stats.result import Stats

_lay_out, _deal, _count_distinct, _keys_at, _count_below = (
    Loop("inspector.stats.dealing_kernels", name)
    for name in ("lay_out", "deal", "count_distinct", "keys_at", "count_below")
)
_LARGEST_PILE = 1 / 4
_SIGN = np.uint32(1 << 31)
_AROUND_ZERO = np.array([_SIGN - 1, _SIGN, _SIGN + 1], np.uint32)
"""The keys of -0, of +0, and of the next value."""


def describe(parts: Sequence[Array], nan: int, inf: int) -> Stats | None:
    """Of flat parts that are all finite. None if so many are alike that sorting them is quicker."""
    found = bucketed(parts)
    if not found or found.buckets.max() > found.moments.count * _LARGEST_PILE:
        return None
    starts, lows = np.empty((1 << 16) + 1, np.int64), np.empty(found.moments.count, np.uint16)
    _lay_out(found.buckets, starts)
    for values in parts:
        _deal(values.view(np.int32), found.buckets, lows)

    def digest(ranks: Array, edges: Array) -> ordered.Digest:
        at_ranks, below = np.empty(len(ranks), np.uint32), np.empty(len(edges) + len(_AROUND_ZERO), np.int64)
        _keys_at(lows, starts, starts.searchsorted(ranks, side="right") - 1, ranks, np.empty(256, np.int64), at_ranks)
        _count_below(lows, starts, np.concatenate([_keys(ordered.at_least(edges, parts[0])), _AROUND_ZERO]), below)
        has_both_zeros = bool(below[-3] < below[-2] < below[-1])
        unique = _count_distinct(lows, starts, np.zeros(1 << 16, np.uint8)) - has_both_zeros
        return found.moments, found.zeros, unique, _values(at_ranks).astype(float), below[: len(edges)]

    return ordered.assemble(digest, (found.low, found.high), len(lows) + nan + inf, nan, inf)


def _keys(values: Array) -> Array:
    """A zero gets the lower of its two, so that neither counts as below it."""
    bits = values.view(np.uint32)
    return np.where(values > 0, bits | _SIGN, ~(bits | _SIGN))


def _values(keys: Array) -> Array:
    return np.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(np.float32)
