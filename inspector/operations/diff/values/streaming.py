"""Reads the same windows of both sides of a pair, and sums their differences."""

from dataclasses import dataclass, replace

from inspector.checkpoint.tensor import Tensor
from inspector.core.job import Job
from inspector.core.windows import Window
from inspector.engine import budget
from inspector.engine.reducer import Planned, Reducer
from inspector.engine.sweep import sweep
from inspector.errors import BudgetError, InspectorError
from inspector.models.family import PERMUTATION
from inspector.operations.diff.operand import Match, Operand
from inspector.operations.diff.values import rounding, steps, stray_spots
from inspector.operations.diff.values.measure import Sums, measure
from inspector.operations.diff.values.strays import Strays
from inspector.operations.diff.values.zeros import Zeros

_WORTH_COMPILING = 30_000_000
_CHUNK_VALUES = 1 << 20


@dataclass
class Examined:
    """The sums, and the counts by row and column that are dropped once a pair is finished."""

    sums: Sums
    strays: Strays | None = None
    zeros: Zeros | None = None

    def merge(self, other: "Examined") -> None:
        self.sums.merge(other.sums)
        if self.strays and other.strays:
            self.strays.merge(other.strays)
        if self.zeros and other.zeros:
            self.zeros.merge(other.zeros)
        self.strays, self.zeros = self.strays or other.strays, self.zeros or other.zeros


class Differencer(Reducer[Match, Examined, Sums]):
    result, label, noun = Sums, "Comparing {size} in {subjects}", "pair"

    def __init__(self, planned: Planned[Match], job: Job, among: int, compiled: bool) -> None:
        super().__init__(planned, job, among, compiled)
        a, b = self.subject.a, self.subject.b
        pace, a_bytes = a.values.pace(), a.nbytes
        pace = replace(pace, chunk_values=min(pace.chunk_values, _CHUNK_VALUES))
        self.nbytes = max(a_bytes, b.nbytes)
        self.windows = budget.sample(a.name, a.shape, pace, planned.share, a_bytes, among)
        self._by_steps = bool(a.shape) and rounding.changes_type(self.subject) and rounding.has_steps(self.subject)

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

    def examine(self, window: Window) -> Examined:
        match, slack = self.subject, rounding.float_slack(self.subject)
        read = steps.read if self._by_steps else _read_without_steps
        try:
            a = read(match.a, window, self.job)
            b = a if match.b.values is match.a.values else read(match.b, window, self.job)
        except BudgetError:
            return Examined(Sums())
        sums, rows_with_zeros = measure(a.values, b.values, window, slack, self.compiled)
        sums.a_scales, sums.b_scales = a.squared_step * sums.count, b.squared_step * sums.count
        found = Examined(sums)
        if a.steps is not None or b.steps is not None:
            found.strays = Strays.of(match, a, b, window, sums, slack[0], self.compiled)
        if b.steps is None and len(rows_with_zeros):
            found.zeros = Zeros.of(match.a.shape, a.values, b.values, window, rows_with_zeros)
        return found

    def finish(self, merged: Examined) -> Sums:
        sums = merged.sums
        if merged.zeros:
            sums.spots += tuple(merged.zeros.spots(sums))
        if merged.strays:
            is_a_copy = stray_spots.is_nearly_exact(sums)
            sums.excused = 0.0 if is_a_copy else stray_spots.excused_error(merged.strays, self.subject, sums)
            spots = stray_spots.of(merged.strays, self.subject, sums)
            sums.spots += tuple(spot._replace(calibration_explains=False) if is_a_copy else spot for spot in spots)
        return sums


def _read_without_steps(operand: Operand, window: Window, job: Job) -> steps.Reading:
    return steps.Reading(*operand.read(window, job))


def measured(match: Match, share: float, job: Job, workers: int) -> Sums:
    """One more pair, outside the comparison's own pass."""
    compiled = Differencer.worth_compiling(match.count * share, 1)
    outcome = dict(sweep(Differencer, [Planned(0, match, share, 0)], job, workers, compiled)).get(0, Sums())
    if isinstance(outcome, InspectorError):
        raise outcome
    return outcome
