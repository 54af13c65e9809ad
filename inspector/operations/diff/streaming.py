"""Reads the same windows of both sides of a pair, and sums their differences."""

from dataclasses import replace

from inspector.checkpoint.tensor import Tensor
from inspector.core.job import Job
from inspector.core.windows import Window
from inspector.engine import budget
from inspector.engine.reducer import Planned, Reducer
from inspector.errors import BudgetError
from inspector.models.family import PERMUTATION
from inspector.operations.diff import rounding
from inspector.operations.diff.measure import Sums, measure
from inspector.operations.diff.operand import Match

_WORTH_COMPILING = 30_000_000
_CHUNK_VALUES = 1 << 20


class Differencer(Reducer[Match, Sums, Sums]):
    result, label, noun = Sums, "Comparing {size} in {subjects}", "pair"

    def __init__(self, planned: Planned[Match], job: Job, among: int, compiled: bool) -> None:
        super().__init__(planned, job, among, compiled)
        a, b = self.subject.a, self.subject.b
        pace, a_bytes = a.values.pace(), a.nbytes
        pace = replace(pace, chunk_values=min(pace.chunk_values, _CHUNK_VALUES))
        self.nbytes = max(a_bytes, b.nbytes)
        self.windows = budget.sample(a.name, a.shape, pace, planned.share, a_bytes, among)

    @staticmethod
    def tensors_of(subject: Match) -> tuple[Tensor, ...]:
        return subject.tensors

    @staticmethod
    def sampling_cost(subject: Match, nbytes: int) -> int:
        """A sample of permuted rows reads the rows between them too."""
        return nbytes + sum(each.nbytes for each in (subject.a, subject.b) if PERMUTATION in each.transforms)

    @staticmethod
    def worth_compiling(values: float, subjects: int) -> bool:
        return values > _WORTH_COMPILING

    def examine(self, window: Window) -> Sums:
        match = self.subject
        try:
            a, a_scale = match.a.read(window, self.job)
            b, b_scale = (a, a_scale) if match.b.values is match.a.values else match.b.read(window, self.job)
        except BudgetError:
            return Sums()
        sums = measure(a, b, window, rounding.float_slack(match), self.compiled)
        sums.a_scales, sums.b_scales = a_scale * sums.count, b_scale * sums.count
        return sums

    def finish(self, merged: Sums) -> Sums:
        return merged
