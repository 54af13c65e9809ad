"""Makes one entry of a tensor's pieces, and says where they fail to make a whole."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

import numpy as np

from inspector.core import windows, words
from inspector.core.dtypes import DType
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Entry, Piece, Shape

BAD_PIECES = Rule(
    "bad-pieces",
    "error",
    "files",
    "The pieces of a split tensor leave a hole, overlap, or do not fit it.",
    "Its values cannot be put together. Slices that avoid the place still open.",
    "Check that all the files are from the same save.",
)
LOST_RANK = Rule(
    "lost-rank",
    "error",
    "files",
    "A file of a split checkpoint is missing, cut short or damaged.",
    "Every tensor with a piece in it is incomplete. Slices that avoid those pieces still open.",
    "Copy it from the machine that wrote it, or use an earlier checkpoint.",
)

_MOST_CELLS = 1 << 24


def joined(name: str, dtype: DType, shape: Shape, pieces: Iterable[Piece], file: str) -> Entry:
    """`file` stands for the whole group. A piece whose file is lost has that for its entry's `problem`.

    Replicas are the caller's to drop: here a region that comes twice is an overlap.
    """
    kept = tuple(piece for piece in pieces if 0 not in piece.entry.shape)
    whole = Entry(name, dtype, shape, file, 0, dtype.nbytes(math.prod(shape)))
    is_usual = all(piece.entry.dtype is dtype for piece in kept) and _are_bands(kept, shape)
    if not is_usual and (misfit := next((piece for piece in kept if not _fits(piece, whole)), None)):
        part, place = misfit.entry, words.shape(misfit.origin)
        described = f"{part.dtype} {words.shape(part.shape)} at {place}"
        return whole._replace(problem=f"its piece in {part.file}, {described}, does not fit it.")
    problem = next((piece.entry.problem for piece in kept if piece.entry.problem), None)
    return whole._replace(pieces=kept, problem=problem or (None if is_usual else _gap_in(kept, shape)))


def flat_pieces(shape: Shape, start: int, flat: Entry) -> Iterator[Piece]:
    """The pieces for a dense run of values, which begins at the row-major position `start` of a tensor."""
    offset = flat.offset
    for window in windows.flat_span(shape, start, start + flat.numel):
        nbytes = flat.dtype.nbytes(windows.count_of(window))
        entry = flat._replace(shape=windows.shape_of(window), offset=offset, nbytes=nbytes, strides=None)
        yield Piece(tuple(axis.start for axis in window), entry)
        offset += nbytes


def findings(entries: Sequence[Entry]) -> list[Finding]:
    """One for each cause, which names the tensors that it spoils."""
    lost, found = defaultdict(list), []
    for entry in (entry for entry in entries if entry.problem):
        causes = dict.fromkeys(piece.entry.problem for piece in entry.pieces if piece.entry.problem)
        for cause in causes:
            lost[cause].append(entry.name)
        if not causes:
            found.append(BAD_PIECES.found(f"{entry.name} cannot be read: {entry.problem}", entry.name))
    return [*(lost_rank(cause, names) for cause, names in lost.items()), *found]


def lost_rank(cause: str, names: Sequence[str]) -> Finding:
    """`cause` is a sentence that names the file."""
    tensors = f" It has pieces of {words.plural(len(names), 'tensor')}: {words.some(names)}." if names else ""
    return LOST_RANK.found(cause + tensors, others=names)


def _fits(piece: Piece, whole: Entry) -> bool:
    shape = piece.entry.shape
    if piece.entry.dtype != whole.dtype or not len(piece.origin) == len(shape) == len(whole.shape):
        return False
    return all(
        0 <= start <= size - length for start, length, size in zip(piece.origin, shape, whole.shape, strict=True)
    )


def _gap_in(pieces: Sequence[Piece], shape: Shape) -> str | None:
    """Cuts the tensor along every piece's edges, and counts the pieces in each cell."""
    if not math.prod(shape):
        return None
    ends = [
        [(each.origin[axis], each.origin[axis] + each.entry.shape[axis]) for each in pieces]
        for axis in range(len(shape))
    ]
    edges = [sorted({0, size, *(end for pair in own for end in pair)}) for size, own in zip(shape, ends, strict=True)]
    if math.prod(map(len, edges)) > _MOST_CELLS:
        return f"its pieces cut it into more than the limit of {_MOST_CELLS:,} cells."
    places = [{edge: place for place, edge in enumerate(own)} for own in edges]
    cells = [
        tuple(slice(place[own[number][0]], place[own[number][1]]) for place, own in zip(places, ends, strict=True))
        for number in range(len(pieces))
    ]
    counts = np.zeros([len(own) - 1 for own in edges], np.int32)
    for cell in cells:
        counts[cell] += 1
    if (counts == 1).all():
        return None
    worst = windows.unravel(int((counts != 1).argmax()), counts.shape)
    region = ", ".join(f"{own[place]}:{own[place + 1]}" for own, place in zip(edges, worst, strict=True))
    files = [
        piece.entry.file
        for piece, cell in zip(pieces, cells, strict=True)
        if all(axis.start <= place < axis.stop for axis, place in zip(cell, worst, strict=True))
    ]
    if files:
        return f"its pieces in {words.some(files)} overlap at [{region}]."
    others = words.some(list(dict.fromkeys(piece.entry.file for piece in pieces)))
    return f"no piece holds [{region}] of it." + (f" The rest is in {others}." if pieces else "")


def _are_bands(pieces: Sequence[Piece], shape: Shape) -> bool:
    """The usual case, and quick to see: whole rows, one band after another."""
    if not shape:
        return False
    end, rest, zeros = 0, shape[1:], (0,) * (len(shape) - 1)
    for origin, entry, _ in sorted(pieces, key=itemgetter(0)):
        if not entry.shape or origin != (end, *zeros) or entry.shape[1:] != rest:
            return False
        end += entry.shape[0]
    return end == shape[0]
