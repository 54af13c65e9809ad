"""The safetensors files that `HuggingFaceStorageWriter` has each rank write. Their headers give each piece's origin."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Entry, Manifest, Piece
from inspector.errors import FormatError, InspectorError
from inspector.formats import checks, safetensors
from inspector.formats.split import joining
from inspector.formats.split.group import Folder, Group, SplitFormat
from inspector.sources.header import HeaderReader

UNKNOWN_RANKS = Rule(
    "unknown-ranks",
    "note",
    "files",
    "Safetensors shards do not say how many ranks wrote them. A warning if there is an odd number.",
    "Without the last rank's files, every tensor is just shorter.",
    "Compare that with the size of the run, or put the model's config.json beside the files.",
)

_NAMES = safetensors.RANK_SHARD
_MOST_FILES = 100_000


def _groups(paths: list[str]) -> Iterator[Group]:
    sets = defaultdict(list)
    for path in paths:
        sets[posixpath.dirname(path), _numbers(path)[2]].append(path)
    return (Group(own[0], tuple(own), _assemble) for own in sets.values())


def _numbers(path: str) -> tuple[int, int, int]:
    """The rank, the part of the model, and the number of parts. All count from 1."""
    found = _NAMES.search(path)
    assert found
    return int(found[1]), int(found[2]), int(found[3])


def _absent(files: Sequence[str]) -> list[str]:
    present, (_, _, parts) = set(map(_numbers, files)), _numbers(files[0])
    ranks = max(present)[0]
    if ranks * parts > _MOST_FILES:
        raise FormatError(f"{files[-1]} implies {ranks * parts:,} files; the limit is {_MOST_FILES:,}. Check its name.")
    return [
        posixpath.join(posixpath.dirname(files[0]), f"shard-{rank:05}-model-{part:05}-of-{parts:05}.safetensors")
        for rank in range(1, ranks + 1)
        for part in range(1, parts + 1)
        if (rank, part, parts) not in present
    ]


def _parse(reader: HeaderReader) -> tuple[Manifest, list[Piece]]:
    manifest = safetensors.parse(reader)
    origins = safetensors.origins(manifest.metadata)
    if unplaced := [entry.name for entry in manifest.entries if entry.name not in origins]:
        raise FormatError(f"{reader.name} does not say where its piece of {unplaced[0]} belongs.")
    reader.save()
    return manifest, [Piece(origins[entry.name], entry) for entry in manifest.entries]


def _assemble(group: Group, folder: Folder) -> Manifest:
    read = folder.read_each(group.files, _parse)
    damaged = {path: each for path, each in read.items() if isinstance(each, InspectorError)}
    sound = [each for each in read.values() if not isinstance(each, InspectorError)]
    if not sound:
        raise damaged[group.path]
    tensors = defaultdict(list)
    for piece in (piece for _, pieces in sound for piece in pieces):
        tensors[piece.entry.name].append(piece)
    entries = {name: _joined(name, pieces, group.path) for name, pieces in tensors.items()}
    causes = {path: f"{path} is missing." for path in _absent(group.files)}
    causes |= {path: str(error) for path, error in damaged.items()}
    lost = _lost(causes, damaged, [manifest.file for manifest, _ in sound], tensors, entries)
    blamed = {name: cause for cause, names in lost.items() for name in names}
    own = (checks.LONE_PIECE.code, checks.TRUNCATED.code, checks.BAD_ENTRY.code)
    findings = (
        *(joining.lost_rank(cause, names) for cause, names in lost.items()),
        *joining.findings([entry for name, entry in entries.items() if name not in blamed]),
        *(finding for manifest, _ in sound for finding in manifest.findings if finding.check not in own),
        *_doubt(group, tensors),
    )
    marked = tuple(entry._replace(problem=blamed.get(name, entry.problem)) for name, entry in entries.items())
    return Manifest("safetensors-dcp", group.path, sound[0][0].size, marked, findings=findings)


def _joined(name: str, pieces: Sequence[Piece], file: str) -> Entry:
    """No file has the whole shape, which is as far as the pieces reach."""
    ends = [tuple(map(sum, zip(piece.origin, piece.entry.shape, strict=False))) for piece in pieces]
    shape, first = tuple(map(max, zip(*ends, strict=False))), pieces[0].entry
    if not checks.is_shape(shape):
        return first._replace(file=file, problem=f"its pieces in {first.file} and the others lie past the limit.")
    return joining.joined(name, first.dtype, shape, pieces, file)


def _lost(
    causes: Mapping[str, str],
    damaged: Mapping[str, InspectorError],
    sound: Sequence[str],
    tensors: Mapping[str, Sequence[Piece]],
    entries: Mapping[str, Entry],
) -> dict[str, list[str]]:
    """A rank with no piece of a part writes no file for it, so an absent file is lost only if that shows."""
    ranks, most = {_numbers(path)[0] for path in sound}, max(map(len, tensors.values()), default=0)
    files, names = defaultdict(list), defaultdict(list)
    for path in sound:
        files[_numbers(path)[1]].append(path)
    for name, pieces in tensors.items():
        names[_numbers(pieces[0].entry.file)[1]].append(name)
    lost = {}
    for path, cause in causes.items():
        rank, part, _ = _numbers(path)
        is_last = all(_numbers(other)[0] < rank for other in files[part])
        spoilt = [
            name
            for name in names[part]
            if entries[name].problem
            or (is_last and len(tensors[name]) == len(files[part]) and (path in damaged or len(files[part]) < most))
        ]
        if spoilt or path in damaged or not files[part] or (rank not in ranks and most > 1):
            lost[cause] = spoilt
    return lost


def _doubt(group: Group, tensors: Mapping[str, Sequence[Piece]]) -> Iterator[Finding]:
    """Only a last piece that is shorter than all the others, and not empty, shows where the tensors end."""
    ranks = max(map(_numbers, group.files))[0]
    for pieces in tensors.values():
        *others, last = (piece.entry.numel for piece in pieces)
        if len(pieces) == ranks and len(set(others)) == 1 and 0 < last < others[0]:
            return
    fact = f"The shapes are right only if the run had {words.plural(ranks, 'rank')}, which the files do not record."
    yield UNKNOWN_RANKS.found(fact, severity="warning" if ranks % 2 else None)


DCP_SAFETENSORS = SplitFormat(_NAMES, _groups)
