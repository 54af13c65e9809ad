"""Where ZeRO puts each parameter in the ranks' flat partitions, and the tensors that follow from it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from inspector.core import dtypes, limits
from inspector.core.manifest import Entry, Piece, Shape
from inspector.errors import FormatError
from inspector.formats.split.joining import flat_pieces

MOST_RUNS = 1_000_000


class Run(NamedTuple):
    """`length` values of a parameter from its `start`, which lie at `offset` in a rank's partition of a group."""

    start: int
    length: int
    rank: int
    group: int
    offset: int


class Layout(NamedTuple):
    """`sizes` are the lengths of each group's partitions, with their padding."""

    runs: dict[str, list[Run]]
    sizes: list[int]

    def needs(self) -> dict[tuple[int, int], int]:
        """How many values a rank's partition of a group has at least. Padding at its end may be left out."""
        return {(run.rank, run.group): run.offset + run.length for runs in self.runs.values() for run in runs}


def by_group(groups: Sequence[Mapping[str, Shape]], paddings: Sequence[Sequence[int]], ranks: int, file: str) -> Layout:
    """Stages 1 and 2 lay a group's parameters end to end, and cut the whole into equal parts of even length."""
    layout = Layout({}, [])
    for group, shapes in enumerate(groups):
        gaps = paddings[group] if group < len(paddings) else [0] * len(shapes)
        if len(gaps) != len(shapes) or not all(type(gap) is int and 0 <= gap < 1 << 16 for gap in gaps):
            raise FormatError(f"{file} lists other parameters than the ranks' partitions hold.")
        size = 2 * -(-(sum(map(math.prod, shapes.values())) + sum(gaps)) // (2 * ranks))
        layout.sizes.append(size)
        limits.enforce(file, "partitions", len(layout.sizes) * ranks, MOST_RUNS)
        begin = 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            layout.runs[name], position, end = [], begin, begin + math.prod(shape)
            while position < end:
                rank, offset = divmod(position, size)
                length = min(size - offset, end - position)
                layout.runs[name].append(Run(position - begin, length, rank, group, offset))
                position += length
            begin = end + gap
    return layout


def by_parameter(shapes: Mapping[str, Shape], sizes: Sequence[int], ranks: int, file: str) -> Layout:
    """Stage 3 cuts each parameter into equal parts. A rank lays its parts end to end, in sub-groups of `sizes`."""
    limits.enforce(file, "parts of parameters", len(shapes) * ranks, MOST_RUNS)
    layout, group, offset = Layout({}, list(sizes)), 0, 0
    shares = [-(-math.prod(shape) // ranks) for shape in shapes.values()]
    if sum(shares) != sum(sizes):
        raise FormatError(f"{file} lists other parameters than the ranks' partitions hold.")
    for (name, shape), share in zip(shapes.items(), shares, strict=True):
        while share and offset == sizes[group]:
            group, offset = group + 1, 0
        if share and offset + share > sizes[group]:
            raise FormatError(f"{file} lists its parameters in another order than the ranks' partitions hold them.")
        layout.runs[name] = list(equal_parts(shape, ranks, group, offset))
        offset += share
    return layout


def equal_parts(shape: Shape, ranks: int, group: int = 0, offset: int = 0) -> Iterator[Run]:
    count = math.prod(shape)
    share = -(-count // ranks)
    for rank, start in enumerate(range(0, count, share or 1)):
        yield Run(start, min(share, count - start), rank, group, offset)


def restored(name: str, shape: Shape, parts: Iterable[tuple[Run, Entry]], file: str) -> Entry:
    """Each run comes with the flat tensor that it lies in. The runs tile the parameter, so no hole is looked for."""
    parts = list(parts)
    dtype = next((flat.dtype for _, flat in parts if not flat.problem), dtypes.F32)
    pieces: list[Piece] = []
    for run, flat in parts:
        problem = flat.problem
        if not problem and (flat.dtype != dtype or flat.strides not in (None, (1,)) or len(flat.shape) != 1):
            problem = f"{flat.file} holds {flat.name} in another form than the other ranks do."
        elif not problem and run.offset + run.length > flat.numel:
            problem = f"{flat.file} holds too few values in {flat.name}."
        offset = flat.offset + dtype.nbytes(run.offset)
        part = flat._replace(dtype=dtype, shape=(run.length,), offset=offset, problem=problem)
        pieces += flat_pieces(shape, run.start, part)
    problem = next((piece.entry.problem for piece in pieces if piece.entry.problem), None)
    return Entry(name, dtype, shape, file, 0, dtype.nbytes(math.prod(shape)), problem=problem, pieces=tuple(pieces))
