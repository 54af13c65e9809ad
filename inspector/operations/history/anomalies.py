"""From the signs of every rule to one finding for each rule and step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inspector.core import words
from inspector.core.findings import Finding
from inspector.operations.history import ends, growth, jumps, lost_gradients, lost_values, shares, stalls
from inspector.operations.history.course import Course, Sign
from inspector.operations.history.steps import Step

_REPLACEMENTS = (growth.STARTS_OVER, shares.RANK_OUT_OF_STEP, jumps.JUMPS_BACK, jumps.STRAY_STEP)
_PRECEDENCE = (
    lost_values.TURNS_NON_FINITE,
    *_REPLACEMENTS,
    growth.LEAVES_TREND,
    lost_values.TURNS_ZERO,
    growth.UPDATE_SURGE,
    stalls.STOPS_MOVING,
)
"""Where a tensor shows several signs at once, the first explains the rest."""


@dataclass(frozen=True)
class Anomaly:
    """`before` is the last step that was read before it."""

    step: Step
    before: Step | None
    finding: Finding

    @property
    def label(self) -> str:
        return self.step.label

    @property
    def tensor(self) -> str:
        return self.finding.tensor or ""

    @property
    def message(self) -> str:
        return self.finding.message


def find(course: Course, is_whole_model: bool) -> tuple[Anomaly, ...]:
    """In the order of the steps. Each rule names a tensor only at its onset."""
    if not course.weights:
        return ()
    placed = sum(not step.is_copy for step in course.steps)
    trend = course.up_to(placed)
    with np.errstate(all="ignore"):
        signs = [*lost_values.non_finite(course), *jumps.jumps(trend), *growth.departures(trend), *stalls.stalls(trend)]
        of_ranks = list(shares.departures(trend))
        explained = {sign.step for sign in of_ranks}
        signs += [*of_ranks, *(sign for sign in jumps.partial_jumps(trend) if sign.step not in explained)]
        signs += [*lost_gradients.signs(trend), *lost_values.erasures(course), *ends.departures(course, placed)]
        signs += lost_values.holes_in_the_first(trend)
        # A part of a model may well be frozen.
        signs += stalls.never_starts(trend) if is_whole_model else ()
    groups = defaultdict(list)
    for sign in _onsets(_without_returns(signs)):
        groups[sign.step, sign.rule].append(sign)
    return tuple(_anomaly(course, group) for group in groups.values())


def _without_returns(signs: list[Sign]) -> list[Sign]:
    """The way back from a stray step is no fault of the step that it leads to, nor a pace that the next must keep."""
    returns = {(sign.tensor, sign.step + 1) for sign in signs if sign.rule is jumps.STRAY_STEP or _is_first_hole(sign)}
    steps = {step for _, step in returns}
    return [
        sign
        for sign in signs
        if not (sign.step in steps and sign.rule in (jumps.JUMPS_BACK, growth.STARTS_OVER, growth.UPDATE_SURGE))
        if not (sign.step - 1 in steps and sign.rule is stalls.STOPS_MOVING)
        if not ((sign.tensor, sign.step) in returns and sign.rule is growth.LEAVES_TREND)
    ]


def _is_first_hole(sign: Sign) -> bool:
    return sign.rule is lost_values.TURNS_ZERO and not sign.step


def _onsets(signs: list[Sign]) -> Iterator[Sign]:
    seen: set[tuple[int, object]] = set()
    replaced = {sign.step for sign in signs if sign.rule in _REPLACEMENTS}
    for sign in sorted(signs, key=lambda each: (each.step, _PRECEDENCE.index(each.rule), -each.strength)):
        keys = {(sign.tensor, sign.step), (sign.tensor, sign.rule)}
        if seen.isdisjoint(keys) and not (sign.rule is growth.UPDATE_SURGE and sign.step in replaced):
            yield sign
        seen |= keys


def _anomaly(course: Course, signs: list[Sign]) -> Anomaly:
    lead, step = signs[0], course.steps[signs[0].step]
    name, *others = (course.weights[sign.tensor].name for sign in signs)
    more = f" The same in {words.plural(len(others), 'more tensor')}." if others else ""
    # A copy that the user named may be from any time later.
    is_doubtful = step.is_copy and not step.is_found and lead.rule is growth.LEAVES_TREND
    is_sampled = course.rows["coverage"][lead.tensor, lead.step] < 1 and lead.rule is not lost_values.TURNS_NON_FINITE
    fact = f"At {step.label}, {name} {lead.fact}.{more}" + (" A sample may mislead here." if is_sampled else "")
    finding = lead.rule.found(fact, name, others=others, severity="warning" if is_doubtful else None)
    return Anomaly(step, course.steps[lead.step - 1] if lead.step else None, finding)
