"""What a verb writes to be run by the engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from inspector.checkpoint.tensor import Tensor
from inspector.core.job import Job
from inspector.core.windows import Window


class Readable(Protocol):
    """A tensor, or several that are read in step: `count` values of each, from `nbytes` in all."""

    @property
    def name(self) -> str: ...
    @property
    def count(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def recipe(self) -> tuple[object, ...]: ...


class Mergeable(Protocol):
    def merge(self, other: Self) -> None: ...


class Storable(Protocol):
    def to_bytes(self) -> bytes:
        """One line."""

    @classmethod
    def from_bytes(cls, data: bytes) -> Self: ...


Subject = TypeVar("Subject", bound=Readable)
Partial = TypeVar("Partial", bound=Mergeable)
Result = TypeVar("Result", bound=Storable)


class Planned(NamedTuple, Generic[Subject]):
    """The share of a subject to read, and the bytes that this takes. Its result comes under `number`."""

    number: int
    subject: Subject
    share: float
    cost: int


class Reducer(ABC, Generic[Subject, Partial, Result]):
    """An instance takes one subject from windows to a result. It is made where the reading is done, perhaps on Dask."""

    result: type[Result]
    """Made without arguments, it is the result of a subject that has no values."""
    label: ClassVar[str]
    """For progress, with `{size}` and `{subjects}` to fill in."""
    noun: ClassVar[str]
    windows: Sequence[Window]
    nbytes: int
    """Of the largest of its tensors."""

    def __init__(self, planned: Planned[Subject], job: Job, among: int, compiled: bool) -> None:
        """A subclass also sets `nbytes`, and picks its `windows` with `budget.sample`."""
        self.number, self.subject, self.job, self.compiled = planned.number, planned.subject, job, compiled
        self.tensors, self.count = self.tensors_of(self.subject), self.subject.count

    @staticmethod
    @abstractmethod
    def tensors_of(subject: Subject) -> Sequence[Tensor]: ...

    @staticmethod
    def sampling_cost(subject: Subject, nbytes: int) -> int:
        """A sample reads its share of this many bytes, where reading all of it takes `nbytes`."""
        return nbytes

    @staticmethod
    def worth_compiling(values: float, subjects: int) -> bool:
        """Asked once for a whole job: compiled loops add in another order, which shows in the last digits."""
        return False

    @abstractmethod
    def examine(self, window: Window) -> Partial:
        """Called from any thread. What it returns is merged in the order of `windows`."""

    @abstractmethod
    def finish(self, merged: Partial) -> Result: ...
