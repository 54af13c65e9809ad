"""The statistics of a tensor."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inspector.core import words
from inspector.core.displayed import Displayed
from inspector.core.dtypes import Array
from inspector.core.manifest import Shape

PERCENTILES = (1, 25, 50, 75, 99)
BINS = 64
_BIN_SHARES = np.arange(BINS + 1) / BINS
_SURELY_APART = 1e-12
"""Over a range this wide beside its ends, rounding cannot make two edges equal."""


@dataclass(frozen=True)
class Histogram:
    """Bin i covers `edges[i]` up to `edges[i + 1]`; only the last bin includes its upper edge.

    Both are compact arrays, because a scan keeps 100,000 histograms.
    """

    edges: Sequence[float]
    counts: Sequence[int]


@dataclass(frozen=True)
class Stats(Displayed):
    """All but the counts are over finite values. `approximate` names the fields that are not exact.

    `nan_at` and `inf_at` hold the first few indices, in the coordinates of the full tensor.
    """

    count: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    unique: int | None = 0
    sparsity: float | None = None
    l2: float | None = None
    percentiles: Mapping[str, float | None] = field(default_factory=lambda: dict.fromkeys(map(str, PERCENTILES)))
    histogram: Histogram | None = None
    approximate: tuple[str, ...] = ()
    nan_at: tuple[Shape, ...] = ()
    inf_at: tuple[Shape, ...] = ()
    kurtosis: float | None = None
    """Pearson's, which is 3 for a normal distribution. None if all values are equal."""

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Stats":
        histogram = fields["histogram"]
        restored: dict[str, Any] = {
            "histogram": histogram and Histogram(array("d", histogram["edges"]), array("q", histogram["counts"])),
            "approximate": tuple(fields["approximate"]),
            "nan_at": tuple(map(tuple, fields["nan_at"])),
            "inf_at": tuple(map(tuple, fields["inf_at"])),
        }
        return cls(**{**fields, **restored})

    @property
    def finite(self) -> int:
        return self.count - self.nan - self.inf

    @property
    def largest(self) -> float | None:
        """The largest finite magnitude."""
        return None if self.min is None or self.max is None else max(abs(self.min), abs(self.max))

    def __repr__(self) -> str:
        shown = ("count", "min", "max", "mean", "std", "nan", "inf", "zeros", "unique", "l2")
        return "Stats(" + ", ".join(f"{name}={words.number(getattr(self, name))}" for name in shown) + ")"


def bin_edges(low: float, high: float) -> Array:
    if float(low) == float(high):
        return np.array([low, high], np.float64)
    # In halves, because high - low can overflow.
    half_width = high / 2 - low / 2
    edges = 2 * np.minimum(low / 2 + _BIN_SHARES * half_width, high / 2)
    edges[0], edges[-1] = low, high
    if half_width > _SURELY_APART * max(-low, high, _SURELY_APART) or (edges[1:] > edges[:-1]).all():
        return edges
    return np.unique(edges.clip(float(low), float(high)))


def histogram_from(edges: Array, below_inner_edges: Array, count: int) -> Histogram:
    below = np.empty(len(edges), np.int64)
    below[0], below[1:-1], below[-1] = 0, below_inner_edges, count
    return Histogram(array("d", edges.tobytes()), array("q", (below[1:] - below[:-1]).tobytes()))


def percentile_ranks(percent: int, count: int) -> tuple[int, int, float]:
    """The two ranks that NumPy interpolates between, and the share of the upper one."""
    rank, remainder = divmod(percent * (count - 1), 100)
    return rank, min(rank + 1, count - 1), remainder / 100


def between(lower: float, upper: float, share: float) -> float:
    return lower if lower == upper or not share else lower * (1 - share) + upper * share
