"""Where one side is AWQ, the changed pairs are measured again with its factors divided out."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from inspector.core import names
from inspector.core.findings import Rule
from inspector.core.job import Job
from inspector.engine.reducer import Planned
from inspector.engine.sweep import sweep
from inspector.errors import BudgetError, InspectorError
from inspector.operations.diff import awq_factors, rounding
from inspector.operations.diff.measure import Sums
from inspector.operations.diff.operand import Match, Operand
from inspector.operations.diff.result import Pair
from inspector.operations.diff.streaming import Differencer
from inspector.operations.diff.verdicts import pair_of

FOLDED_SCALES = Rule(
    "folded-scales",
    "note",
    "values",
    "AWQ's factors were divided out before comparing.",
    "AWQ rescales the model on purpose.",
)

NOTE = FOLDED_SCALES.found(
    "AWQ multiplies each layer's input columns by factors, and divides the norm or the rows before it by the same. "
    "That is no damage. Where such factors explain a difference, the pair counts as rounded."
)


def applies(matches: Sequence[Match], pairs: Sequence[Pair]) -> bool:
    in_a, in_b = any(_is_awq(match.a) for match in matches), any(_is_awq(match.b) for match in matches)
    return in_a != in_b and any(pair.verdict == "changed" for pair in pairs)


def _is_awq(operand: Operand) -> bool:
    return operand.tensor.weight is not None and operand.tensor.weight.encoding.method == "AWQ"


def unfold(matches: list[Match], pairs: list[Pair], sums: dict[int, Sums], job: Job, workers: int) -> None:
    """Changes all three in place, for each pair that the factors explain."""
    changed = [number for number, pair in enumerate(pairs) if pair.verdict == "changed"]
    by_layer = defaultdict(list)
    with suppress(BudgetError):
        for number in (number for number in changed if len(matches[number].a.shape) == 2):
            if folding := awq_factors.fit(matches[number], job):
                match, before = folding.undone(matches[number]), sums[number]
                after = _measured(match, pairs[number].coverage, job, workers)
                allowed = rounding.tolerance(match, min(before.aa, before.bb), before.count, before.squared_scales)
                if after.count and rounding.within(after, max(allowed, 0.01)):
                    matches[number], sums[number], pairs[number] = match, after, pair_of(match, "rounded", after)
                    by_layer[names.counters(match.a.name)[:1]].append(folding)
        for number in (number for number in changed if len(matches[number].a.shape) == 1):
            if awq_factors.explains_vector(matches[number], by_layer[names.counters(pairs[number].a)[:1]], job):
                pairs[number] = replace(pairs[number], verdict="rounded", transform=awq_factors.TRANSFORM)
                del sums[number]


def _measured(match: Match, share: float, job: Job, workers: int) -> Sums:
    compiled = Differencer.worth_compiling(match.count * share, 1)
    outcome = dict(sweep(Differencer, [Planned(0, match, share, 0)], job, workers, compiled)).get(0, Sums())
    if isinstance(outcome, InspectorError):
        raise outcome
    return outcome
