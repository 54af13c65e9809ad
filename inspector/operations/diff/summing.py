"""Which pairs are read, how much of each, and where: from the cache, by threads or on a cluster."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint, link_for
from inspector.checkpoint.tensor import Tensor
from inspector.core import words
from inspector.engine import budget, prefetch
from inspector.engine.cluster import spreading
from inspector.engine.resume import ResumeLog
from inspector.engine.sweep import Planned
from inspector.errors import FormatError
from inspector.models import anatomy
from inspector.models.family import PERMUTATION
from inspector.operations.diff.measure import Sums
from inspector.operations.diff.operand import Match
from inspector.operations.diff.streaming import stream, worth_compiling

_KEPT_FOR_DIAGNOSIS = 0.06


def sums_of(
    matches: Mapping[int, Match],
    sides: tuple[Checkpoint, Checkpoint],
    left: int | None,
    announce: Callable[[str], None] | None,
    scheduler: Any,
) -> dict[int, Sums | FormatError]:
    """For each match that the `left` bytes of a budget reach, its sums, or why it cannot be read."""
    job, link = sides[0].job, link_for(*sides)
    plan = sorted(_plan(matches, left, link.waits), key=lambda each: prefetch.place(each.subject.a.tensor))
    workers = link.workers_for(any(each.share < 1 for each in plan))
    work = partial(stream, workers=workers, among=len(plan), compiled=worth_compiling(plan))
    # A budget's estimate must not depend on what happens to be cached.
    topic = _topic(sides) if left is None else None
    results: dict[int, Sums | FormatError] = {}
    with ResumeLog(topic or "", sides[0].files.cache, job) as ledger:
        for number, match in matches.items() if topic else ():
            if cached := ledger.take(*_entry(match)):
                results[number] = Sums.from_bytes(cached)
        plan = [each for each in plan if each.number not in results]
        total = sum(each.cost for each in plan)
        label = f"Comparing {words.size(total)} in {words.plural(len(plan), 'pair')}"
        label += f"; {len(results):,} more are cached" if results else ""
        if announce:
            announce(label)
        with job.phase(label, total):
            for number, outcome in spreading.spread(work, plan, job, scheduler):
                if isinstance(outcome, Sums):
                    results[number] = outcome
                    if topic:
                        ledger.put(*_entry(matches[number]), outcome.to_bytes())
                else:
                    results[number] = FormatError(str(outcome))
    return results


def _plan(matches: Mapping[int, Match], left: int | None, remote: bool) -> list[Planned[Match]]:
    costs, shares = [match.nbytes for match in matches.values()], [1.0] * len(matches)
    if left is not None and sum(costs) + 128 * len(costs) > left:
        # A sample of permuted rows reads the rows between them too.
        costs = [
            match.nbytes + sum(each.nbytes for each in (match.a, match.b) if PERMUTATION in each.transforms)
            for match in matches.values()
        ]
        overheads = [budget.overhead(match.a.tensor) + budget.overhead(match.b.tensor) for match in matches.values()]
        shares = budget.shares(costs, overheads, int(left * (1 - _KEPT_FOR_DIAGNOSIS)), remote)
    return [
        Planned(number, match, share, round(cost * share))
        for (number, match), cost, share in zip(matches.items(), costs, shares, strict=True)
    ]


def _topic(sides: tuple[Checkpoint, Checkpoint]) -> str | None:
    """What every result depends on, through the transforms. None unless all of it is pinned."""
    files = [side.files.source.file(manifest.file) for side in sides for manifest in side.files.manifests]
    identities = [file.identity(sides[0].job) for file in files]
    return repr(("sums", identities, list(map(anatomy.settings, sides)))) if all(identities) else None


def _entry(match: Match) -> tuple[list[Tensor], object]:
    tensors = [match.a.tensor, match.b.tensor]
    return tensors, (match.a.name, match.recipe)
