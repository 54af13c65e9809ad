"""Puts a DTensor together from what each rank holds of it."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import NamedTuple

from inspector.core import words
from inspector.core.manifest import Entry, Piece, Shape
from inspector.formats import checks
from inspector.formats.archive import summed_member
from inspector.formats.pytorch.sharded import Layout
from inspector.formats.split import joining
from inspector.formats.split.rank_file import Local


class Lost(NamedTuple):
    """One of the files that cannot be read, and a sentence about them all."""

    file: str
    cause: str


class _Box(NamedTuple):
    origin: Shape
    shape: Shape
    inside: Shape
    """Its origin in the rank's own tensor."""


def joined(name: str, held: Sequence[Local], lost: Lost | None, file: str) -> tuple[Entry, tuple[str, str] | None]:
    """The whole tensor, and two files if their replicas of it differ."""
    layout = held[0].layout
    members = [each for each in held if each.coordinate is not None]
    first = (members or held)[0].entry
    whole = Entry(name, first.dtype, layout.shape, file, 0, first.dtype.nbytes(math.prod(layout.shape)))
    if problem := layout.problem or next(_contradictions(held), None):
        return whole._replace(problem=problem), None
    taken: dict[Shape, Local] = {}
    pieces, differing = list[Piece](), None
    for local in members:
        assert local.coordinate is not None
        place = _without_replicas(layout, local.coordinate)
        twin = taken.setdefault(place, local)
        differs = twin is not local and are_equal(twin.entry, local.entry) is False
        # Two ranks at one place of the mesh hold different tensors under one name: that is an overlap.
        if twin is local or (differs and twin.coordinate == local.coordinate):
            pieces += (Piece(box.origin, _part(local.entry, box)) for box in _boxes(layout, place)[1])
        elif differs:
            differing = twin.entry.file, local.entry.file
    if lost:
        absent = (box for place in _places(layout) if place not in taken for box in _boxes(layout, place)[1])
        pieces += (
            Piece(box.origin, Entry(name, first.dtype, box.shape, lost.file, 0, 0, problem=lost.cause))
            for box in absent
        )
    return joining.joined(name, first.dtype, layout.shape, pieces, file), differing


def are_equal(one: Entry, other: Entry) -> bool | None:
    """By the checksums of their archives, which cost no read. None if those cannot tell."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    first, second = summed_member(one.container), summed_member(other.container)
    if not one.nbytes:
        return True
    if not (first and second) or (one.offset, one.strides) != (other.offset, other.strides):
        return None
    if (first.crc, first.size) == (second.crc, second.size):
        return True
    return False if first.size == second.size == one.nbytes else None


def _contradictions(held: Sequence[Local]) -> Iterator[str]:
    for layout, coordinate, entry in held:
        if layout is not held[0].layout and layout != held[0].layout:
            yield f"{held[0].entry.file} and {entry.file} disagree on its shape or on how it is split."
        elif (
            coordinate is not None
            and (due := _boxes(layout, coordinate)[0]) != entry.shape
            and (entry.numel or math.prod(due))
        ):
            yield f"its piece in {entry.file} is {words.shape(entry.shape)}, where {words.shape(due)} is due."


def _without_replicas(layout: Layout, coordinate: Shape) -> Shape:
    cutting = {cut.mesh_axis for cut in layout.cuts}
    if len(cutting) == len(coordinate):
        return coordinate
    return tuple(place if axis in cutting else 0 for axis, place in enumerate(coordinate))


def _places(layout: Layout) -> list[Shape]:
    return sorted({_without_replicas(layout, each) for each in product(*map(range, layout.mesh))})


@lru_cache(maxsize=4096)
def _boxes(layout: Layout, coordinate: Shape) -> tuple[Shape, list[_Box]]:
    """The shape of a rank's own tensor, and the parts of the whole that lie side by side in it."""
    runs = layout.runs(coordinate)
    axes = [list(zip(own, accumulate(map(len, own), initial=0), strict=False)) for own in runs]
    boxes = [
        _Box(tuple(run.start for run, _ in box), tuple(len(run) for run, _ in box), tuple(start for _, start in box))
        for box in product(*axes)
    ]
    return tuple(sum(map(len, own)) for own in runs), boxes


def _part(local: Entry, box: _Box) -> Entry:
    if box.shape == local.shape:
        return local
    strides = local.strides or checks.row_major(local.shape)
    skipped = sum(start * stride for start, stride in zip(box.inside, strides, strict=True))
    offset, nbytes = local.offset + local.dtype.nbytes(skipped), local.dtype.nbytes(math.prod(box.shape))
    return local._replace(shape=box.shape, offset=offset, nbytes=nbytes, strides=strides)
