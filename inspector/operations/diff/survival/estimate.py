"""How much of a change is carried, how far rounding may have moved that figure, and what it comes to in a word."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from inspector.operations.diff.survival.projection import Projection
from inspector.operations.diff.survival.result import Carried

TOLERANCE = 0.1
"""A share this near to one is all of it."""
_FALSE_ALARMS = 1e-3
"""A loose bound: the normal tail is some five times thinner."""
_SHRINKAGE_MARGIN = 1.5


@dataclass(frozen=True)
class Term:
    """One tensor's sums, which stand for `weight` times as many values if they are a sample.

    `false_change` is the squared rounding error that a quantised A or base puts into A's change, and `own_rounding`
    that of A's own float type, which a B made from the unrounded fine-tune does not share.
    """

    sums: Projection
    weight: float = 1.0
    false_change: float = 0.0
    own_rounding: float = 0.0
    is_b_quantised: bool = False

    @property
    def noise(self) -> float:
        """The squared part of B's gap that does not lie along the change."""
        return max(self.sums.gg - self.sums.cg**2 / self.sums.cc, 0.0)

    @property
    def variance(self) -> float:
        """Of ⟨noise, change⟩. Rounding is coarser where values are large, so each is also weighed by its own noise."""
        sums, slope = self.sums, self.sums.cg / self.sums.cc
        weighed = sums.ccgg - 2 * slope * sums.cccg + slope**2 * sums.cccc
        return max(weighed, self.noise * sums.cc / max(sums.count - 1, 1))

    @property
    def shrinkage(self) -> float:
        """A quantiser also pulls weights towards zero, by up to its squared relative error."""
        return _SHRINKAGE_MARGIN * self.noise / max(self.sums.ww, self.sums.cc, self.noise)


@dataclass(frozen=True)
class Estimate:
    """The true share lies within `margin` of `share`. `after_rounding` is what the base's float type can hold."""

    share: float
    margin: float
    carried: Carried
    after_rounding: float

    @property
    def is_fault(self) -> bool:
        """A sound merge cannot have come to this."""
        return self.carried not in ("all", "undecided") and not self.was_rounded_away

    @property
    def was_rounded_away(self) -> bool:
        is_lost = self.carried in ("none", "part") and self.after_rounding < 1 - TOLERANCE / 2
        return is_lost and abs(self.share - self.after_rounding) <= self.margin + TOLERANCE / 2


def estimate(terms: Sequence[Term], among: int = 1) -> Estimate:
    """`terms` have a change. The more estimates this is `among`, the wider its margin, so that none errs by chance."""
    size = sum(term.weight * term.sums.cc for term in terms)

    def part(values: Sequence[float]) -> float:
        return sum(term.weight * value for term, value in zip(terms, values, strict=True)) / size

    share = 1 + part([term.sums.cg for term in terms])
    deviation = math.sqrt(sum(term.weight**2 * term.variance for term in terms)) / size
    # Shrinking counts as change wherever the change follows the base, as weight decay, DoRA and IA3 do.
    bias = abs(part([term.shrinkage * (term.sums.wc + term.sums.cc) for term in terms]))
    # A copy of A, or of the base, is that whatever their difference consists of.
    is_copy = not any(term.sums.gg for term in terms) or not any(term.sums.moved_in_b for term in terms)
    doubt = 0.0 if is_copy else part([min(term.false_change, term.sums.cc) for term in terms])
    margin = math.sqrt(2 * math.log(among / _FALSE_ALARMS)) * deviation + bias + doubt
    # A value that was rounded to its neighbour had come at least half of the way.
    slack = min(part([term.own_rounding for term in terms]), 0.5 - TOLERANCE)
    after_rounding = 1 + part([term.sums.rounded_away for term in terms])
    return Estimate(share, margin, _in_a_word(share, margin, slack), after_rounding)


def _in_a_word(share: float, margin: float, slack: float) -> Carried:
    reach = margin + TOLERANCE
    if not math.isfinite(share + margin):
        return "undecided"
    if abs(share - 1) <= reach:
        return "all" if abs(share - 1) + margin < 0.5 else "undecided"
    if 1 - reach - slack <= share < 1:
        return "undecided"
    if abs(share) <= reach:
        return "none"
    if abs(share - 2) <= reach + TOLERANCE:
        return "twice"
    if share < 0:
        return "opposite"
    return "part" if share < 1 else "more"
