"""Streams the same windows of both sides of many pairs, with a bounded number of bytes in flight."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from inspector import budget, prefetch, windows
from inspector.compare import rounding
from inspector.compare.measure import Sums, measure
from inspector.compare.operand import Match
from inspector.errors import BudgetError, FormatError, LimitError, NotFoundError
from inspector.job import Job
from inspector.quant.usage import ScaleSquares
from inspector.windows import Window

_WORTH_COMPILING = 30_000_000
_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class _Step:
    number: int
    match: Match
    window: Window

    @property
    def is_whole(self) -> bool:
        return windows.count_of(self.window) == self.match.a.count

    @property
    def nbytes(self) -> int:
        return max(self.match.a.nbytes, self.match.b.nbytes) * windows.count_of(self.window) // self.match.a.count


def stream(plan: Sequence[tuple[Match, float]], job: Job, workers: int, among: int = 1) -> list[Sums | FormatError]:
    """For each match and the share of it to read, its sums, or why it cannot be read."""
    compiled = sum(match.a.count * share for match, share in plan) > _WORTH_COMPILING
    results: list[Sums | FormatError] = [Sums() for _ in plan]

    def compare(step: _Step) -> Sums | FormatError:
        match = step.match
        try:
            a = match.a.values.read(step.window, job)
            b = a if match.b.values is match.a.values else match.b.values.read(step.window, job)
        except BudgetError:
            return Sums()
        except (FormatError, NotFoundError, LimitError) as error:
            return FormatError(str(error))
        return measure(a, b, step.window, rounding.float_slack(match), compiled)

    def run(batch: list[_Step]) -> list[tuple[int, Sums | FormatError]]:
        operands = [
            each
            for step in batch
            for each in (step.match.a, step.match.b)
            if windows.count_of(step.window) == each.tensor.count
        ]
        with prefetch.held([operand.tensor for operand in operands]):
            return [(step.number, compare(step)) for step in batch]

    for done in job.map(
        run, prefetch.batches(_steps(plan, among), lambda step: prefetch.weight(step.nbytes, step.is_whole)), workers
    ):
        for number, sums in done:
            if isinstance(sums, FormatError):
                results[number] = sums
            elif isinstance(so_far := results[number], Sums):
                so_far.merge(sums)
    return results


Planned = tuple[int, Match, float]
Streamed = tuple[int, Sums | FormatError, list[ScaleSquares | None]]


def stream_numbered(plan: Sequence[Planned], job: Job, workers: int, among: int = 1) -> Iterator[Streamed]:
    """As `stream`, for a worker elsewhere: each result has its number, and what was seen of the scales."""
    results = stream([(match, share) for _, match, share in plan], job, workers, among)
    for (number, match, _), result in zip(plan, results, strict=True):
        yield number, result, [operand.counter.squares if operand.counter else None for operand in (match.a, match.b)]


def _steps(plan: Sequence[tuple[Match, float]], among: int) -> Iterator[_Step]:
    for number in sorted(range(len(plan)), key=lambda number: prefetch.place(plan[number][0].a.tensor)):
        match, share = plan[number]
        pace = match.a.values.pace()
        pace = replace(pace, chunk_values=min(pace.chunk_values, _CHUNK_VALUES))
        if match.a.count:
            planned = budget.sample(match.a.name, match.a.shape, pace, share, match.a.nbytes, among)
            yield from (_Step(number, match, window) for window in planned)
