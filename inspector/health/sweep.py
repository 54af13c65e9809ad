"""Streams the planned windows of many tensors past their profilers, with a bounded number of bytes in flight."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from inspector import budget, prefetch, windows
from inspector.errors import BudgetError, CancelledError, InspectorError, QuotaError
from inspector.health.profile import Piece, Profile, Profiler
from inspector.job import Job
from inspector.stats.result import Stats
from inspector.tensor import Tensor
from inspector.windows import Window

_WORTH_COMPILING = 200_000_000
_MANY = 16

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

    @property
    def is_whole(self) -> bool:
        return self.is_all and self.profiler.count == self.profiler.tensor.count


def sweep(plan: Sequence[tuple[Tensor, float]], job: Job, workers: int, among: int) -> Iterator[Outcome]:
    """`plan` pairs each tensor with the share of it to read, in the order of their bytes.

    It may be a part of the whole scan, which has `among` tensors.
    """
    compiled = sum(tensor.count * share for tensor, share in plan) > _WORTH_COMPILING
    yield from ((tensor.name, Profile(Stats(0, l2=0.0))) for tensor, _ in plan if not tensor.count)
    steps = _steps((each for each in plan if each[0].count), compiled, among)
    batches = prefetch.batches(steps, lambda step: prefetch.weight(step.nbytes, step.is_whole))
    gathered: Piece | InspectorError | None = None
    seen = 0
    for results in job.map(partial(_run, threading.Lock()), batches, workers):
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


def _steps(plan: Iterable[tuple[Tensor, float]], compiled: bool, among: int) -> Iterator[_Step]:
    for tensor, share in plan:
        planned = budget.sample(tensor.name, tensor.shape, tensor.values.pace(), share, tensor.nbytes, among)
        profiler = Profiler(tensor, planned, compiled)
        yield from (_Step(profiler, window) for window in planned)


def _run(
    turn: AbstractContextManager[object], batch: list[_Step]
) -> list[tuple[_Step, Profile | Piece | InspectorError]]:
    def examine(step: _Step) -> Profile | Piece | InspectorError:
        try:
            piece = step.profiler.examine(step.window)
        except (CancelledError, QuotaError):
            raise
        except InspectorError as error:
            return error
        return step.profiler.finish(piece) if step.is_all else piece

    whole = [step.profiler.tensor for step in batch if step.is_whole]
    # Small tensors are mostly Python's work, and sixteen threads passing its lock around take three times as long.
    with prefetch.held(whole) as in_memory, turn if in_memory and len(whole) == len(batch) > _MANY else nullcontext():
        return [(step, examine(step)) for step in batch]
