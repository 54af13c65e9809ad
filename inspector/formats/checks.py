"""Checks that every format's entries go through."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from inspector.core import limits, words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Entry, Shape

TRUNCATED = Rule(
    "truncated",
    "error",
    "files",
    "A file ends before its last tensor.",
    "The tensors past the cut are lost; those before it still open.",
    "Download it again.",
)
BAD_ENTRY = Rule(
    "bad-entry",
    "error",
    "files",
    "One tensor's shape, offsets or size make no sense.",
    "Loaders refuse the whole file; here the other tensors open.",
)
UNKNOWN_DTYPE = Rule(
    "unknown-dtype",
    "warning",
    "files",
    "A tensor has a type that cannot be decoded, or is a pickled object.",
    "Its values are not read, so nothing is known about them.",
)
DUPLICATE_KEY = Rule(
    "duplicate-key",
    "warning",
    "files",
    "A header repeats a name or key.",
    "Loaders differ in which one they take, or refuse the file.",
    "Loaders may refuse it; save it again.",
)
OVERLAP = Rule(
    "overlap",
    "error",
    "files",
    "Two tensors claim the same bytes, and are not views of one storage.",
    "One of them holds the other's values.",
    "Save the file again.",
)
TRAILING_BYTES = Rule(
    "trailing-bytes",
    "warning",
    "files",
    "Bytes follow the last tensor.",
    "An append or a resumed download went wrong, and strict loaders refuse the file.",
    "Strict loaders may refuse it.",
    fix="Writes the tensors again without them.",
)
MISSING_SHARD = Rule(
    "missing-shard",
    "error",
    "files",
    "A shard, or an ONNX file's external data, is absent.",
    "Its tensors are lost; the other files still open.",
)
LONE_PIECE = Rule(
    "lone-piece",
    "warning",
    "files",
    "The file that was opened is one piece of a split checkpoint.",
    "It holds only parts of the tensors, so nothing can be said of the model.",
    "Open the folder that holds all the pieces.",
)

_MOST_FINDINGS = 100


def is_shape(dims: Any) -> bool:
    if not isinstance(dims, list | tuple) or len(dims) > limits.RANK:
        return False
    count = 1
    for length in dims:
        if type(length) is not int or length < 0:
            return False
        count *= length or 1
    return count <= limits.VALUES


def extent(entry: Entry) -> int:
    """The bytes from an entry's first value to the end of its last."""
    if entry.strides is None or not math.prod(entry.shape):
        return entry.nbytes
    last = sum((length - 1) * stride for length, stride in zip(entry.shape, entry.strides, strict=True))
    return entry.dtype.nbytes(last + 1)


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def without_plain_strides(entry: Entry) -> Entry:
    """Values without strides are read on a shorter path."""
    return entry._replace(strides=None) if entry.strides == row_major(entry.shape) else entry


def lone_piece(file: str, detail: str = "") -> Finding:
    return LONE_PIECE.found(f"{file} is one piece of a checkpoint that is split by rank. {detail}".rstrip())


def unreadable(entries: Iterable[Entry]) -> list[Finding]:
    """A type that we do not know is our gap, not damage; every other problem is an error."""
    return [
        UNKNOWN_DTYPE.found(f"{entry.name} cannot be read: {entry.problem}", entry.name)
        if entry.dtype.kind == "unknown" and entry.dtype.name != "?"
        else BAD_ENTRY.found(f"{entry.name} cannot be read: {entry.problem}", entry.name)
        for entry in entries
        if entry.problem
    ]


def mark_truncated(entries: Sequence[Entry], file: str, size: int) -> tuple[list[Entry], list[Finding]]:
    """Flag the entries that run past the end of `file`; the rest stay readable."""
    ends = {
        place: end
        for place, entry in enumerate(entries)
        if entry.file == file and not entry.container and not entry.problem and entry.nbytes
        if (end := entry.offset + extent(entry)) > size
    }
    if not ends:
        return list(entries), []
    have, need = words.size(size), words.size(max(ends.values()))
    cause = f"{file} is truncated: " + (
        f"{have} of {need}." if have != need else f"{size:,} of {max(ends.values()):,} bytes."
    )
    marked = [entry._replace(problem=f"{cause}") if place in ends else entry for place, entry in enumerate(entries)]
    message = f"{cause} {words.plural(len(ends), 'tensor')} cannot be read."
    return marked, [TRUNCATED.found(message)]


def repeated(file: str, what: str, keys: Sequence[str]) -> list[Finding]:
    return [
        DUPLICATE_KEY.found(f"{file} repeats the {what} {key}.") for key, times in Counter(keys).items() if times > 1
    ][:_MOST_FINDINGS]


def uniquely_named(entries: Iterable[Entry]) -> list[Entry]:
    """A name that comes again gets `#2`, `#3` and so on, so that no tensor is hidden."""
    seen: Counter[str] = Counter()
    named = []
    for entry in entries:
        name = entry.name
        while seen[name]:
            seen[entry.name] += 1
            name = f"{entry.name}#{seen[entry.name]}"
        seen[name] += 1
        named.append(entry if name == entry.name else entry._replace(name=name))
    return named


def overlaps(entries: Iterable[Entry]) -> list[Finding]:
    """For formats in which no two tensors may share bytes."""
    findings, end, previous = [], 0, ""
    for offset, nbytes, name, file in sorted((e.offset, e.nbytes, e.name, e.file) for e in entries if e.nbytes):
        if offset < end:
            message = f"{name} overlaps {previous} in {file}, so one of them holds wrong values."
            findings.append(OVERLAP.found(message, name))
        if offset + nbytes > end:
            end, previous = offset + nbytes, name
    return findings[:_MOST_FINDINGS]
