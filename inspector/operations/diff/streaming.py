"""Reads the same windows of both sides of many pairs, and sums their differences."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from inspector.core.job import Job
from inspector.core.windows import Window
from inspector.engine import budget
from inspector.engine.sweep import Planned, Reading, sweep
from inspector.errors import BudgetError, InspectorError
from inspector.operations.diff import rounding
from inspector.operations.diff.measure import Sums, measure
from inspector.operations.diff.operand import Match

_WORTH_COMPILING = 30_000_000
_CHUNK_VALUES = 1 << 20


def worth_compiling(plan: Sequence[Planned[Match]]) -> bool:
    """Ask once for the whole job: the compiled loop adds in another order, which shows in the last digits."""
    return sum(each.subject.a.count * each.share for each in plan) > _WORTH_COMPILING


def stream(
    plan: Sequence[Planned[Match]], job: Job, workers: int, among: int = 1, compiled: bool = False
) -> Iterator[tuple[int, Sums | InspectorError]]:
    """`plan` may be a part of the whole comparison, which has `among` pairs."""
    yield from ((each.number, Sums()) for each in plan if not each.subject.a.count)
    yield from sweep((_Summing(each, job, among, compiled) for each in plan if each.subject.a.count), job, workers)


class _Summing(Reading[Sums, Sums]):
    def __init__(self, planned: Planned[Match], job: Job, among: int, compiled: bool) -> None:
        self.number, self._match, self._job, self._compiled = planned.number, planned.subject, job, compiled
        a, b = self._match.a, self._match.b
        self.tensors, self.count, self.nbytes = self._match.tensors, a.count, max(a.nbytes, b.nbytes)
        pace = a.values.pace()
        pace = replace(pace, chunk_values=min(pace.chunk_values, _CHUNK_VALUES))
        self.planned = budget.sample(a.name, a.shape, pace, planned.share, a.nbytes, among)

    def examine(self, window: Window) -> Sums:
        match = self._match
        try:
            a = match.a.read(window, self._job)
            b = a if match.b.values is match.a.values else match.b.read(window, self._job)
        except BudgetError:
            return Sums()
        sums = measure(a[0], b[0], window, rounding.float_slack(match), self._compiled)
        sums.a_scales, sums.b_scales = a[1] * sums.count, b[1] * sums.count
        return sums

    def finish(self, piece: Sums) -> Sums:
        return piece
