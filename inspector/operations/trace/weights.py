"""Another checkpoint's real values under a model's own names, for a reference that shares a port's rounding."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import dtypes, windows
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.views import Mapped, View, as_float32
from inspector.core.windows import Values, Window
from inspector.errors import UsageError
from inspector.models import anatomy
from inspector.operations.diff.comparison import Comparison
from inspector.operations.diff.operand import Match, Operand
from inspector.operations.diff.values.rounding import is_quantised
from inspector.operations.trace.provenance import Borrowing


@dataclass(frozen=True)
class Borrowed:
    """`head` is given where the model ties its head to its embedding, and the other checkpoint stores one apart."""

    tensors: dict[str, Array] = field(repr=False)
    head: Array | None = field(repr=False)
    borrowing: Borrowing


@dataclass(frozen=True)
class _Positions(View):
    """Holds each value's own flat position, so that views of it show where their values come from."""

    @property
    def dtype(self) -> DType:
        return dtypes.DTYPES["I64"]

    def read(self, window: Window, job: Job) -> Array:
        return windows.flat_positions(window, self.shape).reshape(windows.shape_of(window))


def borrow(model: Checkpoint, other: Checkpoint) -> Borrowed:
    """A fault in the other's weights will be in both runs, where no trace can see it. So they are compared first."""
    job = model.job
    if model.has_quantised_weights:
        raise UsageError(f"{model.source} is quantised itself. With --weights, name the unquantised model.")
    comparison = Comparison(model, other, weights_only=True)
    difference = comparison.run()
    matches = [match for match in comparison.matches if match.a.shape == match.b.shape and match.count]
    if not matches:
        raise UsageError(f"No tensor of {other.source} fits {model.source}. Name a conversion of the same model.")
    unread = [pair.b for pair in difference.pairs if pair.verdict is None]
    if unusable := unread or [match.b.name for match in matches if match.b.tensor.caveat]:
        raise UsageError(f"The real values of {unusable[0]} in {other.source} cannot be read. `ls` of it says why.")
    with job.phase(f"Taking the weights of {other.title}", whole=True):
        tensors = {name: _widened(tensor.numpy()) for name, tensor in model.items()}
        head, kept = None, []
        for match in matches:
            target = tensors[match.a.name]
            if anatomy.is_embedding(match.a.name) and anatomy.is_head(match.b.name):
                target = head = _widened(match.a.tensor.numpy())
            if not _put(match, target, job):
                kept.append(match.a.name)
    faults = [pair.a for pair in difference.pairs if pair.differs]
    faults += [each.tensor or each.check for each in difference.findings if each.severity == "error"]
    quantised = any(is_quantised(match.b) for match in matches)
    return Borrowed(tensors, head, Borrowing(other.source, quantised, tuple(dict.fromkeys(faults)), tuple(kept)))


def _widened(values: Array) -> Array:
    return np.array(values, values.dtype if values.dtype.kind in "biu" else np.float32, order="C")


def _whole(values: Values, job: Job) -> Array:
    return values.read(windows.whole(values.shape), job)


def _put(match: Match, target: Array, job: Job) -> bool:
    """Write B's values where A's came from. False if what was done to A's cannot be undone."""
    theirs = as_float32(_whole(match.b.values, job))
    match.b.tensor.forget()
    if match.a.values is match.a.tensor.values:
        target[...] = theirs
        return True
    ours = as_float32(_whole(match.a.values, job))
    if np.array_equal(ours, theirs):
        return True
    if (places := _places(match.a, job)) is None:
        return False
    flat = target.reshape(-1)
    # Besides moving values, a converter may add a constant, as it adds one to Gemma's norms.
    added = ours - flat[places]
    if not np.allclose(added, added.flat[0], atol=1e-4, rtol=0):
        return False
    flat[places] = theirs - added.flat[0]
    return True


def _places(operand: Operand, job: Job) -> Array | None:
    """For each of the operand's values, its flat position in the stored tensor."""
    views: list[Any] = [operand.values]
    while views[-1] is not operand.tensor.values:
        if not hasattr(views[-1], "base"):
            return None
        views.append(views[-1].base)
    positions: Values = _Positions(views.pop())
    for view in reversed(views):
        if not isinstance(view, Mapped):
            positions = replace(view, base=positions)
    places = _whole(positions, job)
    return places if places.dtype.kind == "i" else None
