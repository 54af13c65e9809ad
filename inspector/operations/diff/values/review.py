"""What shows only when all pairs are seen together."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from inspector.core.findings import Finding
from inspector.core.job import Job
from inspector.models import anatomy
from inspector.models.training import training_state
from inspector.operations.diff.operand import Match
from inspector.operations.diff.result import Pair
from inspector.operations.diff.values import awq_rescaling, awq_roles, calibration, detours, extent, other_origin, swaps
from inspector.operations.diff.values.judgements import Judgements
from inspector.operations.diff.values.measure import Sums, ratio

_LARGEST_USUAL_WEIGHT = 1e3


def review(
    matches: list[Match],
    pairs: list[Pair],
    sums: dict[int, Sums],
    found: dict[int, Finding],
    job: Job,
    workers: int,
    config: Mapping[str, Any],
) -> list[Finding]:
    """All findings about values. `found` has each pair's own; the first four arguments are revised in place."""
    judged = Judgements(matches, pairs, sums, found, job, workers)
    detours.find(judged)
    notes = awq_rescaling.unfold(judged, awq_roles.head_counts(config))
    swaps.find(judged)
    notes += calibration.withdraw_excuses(judged)
    notes += other_origin.findings(judged)
    return [*found.values(), *notes, *extent.findings(judged)]


def overall_error(pairs: Sequence[Pair], sums: Mapping[int, Sums]) -> float | None:
    """A sampled pair stands for all of itself. One with a value that is finite on one side only is wholly wrong."""
    measured = [(pairs[number], each) for number, each in sums.items() if each.count]
    if not measured:
        return 0.0 if pairs and all(pair.verdict == "identical" for pair in pairs) else None
    sizes = [(each.count / pair.coverage, each.unlike) for pair, each in measured]
    lost = sum(size for size, unlike in sizes if unlike) / sum(size for size, _ in sizes)
    measured = [(pair, each) for pair, each in measured if not each.unlike]
    error = _pooled([(pair, each) for pair, each in measured if not _would_drown_the_weights(pair, each)])
    # Where only such tensors differ, zero would say that nothing does.
    error = error or _pooled([(pair, each) for pair, each in measured if each.dd])
    return math.hypot(error, math.sqrt(lost))


def _pooled(measured: Sequence[tuple[Pair, Sums]]) -> float:
    errors = sum(each.dd / pair.coverage for pair, each in measured)
    return ratio(errors, sum(each.aa / pair.coverage for pair, each in measured))


def _would_drown_the_weights(pair: Pair, sums: Sums) -> bool:
    """Masks, positions, counters and an optimiser's state."""
    is_huge = not sums.aa / sums.count < _LARGEST_USUAL_WEIGHT**2
    return is_huge or training_state.is_state(pair.a) or (not sums.dd and anatomy.is_buffer(pair.a))
