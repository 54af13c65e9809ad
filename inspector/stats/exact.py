"""Exact statistics: from counted bit patterns, or from all the values."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from inspector.core import dtypes
from inspector.core.dtypes import Array
from inspector.core.native.loop import Loop, are_loaded
from inspector.stats import dealt
from inspector.stats.ordered import describe
from inspector.stats.result import Stats

_WORTH_HASHING = 1 << 19
_WORTH_DEALING = 1 << 16
_count_pairs, _add_margins, _in_use, _count_distinct = (
    Loop("inspector.stats.kernels", name) for name in ("count_pairs", "add_margins", "in_use", "count_distinct")
)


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
    nan, inf = np.flatnonzero(np.isnan(values)), np.flatnonzero(np.isinf(values))
    return CodeTable(finite.astype(np.uint16), values[finite], nan, inf, places)


def count_codes(flat: Array, compiled: bool) -> Array:
    """How often each bit pattern occurs in contiguous values of one or two bytes."""
    if not (compiled or are_loaded()) or flat.nbytes < 1 << 16 or not flat.flags.aligned:
        return np.bincount(flat.view(f"u{flat.itemsize}"), minlength=256**flat.itemsize)
    return _count_pieces([flat], flat.itemsize)


def _count_pieces(pieces: Iterable[Array], itemsize: int) -> Array:
    # Bytes are counted in pairs too: half the increments, and a run of equal values stalls less.
    counts: Array = np.zeros(1 << 16, np.uint32)
    left_over: list[int] = []
    for piece in pieces:
        if spare := len(piece) % 8:
            left_over += piece[-spare:].view(f"u{itemsize}").tolist()
        _count_pairs(piece[: len(piece) - spare].view(np.uint64), counts)
    if itemsize == 1:
        pairs, counts = counts.reshape(256, 256), np.zeros(256, np.uint32)
        _add_margins(pairs, counts)
    for code in left_over:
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
    nan: int
    inf: int

    @classmethod
    def of(cls, flat: Array, compiled: bool) -> "CodeCounts":
        return cls._from_counts(flat.dtype, count_codes(flat, compiled), flat.size)

    @classmethod
    def of_pieces(cls, pieces: Iterable[Array], numpy: np.dtype[Any], total: int) -> "CodeCounts":
        return cls._from_counts(numpy, _count_pieces(pieces, numpy.itemsize), total)

    @classmethod
    def _from_counts(cls, numpy: np.dtype[Any], counts: Array, total: int) -> "CodeCounts":
        table = code_table(numpy)
        nan, inf = counts.take(table.nan), counts.take(table.inf)
        return cls(numpy, counts, total, int(nan.sum()) if np.count_nonzero(nan) else 0, sum(inf.tolist()))

    def merge(self, other: "CodeCounts") -> None:
        self.total, self.nan, self.inf = self.total + other.total, self.nan + other.nan, self.inf + other.inf
        self.counts = added(self.counts, other.counts, self.total)

    def stats(self, compiled: bool) -> Stats:
        table = code_table(self.numpy)
        if compiled and table.values.dtype == np.float32:
            values, weights = np.empty_like(table.values), np.empty(len(table.values), np.int64)
            found = _in_use(self.counts, table.finite, table.values, values, weights)
            values, weights = values[:found], weights[:found]
        else:
            # Few of the patterns occur, so sorting those is quicker than gathering all in order.
            places = table.places[(self.counts != 0).nonzero()[0]]
            used = np.sort(places[places >= 0])
            values, weights = table.values[used], self.counts[table.finite[used]].astype(np.int64)
        return describe(values, weights, self.total, self.nan, self.inf, compiled)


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

    def stats(self, compiled: bool) -> Stats:
        count = sum(map(len, self.parts))
        total = count + self.nan + self.inf
        if compiled and self.parts[0].dtype == np.float32:
            parts = [np.require(part, requirements=["A", "C"]) for part in self.parts]
            if count >= _WORTH_HASHING and (counted := _few_distinct(parts)):
                return describe(*counted, total, self.nan, self.inf, compiled)
            if count >= _WORTH_DEALING and (stats := dealt.describe(parts, self.nan, self.inf)):
                return stats
        values = (
            np.concatenate(self.parts) if len(self.parts) > 1 else np.require(self.parts[0], requirements=["A", "W"])
        )
        values.sort()
        return describe(values, None, total, self.nan, self.inf, compiled)


def _few_distinct(parts: list[Array]) -> tuple[Array, Array] | None:
    """Sorted, with their counts. A quantised weight may have few, and counting those is the quickest way."""
    table = np.zeros((1 << 16, 2), np.uint32)
    distinct = 0
    for part in parts:
        if (distinct := _count_distinct(part.view(np.uint32), table, distinct)) < 0:
            return None
    used = np.flatnonzero(table[:, 1] != 0)
    values = table[:, 0][used].view(np.float32)
    order = values.argsort()
    return values[order], table[:, 1][used[order]].astype(np.int64)


def finite_part(values: Array) -> tuple[Array, int, int]:
    """The finite values, and how many NaN and infinite ones were left out."""
    if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
        return values, 0, 0
    kept, nan = values[finite], int(np.count_nonzero(np.isnan(values)))
    return kept, nan, len(values) - len(kept) - nan
