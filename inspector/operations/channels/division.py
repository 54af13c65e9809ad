"""What the rows, columns, heads or experts of a tensor are."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor, TensorInfo
from inspector.core import words
from inspector.core.slicing import Selection
from inspector.core.windows import unravel
from inspector.errors import UsageError
from inspector.models import anatomy, head_geometry, heads
from inspector.models.heads import Head
from inspector.operations.channels.reducer import Axes
from inspector.stats.lines import Lines

Per = Literal["row", "column", "head", "expert"]

_STACKED_BIAS = re.compile(r"(experts\.[a-z_]+|_exps)[._]bias$")
_ONE_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")


@dataclass(frozen=True)
class Division:
    """Each part is one index of the `axes` of `indices`; or with `heads`, one of their spans along a single axis."""

    per: str
    indices: Selection
    axes: Axes
    heads: tuple[tuple[Head, range], ...] = ()

    def gathered(self, lines: Lines) -> Lines:
        """From the figures of each index, those of each part."""
        if not self.heads:
            return lines
        parts = [Lines(*(field[span.start : span.stop] for field in lines)).pooled() for _, span in self.heads]
        return Lines(*map(np.array, zip(*parts, strict=True)))

    def _index(self, number: int) -> dict[int, int]:
        return dict(zip(self.axes, unravel(number, [self.indices.shape[axis] for axis in self.axes]), strict=True))

    def label(self, number: int) -> str:
        """In the coordinates of the whole tensor."""
        if self.heads:
            return self.heads[number][0].label
        full = [self.indices.axes[axis][at] for axis, at in self._index(number).items()]
        return f"{self.per} {full[0] if len(full) == 1 else words.shape(full)}"

    def first_index(self, number: int) -> int | None:
        """Its place along the whole tensor's first axis, if the parts are the indices of that axis."""
        rows = self.indices.items[0]
        return rows[number] if self.axes == (0,) and isinstance(rows, range) and not self.heads else None

    def where(self, number: int) -> str:
        """The slice of the whole tensor that holds it."""
        key: dict[int, int | slice] = {}
        if self.heads:
            span = self.heads[number][1]
            key[self.axes[0]] = slice(span.start, span.stop)
        else:
            key.update(self._index(number))
        return str(self.indices.select(tuple(key.get(axis, slice(None)) for axis in range(len(self.indices.shape)))))


def divide(checkpoint: Checkpoint, tensor: Tensor, per: str) -> Division:
    if per not in get_args(Per):
        raise UsageError(f"Cannot give statistics per `{per}`. Choose from {', '.join(get_args(Per))}.")
    if not tensor.count or not tensor.ndim:
        raise UsageError(f"{tensor.name} has no {per}s: its shape is {words.shape(tensor.shape)}.")
    if per == "head":
        return _by_head(checkpoint, tensor)
    if per == "expert":
        return Division(per, tensor.indices, (_shown_axis(tensor, _expert_axis(tensor.info), per),))
    if tensor.ndim == 1:
        return Division(per, tensor.indices, (0,))
    if tensor.ndim == 3 and anatomy.has_stacked_experts(tensor.info):
        return Division(per, tensor.indices, (0, 1 if per == "row" else 2))
    return Division(per, tensor.indices, (0 if per == "row" else 1,))


def _expert_axis(info: TensorInfo) -> int:
    if _ONE_EXPERT.search(info.name):
        pattern = _ONE_EXPERT.sub("*", info.name)
        raise UsageError(f"{info.name} is a single expert. To compare it with the others, scan `{pattern}`.")
    if not anatomy.has_stacked_experts(info) and not (len(info.shape) == 2 and _STACKED_BIAS.search(info.name)):
        raise UsageError(f"By its name and shape, {info.name} is no stack of experts. Ask for its rows or columns.")
    return 0


def _shown_axis(tensor: Tensor, full_axis: int, per: str) -> int:
    """Which axis of a slice that axis of the whole tensor has become."""
    items = tensor.indices.items
    place = [place for place, item in enumerate(items) if item is not None][full_axis]
    if isinstance(items[place], int):
        raise UsageError(f"The slice drops axis {full_axis}, along which the {per}s lie. Give it a range there.")
    return sum(not isinstance(item, int) for item in items[:place])


def _by_head(checkpoint: Checkpoint, tensor: Tensor) -> Division:
    projection = heads.require(tensor.info, head_geometry.settings(checkpoint), _infos(checkpoint))
    axis = _shown_axis(tensor, projection.axis, "head")
    shown = tensor.indices.axes[axis]
    inside = tuple(
        (head, range(span.start - shown.start, span.stop - shown.start))
        for head, span in zip(projection.heads, projection.spans, strict=True)
        if shown.start <= span.start and span.stop <= shown.stop
    )
    if shown.step != 1 or sum(len(span) for _, span in inside) != len(shown):
        first = projection.spans[0]
        raise UsageError(
            f"The slice cuts through a head. Take whole heads along axis {projection.axis}, as 0:{first.stop}."
        )
    return Division("head", tensor.indices, (axis,), inside)


def _infos(checkpoint: Checkpoint) -> Callable[[str], TensorInfo | None]:
    return lambda name: checkpoint[name].info if name in checkpoint else None
