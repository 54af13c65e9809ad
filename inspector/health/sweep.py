"""Streams the planned windows of many tensors past their profilers, with a bounded number of bytes in flight."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from inspector import budget, prefetch, windows
from inspector.errors import BudgetError, CancelledError, InspectorError, QuotaError
from inspector.health.profile import Piece, Profile, Profiler
from inspector.job import Job
from inspector.stats.result import Stats
from inspector.tensor import Tensor
from inspector.windows import Window

_WORTH_COMPILING = 300_000_000

Outcome = tuple[str, Profile | InspectorError | None]
"""A tensor's name with its profile, or why it has none. None means that the budget did not reach it."""


@dataclass(frozen=True)
class _Step:
    profiler: Profiler
    window: Window

    @property
    def nbytes(self) -> int:
        tensor = self.profiler.tensor
        return tensor.nbytes * windows.count_of(self.window) // tensor.count

    @property
    def is_all(self) -> bool:
        return len(self.profiler.planned) == 1


def sweep(plan: Sequence[tuple[Tensor, float]], job: Job, workers: int, remote: bool) -> Iterator[Outcome]:
    """`plan` pairs each tensor with the share of it to read, in the order of their bytes."""
    compiled = sum(tensor.count * share for tensor, share in plan) > _WORTH_COMPILING
    yield from ((tensor.name, Profile(Stats(0, l2=0.0))) for tensor, _ in plan if not tensor.count)
    steps = _steps((each for each in plan if each[0].count), compiled)
    batches = prefetch.batches(steps, lambda step: step.nbytes if remote else max(step.nbytes, 32 << 10))
    gathered: Piece | InspectorError | None = None
    seen = 0
    for results in job.map(_run, batches, workers):
        for step, result in results:
            seen += 1
            if isinstance(result, Profile):
                seen = 0
                yield step.profiler.tensor.name, result
                continue
            if isinstance(gathered, Piece) and isinstance(result, Piece):
                gathered.merge(result)
            elif not isinstance(gathered, InspectorError):
                gathered = result
            if seen == len(step.profiler.planned):
                done = step.profiler.finish(gathered) if isinstance(gathered, Piece) else gathered
                yield step.profiler.tensor.name, None if isinstance(done, BudgetError) else done
                gathered, seen = None, 0


def _steps(plan: Iterable[tuple[Tensor, float]], compiled: bool) -> Iterator[_Step]:
    for tensor, share in plan:
        planned = budget.sample(tensor.name, tensor.shape, tensor.values.pace(), share, tensor.nbytes)
        profiler = Profiler(tensor, planned, compiled)
        yield from (_Step(profiler, window) for window in planned)


def _run(batch: list[_Step]) -> list[tuple[_Step, Profile | Piece | InspectorError]]:
    def examine(step: _Step) -> Profile | Piece | InspectorError:
        try:
            piece = step.profiler.examine(step.window)
        except (CancelledError, QuotaError):
            raise
        except InspectorError as error:
            return error
        return step.profiler.finish(piece) if step.is_all else piece

    whole = [
        step.profiler.tensor for step in batch if step.is_all and step.profiler.count == step.profiler.tensor.count
    ]
    with prefetch.held(whole):
        return [(step, examine(step)) for step in batch]
