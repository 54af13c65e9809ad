"""Mean, spread and kurtosis in float64 that merge, and neither overflow nor underflow."""

import math
from dataclasses import dataclass, replace

import numpy as np

from inspector.core.dtypes import Array

_BLOCK = 1 << 16


@dataclass(frozen=True)
class Moments:
    """`spread` is the root mean square deviation: unlike a sum of squares, it fits whenever the values do.

    `third` and `fourth` are the mean powers of the deviations in units of `spread`, and so always fit.
    """

    count: int = 0
    mean: float = 0.0
    spread: float = 0.0
    third: float = 0.0
    fourth: float = 0.0

    @classmethod
    def from_sums(cls, count: int, mean: float, squares: float, cubes: float, fourths: float) -> "Moments":
        """From the summed powers of the deviations from `mean`."""
        if not (variance := squares / count):
            return cls(count, mean)
        spread = math.sqrt(variance)
        return cls(count, mean, spread, cubes / squares / spread, fourths / squares / variance)

    @classmethod
    def of(cls, values: Array, weights: Array | None = None) -> "Moments":
        """Of finite values, each taken `weights` times."""
        total = cls()
        for start in range(0, len(values), _BLOCK):
            block = slice(start, start + _BLOCK)
            total += cls._of_block(values[block].astype(np.float64), None if weights is None else weights[block])
        return total

    @classmethod
    def _of_block(cls, values: Array, weights: Array | None) -> "Moments":
        low, high = float(values.min()), float(values.max())
        count = len(values) if weights is None else int(weights.sum())
        if low == high:
            return cls(count, low, 0.0)
        # Scaling by a power of two is exact.
        exponent = math.frexp(max(-low, high))[1] - 1
        if abs(exponent) < 150:
            exponent = 0
        else:
            values = np.ldexp(values, -exponent)
        mean = float((values if weights is None else values * weights).sum()) / count
        values -= mean
        squares = values * values
        weighted = squares if weights is None else squares * weights
        cubes, fourths = (float(np.einsum("i,i", weighted, powers)) for powers in (values, squares))
        scaled = cls.from_sums(count, mean, float(weighted.sum()), cubes, fourths)
        if not exponent:
            return scaled
        return replace(scaled, mean=mean * 2.0**exponent, spread=scaled.spread * 2.0**exponent)

    def __add__(self, other: "Moments") -> "Moments":
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        mine, theirs = self.count / count, other.count / count
        half_step = other.mean / 2 - self.mean / 2
        between = 2 * math.sqrt(mine * theirs) * half_step
        spread = math.hypot(math.sqrt(mine) * self.spread, math.sqrt(theirs) * other.spread, between)
        step = half_step / spread * 2 if spread else 0.0
        third = fourth = 0.0
        for part, share, offset in ((self, mine, -theirs * step), (other, theirs, mine * step)):
            size = part.spread / spread if spread else 0.0
            cubes = part.third * size**3
            third += share * (cubes + 3 * offset * size**2 + offset**3)
            fourth += share * (part.fourth * size**4 + 4 * offset * cubes + 6 * (offset * size) ** 2 + offset**4)
        return Moments(count, self.mean + half_step * theirs + half_step * theirs, spread, third, fourth)

    @property
    def kurtosis(self) -> float | None:
        """Pearson's, which is 3 for a normal distribution."""
        return self.fourth if self.spread else None

    @property
    def std(self) -> float | None:
        return self.spread * math.sqrt(self.count / (self.count - 1)) if self.count > 1 else None

    @property
    def l2(self) -> float:
        return math.sqrt(self.count) * math.hypot(self.mean, self.spread)
