"""Round numbers along an axis."""

import math
import sys
from typing import NamedTuple

from inspector.core import words
from inspector.stats.result import BINS, Histogram

_SHORT_LABEL = 7


class Tick(NamedTuple):
    """`at` is in percent of the axis."""

    at: float
    label: str

    @property
    def anchor(self) -> str:
        """A label that would hang over an end of the axis begins or ends at its tick."""
        half_width = 1.4 * len(self.label)
        return "first" if self.at + 10 < half_width else "last" if 100 - self.at < half_width else ""


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def between(low: float, high: float, most: int = 7) -> list[Tick]:
    """Fewer where the labels are long, and the two ends where no round numbers can be told apart."""
    half = high / 2 - low / 2  # high - low can overflow.
    largest = max(abs(low), abs(high))
    if half <= max(largest * 1e-13, sys.float_info.min):
        return [Tick(50, words.number(low))] if low == high else [Tick(0, repr(low)), Tick(100, repr(high))]
    step = _round_step(half / most * 2)
    digits = max(math.floor(math.log10(largest)) - math.floor(math.log10(step)) + 1, 6)
    values = [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]
    ticks = [Tick(round((value / 2 - low / 2) / half * 100, 2), words.number(value, digits)) for value in values]
    if len(ticks) > 3 and max(len(tick.label) for tick in ticks) > _SHORT_LABEL:
        return ticks[:: 2 if len(ticks) < 6 else 3]
    return ticks


def of_values(histogram: Histogram) -> list[Tick]:
    low, high = histogram.edges[0], histogram.edges[-1]
    # With fewer bins the values are a few floats apart, and the bins of unequal widths.
    if len(histogram.counts) < BINS and low != high:
        return [Tick(0, repr(low)), Tick(100, repr(high))]
    return between(low, high)


def of_counts(histogram: Histogram, logarithmic: bool) -> list[Tick]:
    """On the scale of `plots.bars`."""
    tallest = max(histogram.counts)
    if logarithmic:
        powers = range(len(str(tallest)))
        counts = [10**power for power in powers[:: -(-len(powers) // 5)]]
    else:
        counts = list(range(0, tallest + 1, max(round(_round_step(tallest / 5)), 1)))
    scale = math.log1p if logarithmic else float
    return [
        Tick(round(100 * scale(count) / scale(tallest), 2), words.magnitude(count).replace(".0", ""))
        for count in counts
    ]
