"""One pass over a tensor that measures its rows, its columns or both."""

import base64
import math
from dataclasses import dataclass, field

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.core import windows
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.windows import Window
from inspector.engine import budget
from inspector.engine.driver import Driver
from inspector.engine.reducer import Planned, Reducer
from inspector.errors import InspectorError, LimitError
from inspector.stats import lines
from inspector.stats.lines import Lines
from inspector.stats.summary import EXACT_VALUES

MOST_LINES = 1 << 22
_MOST_WAITING = 1 << 16

Axes = tuple[int, ...]
"""Ascending. A line is one index of these axes, with all of the others."""


@dataclass(frozen=True)
class Request:
    tensor: Tensor
    sides: tuple[Axes, ...]

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def count(self) -> int:
        return self.tensor.count

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def recipe(self) -> tuple[object, ...]:
        return self.tensor.recipe, self.sides

    def length(self, axes: Axes) -> int:
        return math.prod(self.tensor.shape[axis] for axis in axes)


@dataclass(frozen=True, eq=False)
class Measured:
    sides: tuple[Lines, ...] = ()

    def to_bytes(self) -> bytes:
        return b",".join(base64.b64encode(np.array(side, "<f8").tobytes()) for side in self.sides)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Measured":
        arrays = (np.frombuffer(base64.b64decode(part), "<f8") for part in data.split(b","))
        return cls(tuple(Lines(*each.reshape(len(Lines._fields), -1)) for each in arrays))


@dataclass
class _Side:
    """The lines at `places`, of `length` in all. Once another window is merged in, it has them all."""

    length: int
    places: Array | None
    found: Lines
    waiting: list[Lines] = field(default_factory=list)
    """Windows that have a part of every line. Pooling several at once takes a third of the time."""

    def whole(self) -> Lines:
        if self.places is not None:
            fields = np.zeros((len(self.found), self.length))
            fields[:, self.places] = self.found
            self.places, self.found = None, Lines(*fields)
        if self.waiting:
            self.found, self.waiting = Lines(*map(np.stack, zip(self.found, *self.waiting, strict=True))).pooled(), []
        return self.found

    def merge(self, other: "_Side") -> None:
        if other.places is None and len(self.waiting) * self.length < _MOST_WAITING:
            self.waiting.append(other.whole())
            return
        own, added = self.whole(), other.found
        places = slice(None) if other.places is None else other.places
        if own.finite[places].any():
            added = Lines(*(np.stack([mine[places], theirs]) for mine, theirs in zip(own, added, strict=True))).pooled()
        for mine, theirs in zip(own, added, strict=True):
            mine[places] = theirs


@dataclass
class _Gathered:
    sides: list[_Side]

    def merge(self, other: "_Gathered") -> None:
        for mine, theirs in zip(self.sides, other.sides, strict=True):
            mine.merge(theirs)


class LineReducer(Reducer[Request, _Gathered, Measured]):
    result, label, noun = Measured, "Reading {size} for the channels of {subjects}", "tensor"

    def __init__(self, planned: Planned[Request], job: Job, among: int, compiled: bool) -> None:
        super().__init__(planned, job, among, compiled)
        tensor = planned.subject.tensor
        self.nbytes, self._values = tensor.nbytes, tensor.values
        self.windows = budget.sample(tensor.name, tensor.shape, self._values.pace(), 1.0, self.nbytes, among)

    @staticmethod
    def tensors_of(subject: Request) -> tuple[Tensor]:
        return (subject.tensor,)

    @staticmethod
    def worth_compiling(values: float, subjects: int) -> bool:
        """As for the tensor's statistics, which are usually asked for too."""
        return values > EXACT_VALUES

    def examine(self, window: Window) -> _Gathered:
        chunk, shape, sides = self._values.read(window, self.job), self._values.shape, []
        for axes in self.subject.sides:
            places = windows.flat_positions(tuple(window[axis] for axis in axes), [shape[axis] for axis in axes])
            matrix = np.moveaxis(chunk, axes, range(len(axes))).reshape(len(places), -1)
            length = self.subject.length(axes)
            sides.append(_Side(length, None if len(places) == length else places, lines.of_rows(matrix, self.compiled)))
        return _Gathered(sides)

    def finish(self, merged: _Gathered) -> Measured:
        return Measured(tuple(side.whole() for side in merged.sides))


def measure(checkpoint: Checkpoint, tensor: Tensor, *sides: Axes) -> tuple[Lines, ...]:
    """Of a tensor that has values. Remote results are cached."""
    request = Request(tensor, sides)
    if (longest := max(map(request.length, sides))) > MOST_LINES:
        raise LimitError(f"{tensor.name} has {longest:,} such channels, and the limit is {MOST_LINES:,}. Take a slice.")
    driver = Driver(LineReducer, {0: request}, [checkpoint], "lines" if checkpoint.is_remote else None, None)
    outcome = (dict(driver.run()) | driver.cached)[0]
    if isinstance(outcome, InspectorError):
        raise outcome
    return outcome.sides
