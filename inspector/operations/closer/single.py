"""What the closer looks share: running a reducer over one tensor, and reading that tensor as a matrix."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Generic, Self, TypeVar

from inspector.checkpoint.tensor import Tensor
from inspector.core import windows, words
from inspector.core.job import Job
from inspector.core.windows import Window
from inspector.engine.reducer import Partial, Planned, Reducer, Result
from inspector.engine.sweep import sweep
from inspector.errors import InspectorError, LimitError, UsageError

Given = TypeVar("Given")
_LONGEST_ROW = 1 << 22


@dataclass(frozen=True)
class Question(Generic[Given]):
    """A tensor, and whatever else a reducer must know."""

    tensor: Tensor
    given: Given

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
        return *self.tensor.recipe, self.given


@dataclass
class Plain:
    """A result whose fields JSON can hold."""

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**json.loads(data))


class OfOneTensor(Reducer[Question[Given], Partial, Result]):
    noun = "tensor"

    def __init__(self, planned: Planned[Question[Given]], job: Job, among: int, compiled: bool) -> None:
        super().__init__(planned, job, among, compiled)
        self.values, self.nbytes = self.subject.tensor.values, self.subject.nbytes
        self.windows = self.choose_windows()

    def choose_windows(self) -> Sequence[Window]:
        return list(windows.chunks(self.values))

    def whole_rows(self, row: int) -> Sequence[Window]:
        """For a tensor whose rows, of that many values, are its last axes."""
        if row > _LONGEST_ROW:
            raise LimitError(f"The rows of {self.subject.name} have over {_LONGEST_ROW:,} values. Take a slice.")
        shape, most = self.values.shape, max(self.values.pace().chunk_values, row)
        return list(windows.split(windows.whole(shape), most, range(len(shape))))

    @staticmethod
    def tensors_of(subject: Question[Given]) -> Sequence[Tensor]:
        return (subject.tensor,)


def reduced(reducer: type[OfOneTensor[Given, Any, Result]], tensor: Tensor, given: Given) -> Result:
    """From one pass, or from the cache."""
    question, job = Question(tensor, given), tensor.job
    slot = tensor.cache.slot(repr((reducer.__name__, question.recipe)), tensor.files, job)
    if data := slot.get():
        return reducer.result.from_bytes(data)
    with job.phase(reducer.label.format(size=words.size(tensor.nbytes), subjects=tensor.name), tensor.nbytes):
        plan = [Planned(0, question, 1.0, tensor.nbytes)]
        ((_, outcome),) = sweep(reducer, plan, job, tensor.values.pace().workers, compiled=False)
    if isinstance(outcome, InspectorError):
        raise outcome
    slot.put(outcome.to_bytes())
    return outcome


def require_real_values(tensor: Tensor, wanted: str) -> None:
    if not tensor.count:
        raise UsageError(f"{named(tensor)} has no values, so it has no {wanted}: an axis has length 0.")
    if tensor.full.dtype.kind == "complex":
        raise UsageError(f"{named(tensor)} is complex, and only real values are supported for its {wanted}.")


def named(tensor: Tensor) -> str:
    return tensor.name + (f"[{tensor.selection}]" if tensor.selection else "")
