"""Pieces that lie end to end in their tensor, as they do when ranks share out its rows."""

import math
from operator import mul
from typing import NamedTuple

from inspector.checkpoint.stored import is_plain
from inspector.core.manifest import Entry, Shape
from inspector.core.windows import Window
from inspector.formats.archive import Member


class Run(NamedTuple):
    """A piece that holds the tensor's bytes from `start` to `stop`.

    They follow `front`, which is expected at `offset` of its file. Without a `front` the piece must be located.
    """

    start: int
    stop: int
    number: int
    offset: int
    front: bytes | None


def of(whole: Entry) -> list[Run]:
    """In order. Empty unless every piece is one."""
    if whole.problem or not whole.shape:
        return []
    steps = [whole.dtype.nbytes(math.prod(whole.shape[axis + 1 :])) for axis in range(len(whole.shape))]
    found, sizes = [], dict[Shape, int]()
    for number, (origin, entry, locator) in enumerate(whole.pieces):
        if not (size := sizes.get(entry.shape)):
            if not _is_unbroken(entry.shape, whole.shape):
                return []
            size = sizes[entry.shape] = entry.dtype.nbytes(entry.numel)
        offset, front, member = entry.offset, None if locator else b"", entry.container
        if isinstance(member, Member) and not (offset or locator) and size <= member.size:
            offset, front, member = member.header_offset, member.likely_header(), None
        if member or not is_plain(entry):
            return []
        start = sum(map(mul, origin, steps))
        found.append(Run(start, start + size, number, offset, front))
    return sorted(found)


def start_of(window: Window, shape: Shape) -> int | None:
    """The row-major position of its first value, if its values follow one another."""
    position = 0
    for axis, length in zip(window, shape, strict=True):
        if axis.step != 1:
            return None
        position = position * length + axis.start
    return position if _is_unbroken(tuple(map(len, window)), shape) else None


def _is_unbroken(part: Shape, shape: Shape) -> bool:
    first = next((axis for axis, length in enumerate(part) if length > 1), len(part))
    return part[first + 1 :] == shape[first + 1 :]
