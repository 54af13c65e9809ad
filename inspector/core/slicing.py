"""NumPy's basic indexing, applied lazily."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.windows import Pace, Values, Window, shape_of, whole
from inspector.errors import SliceError

Index = int | slice | EllipsisType | None
_EXAMPLES = "Write it as in NumPy, with integers and ranges: `0:8, :`, `-1` or `..., ::2`."
_AROUND_A_CELL = 4
_INTEGER = re.compile(r"[+-]?[0-9][0-9_]{0,24}(?<!_)")


def parse(text: str) -> tuple[Index, ...]:
    """Read what stands between NumPy's square brackets. The brackets themselves are optional."""
    body = text.strip().replace("…", "...").replace("\N{MINUS SIGN}", "-")
    if body.startswith("[") and body.endswith("]"):
        body = body[1:-1].strip()
    if not body:
        return ()
    return tuple(_parse_axis(part.strip(), text) for part in body.removesuffix(",").split(","))


def _parse_axis(part: str, text: str) -> Index:
    if part == "...":
        return ...
    if part == "None":
        return None
    bounds = [bound.strip() for bound in part.split(":")]
    if not part or len(bounds) > 3 or not all(_INTEGER.fullmatch(bound) for bound in bounds if bound):
        raise SliceError(f"Cannot read `{part}` in the slice `{text.strip()}`. {_EXAMPLES}")
    numbers = [int(bound.replace("_", "")) if bound else None for bound in bounds]
    return numbers[0] if len(numbers) == 1 else slice(*numbers)


def around(index: Sequence[int]) -> str:
    """A slice with that cell at its centre."""
    near = [f"{max(number - _AROUND_A_CELL, 0)}:{number + _AROUND_A_CELL + 1}" for number in index[-2:]]
    return ", ".join([*map(str, index[:-2]), *near])


@dataclass(frozen=True)
class Selection:
    """For each axis of the full tensor a range or one index, with None where an axis was inserted."""

    items: tuple[range | int | None, ...]

    @classmethod
    def everything(cls, shape: Shape) -> "Selection":
        return cls(whole(shape))

    @property
    def axes(self) -> tuple[range, ...]:
        """For each axis of the result, the indices it has in the full tensor."""
        return tuple(range(1) if item is None else item for item in self.items if not isinstance(item, int))

    @property
    def shape(self) -> Shape:
        return shape_of(self.axes)

    def select(self, key: Any) -> "Selection":
        remaining = list(self.items)
        selected: list[range | int | None] = []
        axis = 0
        for index in self._one_for_each_axis(key):
            if index is None:
                selected.append(None)
                continue
            while isinstance(remaining[0], int):
                selected.append(remaining.pop(0))
            item = remaining.pop(0)
            narrowed = _narrow(item if isinstance(item, range) else range(1), index, axis)
            if item is not None:
                selected.append(narrowed)
            elif isinstance(narrowed, range):
                if not narrowed:
                    raise SliceError(f"Axis {axis} was inserted with None and cannot be emptied. Slice first.")
                selected.append(None)
            axis += 1
        return Selection((*selected, *remaining))

    def _one_for_each_axis(self, key: Any) -> list[Any]:
        indices = list(parse(key) if isinstance(key, str) else key if isinstance(key, tuple) else (key,))
        gaps = [place for place, index in enumerate(indices) if index is ...]
        if len(gaps) > 1:
            raise SliceError("A slice can hold only one `...`.")
        given = sum(index is not None and index is not ... for index in indices)
        shape = self.shape
        if given > len(shape) or len(indices) > 32:
            raise SliceError(
                f"The slice has {words.plural(given, 'index', 'indices')}, but the tensor has "
                f"{words.plural(len(shape), 'axis', 'axes')}: its shape is {words.shape(shape)}."
            )
        gap = gaps[0] if gaps else len(indices)
        indices[gap : gap + 1] = [slice(None)] * (len(shape) - given)
        return indices

    def full_index(self, index: Shape) -> Shape:
        """Where an element of the result lies in the full tensor."""
        coordinates = iter(index)
        full = []
        for item in self.items:
            if isinstance(item, int):
                full.append(item)
            elif item is None:
                next(coordinates)
            else:
                full.append(item[next(coordinates)])
        return tuple(full)

    def __str__(self) -> str:
        return ", ".join(_range_text(item) if isinstance(item, range) else str(item) for item in self.items)


def _range_text(axis: range) -> str:
    if not axis:
        return "0:0"
    stop = axis[-1] + (1 if axis.step > 0 else -1)
    return f"{axis.start}:{stop if stop >= 0 else ''}" + (f":{axis.step}" if axis.step != 1 else "")


def _narrow(indices: range, index: Any, axis: int) -> range | int:
    try:
        if isinstance(index, bool | np.bool_):
            raise TypeError
        if not isinstance(index, slice):
            return indices[operator.index(index)]
        narrowed = indices[index]
    except IndexError:
        valid = f"Use {-len(indices)} to {len(indices) - 1}." if indices else "That axis is empty."
        raise SliceError(f"Index {index} is out of range for axis {axis}, of size {len(indices)}. {valid}") from None
    except ValueError:
        raise SliceError(f"The step on axis {axis} is zero. Use a positive or a negative step.") from None
    except TypeError:
        raise SliceError(f"Cannot index axis {axis} with {index!r}. {_EXAMPLES}") from None
    # A step means nothing for one index, and a huge one would overflow a stride.
    return narrowed if len(narrowed) > 1 else range(narrowed[0], narrowed[0] + 1) if narrowed else range(0)


@dataclass(frozen=True)
class SlicedValues:
    base: Values
    selection: Selection

    @property
    def shape(self) -> Shape:
        return self.selection.shape

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    def pace(self) -> Pace:
        pace = self.base.pace()
        depths, base_axis = [], 0
        for item in self.selection.items:
            if not isinstance(item, int):
                depths.append(-1 if item is None else pace.order.index(base_axis))
            base_axis += item is not None
        return Pace(pace.workers, pace.chunk_values, tuple(sorted(range(len(depths)), key=depths.__getitem__)))

    def read(self, window: Window, job: Job) -> Array:
        narrowed = self.selection.select(tuple(slice(axis.start, axis.stop, axis.step) for axis in window))
        axes = [range(item, item + 1) if isinstance(item, int) else item for item in narrowed.items if item is not None]
        values = self.base.read(tuple(axis if axis.step > 0 else axis[::-1] for axis in axes), job)
        backwards = [number for number, axis in enumerate(axes) if axis.step < 0]
        return (np.flip(values, tuple(backwards)) if backwards else values).reshape(shape_of(window))
