"""Takes many tensors, or pairs of them, through threads window by window, with a bounded number of bytes in flight."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from inspector.checkpoint.tensor import Tensor
from inspector.core import windows
from inspector.core.findings import Rule
from inspector.core.job import Job
from inspector.core.windows import Window
from inspector.engine import prefetch
from inspector.errors import BudgetError, InspectorError, is_damage

UNREADABLE_TENSOR = Rule(
    "unreadable-tensor",
    "error",
    "values",
    "A tensor's own bytes turn out to be damaged when they are read.",
    "Its values are lost.",
)

_MANY, _TURNS = 16, 2


class Mergeable(Protocol):
    def merge(self, other: Self) -> None: ...


Subject = TypeVar("Subject")
Piece = TypeVar("Piece", bound=Mergeable)
Result = TypeVar("Result")


class Planned(NamedTuple, Generic[Subject]):
    """A tensor or a pair, the share of it to read, and the bytes that this takes. Its result comes under `number`."""

    number: int
    subject: Subject
    share: float
    cost: int


class Reading(ABC, Generic[Piece, Result]):
    """One subject on its way through a sweep. `count` values take `nbytes` in the largest of its `tensors`."""

    number: int
    planned: Sequence[Window]
    tensors: Sequence[Tensor]
    count: int
    nbytes: int

    @abstractmethod
    def examine(self, window: Window) -> Piece: ...

    @abstractmethod
    def finish(self, piece: Piece) -> Result: ...


class _Step(NamedTuple, Generic[Piece, Result]):
    reading: Reading[Piece, Result]
    window: Window
    values: int


def sweep(
    readings: Iterable[Reading[Piece, Result]], job: Job, workers: int
) -> Iterator[tuple[int, Result | InspectorError]]:
    """Give `readings` in the order of their bytes. One that is damaged or over budget has the error for its result.

    Any other failure ends the sweep.
    """
    steps = (_Step(each, window, windows.count_of(window)) for each in readings for window in each.planned)
    gathered: Piece | InspectorError | None = None
    seen = 0
    for outcomes in job.map(partial(_run, threading.Semaphore(_TURNS)), prefetch.batches(steps, _weight), workers):
        for reading, piece, finished in outcomes:
            if finished is not None:
                yield reading.number, finished
                continue
            if gathered is None or isinstance(piece, InspectorError):
                gathered = piece
            elif piece is not None and not isinstance(gathered, InspectorError):
                gathered.merge(piece)
            if (seen := seen + 1) == len(reading.planned) and gathered is not None:
                yield reading.number, _finished(reading, gathered)
                gathered, seen = None, 0


def _weight(step: _Step[Piece, Result]) -> int:
    """A window of a tensor takes a request of its own, however short it is."""
    reading = step.reading
    if step.values == reading.count:
        return reading.nbytes
    return max(reading.nbytes * step.values // reading.count, prefetch.BATCH_BYTES // 2)


def _run(
    turn: AbstractContextManager[object], batch: list[_Step[Piece, Result]]
) -> list[tuple[Reading[Piece, Result], Piece | InspectorError | None, Result | InspectorError | None]]:
    """For each step its piece, or if that is all of its reading, the result."""
    whole = [tensor for step in batch for tensor in step.reading.tensors if tensor.count == step.values]
    all_whole = len(whole) == sum(len(step.reading.tensors) for step in batch)
    # Small tensors are mostly Python's work, and with more than two threads passing its lock around is slower.
    with prefetch.held(whole) as in_memory, turn if in_memory and all_whole and len(batch) > _MANY else nullcontext():
        pieces = ((step.reading, _examined(step)) for step in batch)
        return [
            (reading, None, _finished(reading, piece)) if len(reading.planned) == 1 else (reading, piece, None)
            for reading, piece in pieces
        ]


def _examined(step: _Step[Piece, Result]) -> Piece | InspectorError:
    try:
        return step.reading.examine(step.window)
    except InspectorError as error:
        if is_damage(error) or isinstance(error, BudgetError):
            return error
        raise


def _finished(reading: Reading[Piece, Result], piece: Piece | InspectorError) -> Result | InspectorError:
    for tensor in reading.tensors:
        tensor.forget()
    return piece if isinstance(piece, InspectorError) else reading.finish(piece)
