"""Statistics for each row, column, head or expert of one tensor."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.core import words
from inspector.core.displayed import Displayed
from inspector.core.dtypes import Array
from inspector.operations.channels.division import Division, divide
from inspector.operations.channels.reducer import measure
from inspector.stats.lines import Lines
from inspector.stats.peaks import typical

FIGURES = ("l2", "max_abs", "mean", "std")


@dataclass(frozen=True)
class Outlier:
    """`index` is its place in the lists, and `where` a slice that shows it. Ratios are to the median of its kind."""

    index: int
    label: str
    where: str
    l2_ratio: float
    max_abs_ratio: float
    not_finite: int


@dataclass(frozen=True, eq=False, repr=False)
class Channels(Displayed):
    """An array of float64 for each figure, over finite values. NaN where there are too few of those."""

    name: str
    division: Division
    l2: Array
    max_abs: Array
    mean: Array
    std: Array
    not_finite: Array

    @classmethod
    def of(cls, tensor: Tensor, division: Division, lines: Lines) -> "Channels":
        finite, mean, spread, peak = division.gathered(lines)
        lengths = np.array([len(span) for _, span in division.heads] or [1]) * (tensor.count // len(lines.finite))
        with np.errstate(all="ignore"):
            l2 = np.sqrt(finite) * np.hypot(mean, spread)
            std = np.where(finite > 1, spread * np.sqrt(finite / (finite - 1)), np.nan)
        l2, peak, mean = (np.where(finite > 0, each, np.nan) for each in (l2, peak, mean))
        return cls(tensor.name, division, l2, peak, mean, std, (lengths - finite).astype(np.int64))

    @property
    def per(self) -> str:
        return self.division.per

    @property
    def labels(self) -> list[str]:
        return list(map(self.division.label, range(len(self))))

    def __len__(self) -> int:
        return len(self.l2)

    @cached_property
    def _ratios(self) -> Array:
        """Q, K and V differ in size by design, so each head is held against those of its own role."""
        roles = np.array([head.role for head, _ in self.division.heads])
        kinds = [roles == role for role in set(roles)] or [np.ones(len(self), bool)]
        ratios = np.empty((2, len(self)))
        for out, figure in zip(ratios, (self.l2, self.max_abs), strict=True):
            for kind in kinds:
                with np.errstate(over="ignore"):
                    out[kind] = figure[kind] / (typical(figure[kind]) or 1.0)
        return ratios

    def outliers(self, most: int = 8) -> list[Outlier]:
        """Those with NaN or Inf, and then those furthest above the median in norm or in largest magnitude."""
        return self._listed(np.lexsort((-self._ratios.max(axis=0), -self.not_finite))[:most])

    def weakest(self, most: int = 3) -> list[Outlier]:
        """Those furthest below the median in norm."""
        return self._listed(np.argsort(self._ratios[0], kind="stable")[:most])

    def _listed(self, numbers: Array) -> list[Outlier]:
        division, (l2, max_abs) = self.division, self._ratios
        return [
            Outlier(n, division.label(n), division.where(n), l2.item(n), max_abs.item(n), self.not_finite.item(n))
            for n in numbers.tolist()
        ]

    def __repr__(self) -> str:
        first = self.outliers(1)[0]
        ratios = f"norm {words.number(first.l2_ratio, 3)} ×, largest magnitude {words.number(first.max_abs_ratio, 3)} ×"
        why = f"{first.not_finite:,} NaN or Inf" if first.not_finite else f"{ratios} the median"
        return words.printable(f"<{words.plural(len(self), self.per)} of {self.name}; first is {first.label}: {why}>")


def channels(checkpoint: Checkpoint, tensor: Tensor, per: str) -> Channels:
    return of_each(checkpoint, tensor, [divide(checkpoint, tensor, per)])[0]


def of_each(checkpoint: Checkpoint, tensor: Tensor, divisions: list[Division]) -> list[Channels]:
    """All from one pass over the bytes."""
    sides = list(dict.fromkeys(division.axes for division in divisions))
    measured = dict(zip(sides, measure(checkpoint, tensor, *sides), strict=True))
    return [Channels.of(tensor, division, measured[division.axes]) for division in divisions]
