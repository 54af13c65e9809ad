"""A quantised model that was made from other weights, such as a fine-tune's, has stray values without being damaged."""

import math
from dataclasses import replace

from inspector.core.findings import Finding, Rule
from inspector.operations.diff.values import rounding
from inspector.operations.diff.values.judgements import Judgements
from inspector.operations.diff.values.measure import Sums
from inspector.operations.diff.values.places import DAMAGED, ZEROED

OTHER_ORIGIN = Rule(
    "other-origin",
    "warning",
    "values",
    "Most quantised pairs differ all over by more than rounding.",
    "One side was not made from the other. Damage that is no larger than their difference cannot be seen.",
    "The quantised one probably comes from a fine-tune or another version. Compare it with that model.",
)

_ENOUGH_TO_TELL = 7


def findings(judged: Judgements) -> list[Finding]:
    """Withdraws the blame from pairs whose stray values are no further off than those of the changed pairs."""
    quantised = [number for number in judged.sums if rounding.has_steps(judged.matches[number])]
    changed = [judged.sums[number] for number in quantised if judged.pairs[number].verdict == "changed"]
    if len(quantised) < _ENOUGH_TO_TELL or 2 * len(changed) <= len(quantised):
        return []
    widest, largest_error = max(map(_widest, changed)), max(sums.rel_error for sums in changed)
    for number in quantised:
        pair, sums = judged.pairs[number], judged.sums[number]
        is_plainly_zeroed = any(spot.zeroed and not spot.calibration_explains for spot in sums.spots)
        has_only_strays = pair.cause in (DAMAGED.code, ZEROED.code) and sums.spots and not is_plainly_zeroed
        if has_only_strays and _widest(sums) <= widest and sums.rel_error <= largest_error:
            judged.settle(number, replace(pair, verdict="changed", cause=None, region=None))
    count = sum(judged.pairs[number].verdict == "changed" for number in quantised)
    return [
        OTHER_ORIGIN.found(f"{count:,} of {len(quantised):,} quantised pairs differ all over by more than rounding.")
    ]


def _widest(sums: Sums) -> float:
    """The largest difference, in units of a usual weight."""
    return sums.max_abs / math.sqrt(sums.aa / sums.count) if sums.aa else 0.0
