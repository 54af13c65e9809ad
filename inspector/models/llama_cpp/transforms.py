"""What llama.cpp's converter does to a tensor, as data. A comparison repeats it on the original, window by window."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

Sizes = Mapping[str, int]
"""A model's sizes under transformers' keys. Asking for one that is not known raises KeyError."""


@dataclass(frozen=True)
class Pick:
    """`order` is given the axis's length, and returns the runs of indices to keep, or raises ValueError."""

    order: Callable[[int, Sizes], list[range]]
    axis: int = 0


@dataclass(frozen=True)
class Group:
    """The first axis becomes two, of which the first is as long as that size."""

    size: str


@dataclass(frozen=True)
class Part:
    """One of the equal parts of the first axis."""

    number: int
    parts: int


@dataclass(frozen=True)
class Index:
    """NumPy's basic indexing."""

    key: object


@dataclass(frozen=True)
class Tokens:
    """The rows of these tokens."""

    texts: tuple[str, ...]


@dataclass(frozen=True)
class Transpose:
    """Of the last two axes."""


@dataclass(frozen=True)
class AddOne:
    """In float32, as the converter adds."""


@dataclass(frozen=True)
class NegatedExp:
    """-exp(x)."""


Step = Pick | Part | Group | Index | Tokens | Transpose | AddOne | NegatedExp


@dataclass(frozen=True)
class Transform:
    """`source` is a regex, searched in the GGUF name of an original's tensor.

    With a `target`, which replaces the match, the result is another tensor. It is made only where the GGUF has one of
    the source's targets, since converters have changed over time. The source is then used up, unless it is `kept`.
    """

    label: str
    source: str
    steps: tuple[Step, ...]
    target: str = ""
    kept: bool = False


@dataclass(frozen=True)
class Drop:
    """Tensors that the converter leaves out. They matter after all where the original has a tensor `used_by`."""

    label: str
    names: str  # A regex, searched in the original's names.
    used_by: str = ""


@dataclass(frozen=True, eq=False)
class Tower:
    """A vision tower, which the converter moves to an mmproj file. That file names its kind as a `projector`."""

    projector: str
    renames: tuple[tuple[str, str], ...] = ()
    transforms: tuple[Transform, ...] = ()
    drops: tuple[Drop, ...] = ()
    swapped_once: bool = False  # Early files have `ffn_up` and `ffn_down` the wrong way round, which llama.cpp mends.


def divided(length: int, parts: int) -> int:
    if parts <= 0 or length <= 0 or length % parts:
        raise ValueError(f"{length} does not divide into {parts} parts")
    return length // parts


def from_each_group(length: int, groups: int, *spans: tuple[int, int]) -> list[range]:
    """The first span of every group, then the second of every group, and so on."""
    width = divided(length, groups)
    if not all(0 <= start < stop <= width for start, stop in spans):
        raise ValueError(f"a group of {width} has no such parts")
    return [range(first + start, first + stop) for start, stop in spans for first in range(0, length, width)]
