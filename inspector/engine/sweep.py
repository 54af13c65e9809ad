"""Takes many tensors, or pairs of them, through threads window by window, with a bounded number of bytes in flight."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any, Generic, NamedTuple

from inspector.core import windows
from inspector.core.findings import Rule
from inspector.core.job import Job
from inspector.core.processor import keep_freed_memory, usable_cores
from inspector.core.windows import Window
from inspector.engine import prefetch
from inspector.engine.reducer import Partial, Planned, Reducer, Result, Subject
from inspector.errors import BudgetError, InspectorError, is_damage
from inspector.stats.summary import EXACT_VALUES

UNREADABLE_TENSOR = Rule(
    "unreadable-tensor",
    "error",
    "values",
    "A tensor's own bytes turn out to be damaged when they are read.",
    "Its values are lost.",
)

_MANY, _TURNS = 16, 2


class _Turns:
    """Batches that are in memory are worked through a few at a time.

    If all shared the cores they would finish together, and the link would be idle until they did.
    """

    def __init__(self) -> None:
        self._for_large = threading.Semaphore(max(usable_cores(), _TURNS))
        # Small tensors are mostly Python's work, and with more than two threads passing its lock around is slower.
        self._for_small = threading.Semaphore(_TURNS)

    def for_batch_of(self, count: int) -> threading.Semaphore:
        return self._for_small if count > _MANY else self._for_large


class _Step(NamedTuple, Generic[Partial, Result]):
    reducer: Reducer[Any, Partial, Result]
    windows: Sequence[Window]
    values: int


def sweep(
    kind: type[Reducer[Subject, Partial, Result]],
    plan: Sequence[Planned[Subject]],
    job: Job,
    workers: int,
    compiled: bool,
    among: int = 1,
) -> Iterator[tuple[int, Result | InspectorError]]:
    """`plan` is in the order of its bytes, and may be a part of a job that has `among` subjects.

    One that is damaged or over budget has the error for its result. Any other failure ends the sweep.
    """
    keep_freed_memory(workers)
    empty = {each.number for each in plan if not each.subject.count}
    yield from ((number, kind.result()) for number in sorted(empty))
    reducers = (kind(each, job, among, compiled) for each in plan if each.number not in empty)
    steps = (step for each in reducers for step in _steps(each, is_local=workers <= usable_cores()))
    gathered: Partial | InspectorError | None = None
    seen = 0
    for outcomes in job.map(partial(_run, _Turns()), prefetch.batches(steps, _weight), workers):
        for reducer, part, finished in outcomes:
            if finished is not None:
                yield reducer.number, finished
                continue
            if part is not None:
                gathered = part if gathered is None else _merged(gathered, part)
            if (seen := seen + 1) == len(reducer.windows) and gathered is not None:
                yield reducer.number, _finished(reducer, gathered)
                gathered, seen = None, 0


def _steps(reducer: Reducer[Any, Partial, Result], is_local: bool) -> Iterator[_Step[Partial, Result]]:
    """Exact percentiles are most of a small subject's cost. As one step it is finished on a thread, not in turn."""
    together = [reducer.windows] if is_local and reducer.count <= EXACT_VALUES else zip(reducer.windows)
    return (_Step(reducer, each, sum(map(windows.count_of, each))) for each in together if each)


def _merged(first: Partial | InspectorError, second: Partial | InspectorError) -> Partial | InspectorError:
    if isinstance(second, InspectorError):
        return second
    if not isinstance(first, InspectorError):
        first.merge(second)
    return first


def _weight(step: _Step[Partial, Result]) -> int:
    """A window of a tensor takes a request of its own, however short it is."""
    reducer = step.reducer
    if step.values == reducer.count:
        return reducer.nbytes
    return max(reducer.nbytes * step.values // reducer.count, prefetch.BATCH_BYTES // 2)


def _run(
    turns: _Turns, batch: list[_Step[Partial, Result]]
) -> list[tuple[Reducer[Any, Partial, Result], Partial | InspectorError | None, Result | InspectorError | None]]:
    """For each step its partial result, or if it is its subject's only one, the result."""
    whole = [tensor for step in batch for tensor in step.reducer.tensors if tensor.count == step.values]
    all_whole = len(whole) == sum(len(step.reducer.tensors) for step in batch)
    with (
        prefetch.held(whole) as in_memory,
        turns.for_batch_of(len(batch)) if in_memory and all_whole else nullcontext(),
    ):
        parts = ((step, reduce(_merged, (_examined(step.reducer, each) for each in step.windows))) for step in batch)
        return [
            (reducer, None, _finished(reducer, part)) if len(own) == len(reducer.windows) else (reducer, part, None)
            for (reducer, own, _), part in parts
        ]


def _examined(reducer: Reducer[Any, Partial, Result], window: Window) -> Partial | InspectorError:
    try:
        return reducer.examine(window)
    except InspectorError as error:
        if is_damage(error) or isinstance(error, BudgetError):
            return error
        raise


def _finished(reducer: Reducer[Any, Partial, Result], part: Partial | InspectorError) -> Result | InspectorError:
    for tensor in reducer.tensors:
        tensor.forget()
    return part if isinstance(part, InspectorError) else reducer.finish(part)
