"""A fault that lies in one part of a tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inspector.core import names, words
from inspector.core.dtypes import Array
from inspector.core.findings import Rule
from inspector.core.manifest import Shape
from inspector.core.windows import Window

ZEROED = Rule(
    "zeroed",
    "error",
    "values",
    "Values of A are zero in B.",
    "They were never written, were masked or pruned, or are too small for B's type.",
)
DAMAGED = Rule(
    "damaged",
    "error",
    "values",
    "A weight, block, row or column of a quantised tensor is off by far more than its own step.",
    "One such place can spoil a model's output, and barely shows in the error of the whole tensor.",
    "Quantise it again from the original.",
)

WHOLE = ":"
Box = Sequence[tuple[int, int]]
"""The first and the last index along each axis."""


class Spot(NamedTuple):
    """`text` finishes a sentence that begins with the tensor's name. `region` is a slice."""

    zeroed: bool
    region: str
    text: str
    calibration_explains: bool = False


def region_of(box: Box, shape: Shape) -> str:
    parts = [
        WHOLE if last - first + 1 == length else f"{first}:{last + 1}"
        for (first, last), length in zip(box, shape, strict=True)
    ]
    while len(parts) > 1 and parts[-1] == WHOLE:
        parts.pop()
    return ", ".join(parts)


def box_of(indices: Sequence[Array]) -> Box:
    return [(int(axis.min()), int(axis.max())) for axis in indices]


def in_tensor(flat: Array, window: Window) -> list[Array]:
    """For positions in an array that holds `window`, the tensor's index along each axis."""
    inside = np.unravel_index(flat, tuple(map(len, window)))
    return [axis.start + axis.step * steps for axis, steps in zip(window, inside, strict=True)]


def lines(noun: str, numbers: Array) -> str:
    """`12 columns (100..111)`."""
    return f"{words.plural(len(numbers), noun)} ({names.spans(numbers.tolist())})"
