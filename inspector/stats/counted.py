"""Exact statistics of values that arrive already counted, as those of a quantised weight can."""

from dataclasses import dataclass

import numpy as np

from inspector.core.dtypes import Array
from inspector.stats.ordered import describe
from inspector.stats.result import Stats


@dataclass
class CountedValues:
    """Finite values, in any order and perhaps repeated, each with how often it occurs."""

    values: list[Array]
    counts: list[Array]
    nan: int
    inf: int

    @classmethod
    def of(cls, values: Array, counts: Array) -> "CountedValues":
        if (finite := np.isfinite(values)).all():
            return cls([values], [counts], 0, 0)
        nan, inf = (int(counts[mask].sum()) for mask in (np.isnan(values), np.isinf(values)))
        return cls([values[finite]], [counts[finite]], nan, inf)

    def merge(self, other: "CountedValues") -> None:
        self.values += other.values
        self.counts += other.counts
        self.nan += other.nan
        self.inf += other.inf

    def stats(self, compiled: bool) -> Stats:
        values, counts = np.concatenate(self.values), np.concatenate(self.counts, dtype=np.int64)
        order, total = values.argsort(), int(counts.sum()) + self.nan + self.inf
        return describe(values.take(order), counts.take(order), total, self.nan, self.inf, compiled)
