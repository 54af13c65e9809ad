"""Pieces that lie end to end in their tensor, as they do when ranks share out its rows."""

from operator import mul
from typing import NamedTuple

from inspector.checkpoint.stored import is_plain
from inspector.core.manifest import Entry, Shape
from inspector.core.windows import Window, flat_start, shape_of
from inspector.formats.archive import Member
from inspector.formats.checks import row_major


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
    steps = list(map(whole.dtype.nbytes, row_major(whole.shape)))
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
    is_unbroken = all(axis.step == 1 for axis in window) and _is_unbroken(shape_of(window), shape)
    return flat_start(window, shape) if is_unbroken else None


def _is_unbroken(part: Shape, shape: Shape) -> bool:
    first = next((axis for axis, length in enumerate(part) if length > 1), len(part))
    return part[first + 1 :] == shape[first + 1 :]
