"""What a layout is given to work with, and the checks that several layouts share."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from inspector.core import words
from inspector.core.dtypes import DTYPES, Array
from inspector.core.job import Job
from inspector.core.manifest import Entry, Shape
from inspector.core.views import Remembered
from inspector.core.windows import Values
from inspector.quant.scheme import Block
from inspector.quant.weight import BlockValues, Weight

_LONGEST_JSON = 1 << 16


class MismatchError(Exception):
    """The parts are quantised, but their real values cannot be known. The message finishes "because …"."""


class ContradictionError(MismatchError):
    """The layout is known, and the config says what its parts rule out."""


@dataclass(frozen=True)
class Parts:
    """The stored tensors of one weight by role. `module` is the name that configs know its layer by."""

    module: str
    entries: Mapping[str, Entry]
    config: Mapping[str, Any]
    metadata: Mapping[str, Any]
    open: Callable[[Entry], Values]
    peek: Callable[[Entry], Array]
    """Reads a part of a few bytes now."""
    model: Mapping[str, Any] = field(default_factory=dict)
    """The model's own config."""
    name: str = ""
    """The weight's name within its file."""
    beside: Callable[[str], Entry | None] = lambda parameter: None
    """Finds another parameter of the same layer, such as its bias."""

    @property
    def method(self) -> str:
        return str(self.config.get("quant_method") or "").lower()

    def __getitem__(self, role: str) -> Entry:
        if role not in self.entries:
            raise MismatchError(f"its {role} part is missing")
        return self.entries[role]

    def __contains__(self, role: str) -> bool:
        return role in self.entries

    def require_method(self, *known: str) -> None:
        if self.method not in known:
            raise MismatchError(f"the method `{self.method}` is not one that can be decoded with these parts")

    def json(self, role: str) -> Mapping[str, Any]:
        try:
            content = json.loads(self.peek(self[role]).tobytes()) if self[role].nbytes <= _LONGEST_JSON else None
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise MismatchError(f"{self[role].name} is not valid JSON")
        return content

    def view(self, entry: Entry, shape: Sequence[int] | None = None, dtype: str | None = None) -> Values:
        """The same bytes under another shape or type."""
        new = DTYPES[dtype] if dtype else entry.dtype
        shape = entry.shape if shape is None else tuple(shape)
        if shape == entry.shape and new.bits == entry.dtype.bits:
            return self.open(entry if new is entry.dtype else entry._replace(dtype=new))
        if new.nbytes(math.prod(shape)) != entry.nbytes or not _is_row_major(entry):
            raise misfit(entry, shape)
        return self.open(entry._replace(dtype=new, shape=shape, strides=None))

    def grid(self, entry: Entry, shape: Shape, block: Sequence[int] = (), dtype: str | None = None) -> BlockValues:
        """For a scale or zero point of the tensor, of its leading axes, or of the blocks that the config states."""
        counts, blocks = fit(entry, shape or (1,), block)
        return BlockValues(Remembered(self.view(entry, counts, dtype)), blocks)


def misfit(entry: Entry, expected: Sequence[int]) -> MismatchError:
    return MismatchError(
        f"{entry.name} is {entry.dtype} {words.shape(entry.shape)}, not the {words.shape(expected)} that fits"
    )


def expect(entry: Entry, shape: Sequence[int], kinds: Collection[str] = ()) -> Entry:
    if entry.shape != tuple(shape) or (kinds and entry.dtype.name not in kinds):
        raise misfit(entry, shape)
    return entry


def whole_number(value: Any, what: str) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise MismatchError(f"no config gives its {what}")
    return value


def blocks_in(length: int, block: int) -> int:
    return -(-length // block)


def fit(entry: Entry, shape: Shape, block: Sequence[int]) -> tuple[Shape, Shape]:
    """How many values `entry` has along each axis of the weight, and how many positions each of them covers.

    A block size is never found by dividing shapes: with a ragged last block that gives wrong values silently.
    """
    counts = entry.shape
    if entry.numel == 1:
        counts = (1,) * len(shape)
    elif len(counts) == 2 * len(shape) and set(counts[1::2]) == {1}:
        counts = counts[::2]
    elif counts == shape[: len(counts)]:
        counts += (1,) * (len(shape) - len(counts))
    if len(counts) == len(shape):
        if block and len(block) <= len(shape):
            blocks = (1,) * (len(shape) - len(block)) + tuple(block)
            if counts == tuple(map(blocks_in, shape, blocks)):
                return counts, blocks
        if all(count in (1, length) for count, length in zip(counts, shape, strict=True)):
            return counts, tuple(
                max(length, 1) if count == 1 else 1 for count, length in zip(counts, shape, strict=True)
            )
    stated = f"in blocks of {' × '.join(map(str, block))}" if block else "and no config gives a block size"
    raise (ContradictionError if block and len(counts) == len(shape) else MismatchError)(
        f"{entry.name} {words.shape(entry.shape)} does not fit a weight of {words.shape(shape)} {stated}"
    )


def granularity(grid: BlockValues) -> Block:
    counts, blocks = grid.part.base.shape, grid.blocks
    if math.prod(counts) == 1:
        return "tensor"
    if all(count == 1 or block == 1 for count, block in zip(counts, blocks, strict=True)):
        return "expert" if len(counts) == 3 and math.prod(counts[1:]) == 1 else "channel"
    sizes = tuple(block for block in blocks if block > 1)
    return sizes if len(sizes) == 1 else blocks[-2:]


def read_whole(part: Remembered, job: Job) -> Array:
    return part.read(tuple(map(range, part.base.shape)), job)


def _is_row_major(entry: Entry) -> bool:
    strides = entry.strides or ()
    return all(step == math.prod(entry.shape[axis + 1 :]) for axis, step in enumerate(strides) if entry.shape[axis] > 1)


@dataclass(frozen=True)
class Layout:
    """A way to store a weight. All endings follow one stem: `ending` gives the unquantised weight's name.

    `codes` and `scale` must both be stored for the layout to apply. `bind` returns None for tensors that only
    happen to have these names. Where that is common the layout is `uncertain`, and names alone hide no tensor.
    """

    ending: str
    roles: Mapping[str, tuple[str, ...]]
    bind: Callable[[Parts], Weight | None]
    uncertain: bool = False

    def among(self, last_parts: Collection[str]) -> "Layout | None":
        """Narrowed to the endings that occur, given the last dotted part of every name. None if it cannot apply."""

        def occurs(ending: str) -> bool:
            last = ending.rpartition(".")[2]
            return last in last_parts if "." in ending else any(part.endswith(last) for part in last_parts)

        roles = {role: kept for role, endings in self.roles.items() if (kept := tuple(filter(occurs, endings)))}
        return replace(self, roles=roles) if roles.keys() >= {"codes", "scale"} else None

    def find(self, name: str, stored: Collection[str]) -> dict[str, str] | None:
        """The stored names by role, if the weight `name` is stored in this layout."""
        if not (dotted := "." + name).endswith(self.ending):
            return None
        stem = dotted.removesuffix(self.ending)
        found = {}
        for role, endings in self.roles.items():
            for ending in endings:
                if (part := (stem + ending)[1:]) in stored:
                    found[role] = part
                    break
            else:
                if role in ("codes", "scale"):
                    return None
        return found
