"""`torch.distributed.checkpoint`: a `.metadata` that places every piece in the ranks' `.distcp` files."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from operator import or_

from inspector.core import words
from inspector.core.manifest import Entry, Manifest, Piece, Shape
from inspector.errors import InspectorError, MissingFileError
from inspector.formats import checks
from inspector.formats.pytorch.blobs import Blob
from inspector.formats.split import dcp_metadata, items, joining
from inspector.formats.split.dcp_metadata import Described, Metadata, Stored
from inspector.formats.split.group import Folder, Group, SplitFormat

_NAMES = re.compile(r"(?:^|/)(?:(?:__\d{1,6})?\.metadata|[^/]+\.distcp)$")
_RANK = re.compile(r"__(\d{1,6})(?:_\d+\.distcp|\.metadata)")
_COMPANIONS = ("meta.pt", "common.pt")
"""Where Lightning and Megatron keep what is not sharded."""
_BLOB = Blob()


def _groups(paths: list[str]) -> Iterator[Group]:
    folders = defaultdict(list)
    for path in paths:
        folders[posixpath.dirname(path)].append(path)
    for folder, own in folders.items():
        index = posixpath.join(folder, ".metadata")
        files = tuple(dict.fromkeys([*_indexes(index, own), *own]))
        yield Group(index if index in own else own[0], files, _assemble, is_index=index in own)


def _indexes(index: str, paths: list[str] | tuple[str, ...]) -> list[str]:
    """With `use_collectives=False`, each rank writes metadata of its own."""
    if index in paths or not any(path.endswith(".metadata") for path in paths):
        return [index]
    ranks = {int(found[1]) for path in paths if (found := _RANK.fullmatch(posixpath.basename(path)))}
    return [posixpath.join(posixpath.dirname(index), f"__{rank}.metadata") for rank in sorted(ranks)]


def _assemble(group: Group, folder: Folder) -> Manifest:
    here = posixpath.dirname(group.path)
    indexes = _indexes(posixpath.join(here, ".metadata"), group.files)
    absent = [path for path in indexes if not folder.has(path)]
    if absent == indexes:
        raise MissingFileError(
            f"{absent[0]} is missing, and only it names and places the pieces in {words.some(group.files[1:])}. "
            "It is written last, so the save may not have finished. Copying with `*` also leaves it behind."
        )
    metadata = _merged([dcp_metadata.read(folder.header(path)) for path in indexes if path not in absent])
    pieces = _Pieces(metadata, folder, group.path)
    entries = tuple(pieces.entry(name, described) for name, described in metadata.tensors.items())
    unknown = [entry for entry in entries if entry.dtype.kind == "unknown"]
    told = {piece.entry.problem for entry in entries if entry.problem for piece in entry.pieces}
    untold = [*(f"{path} is missing." for path in absent), *(each for each in pieces.lost.values() if each not in told)]
    findings = (
        *joining.findings([entry for entry in entries if entry.dtype.kind != "unknown"]),
        *(joining.lost_rank(cause, ()) for cause in untold),
        *checks.unreadable(unknown),
    )
    objects = {name: place for (name, origin), place in metadata.places.items() if origin is None}
    companions = [posixpath.join(here, name) for name in _COMPANIONS]
    return Manifest(
        "pytorch-dcp",
        group.path,
        metadata.size,
        entries,
        findings=findings,
        pickled=metadata.pickled,
        stored_pickles=partial(items.pickled, folder, objects),
        stored_metadata=partial(items.read, folder, objects, companions),
    )


def _merged(parts: list[Metadata]) -> Metadata:
    """Ranks that do not confer each save the replicas that they hold. The first is taken."""
    if len(parts) == 1:
        return parts[0]
    tensors: dict[str, Described] = {}
    for part in parts:
        for name, own in part.tensors.items():
            chunks = tensors.setdefault(name, own._replace(chunks=[])).chunks
            chunks += [chunk for chunk in own.chunks if chunk not in chunks]
    places = {key: place for part in reversed(parts) for key, place in part.places.items()}
    return Metadata(tensors, places, reduce(or_, (part.pickled for part in parts)), parts[0].size)


class _Pieces:
    def __init__(self, metadata: Metadata, folder: Folder, index: str) -> None:
        self._places, self._folder, self._index = metadata.places, folder, index
        ends: dict[str, int] = {}
        for file, offset, length in metadata.places.values():
            if offset + length > ends.get(file, -1):
                ends[file] = offset + length
        self._sizes = folder.sizes(list(ends))
        self.lost = {
            file: f"{file} is missing." if size is None else f"{file} is truncated: {size:,} of {ends[file]:,} bytes."
            for file, size in self._sizes.items()
            if size is None or size < ends[file]
        }
        self._safetensors: dict[str, Mapping[str, Entry]] = {}

    def entry(self, name: str, described: Described) -> Entry:
        dtype, shape, chunks = described
        if dtype.kind == "unknown":
            return Entry(name, dtype, shape, self._index, 0, 0, problem=f"its dtype {dtype} is not supported.")
        pieces = (
            self._piece(Entry(name, dtype, size, *place), origin, place)
            for origin, size in chunks
            if 0 not in size and (place := self._places.get((name, origin)))
        )
        return joining.joined(name, dtype, shape, pieces, self._index)

    def _piece(self, entry: Entry, origin: Shape, place: Stored) -> Piece:
        if place.file in self.lost and place.offset + place.length > (self._sizes[place.file] or 0):
            return Piece(origin, entry._replace(problem=self.lost[place.file]))
        if place.length == math.prod(entry.shape) * entry.dtype.block_bytes:
            return Piece(origin, self._in_safetensors(entry))
        return Piece(origin, entry, _BLOB)

    def _in_safetensors(self, wanted: Entry) -> Entry:
        """With that serialisation the metadata has bare lengths and no true offsets, so the file's header decides."""
        file = wanted.file
        if file not in self._safetensors:
            parsed = self._folder.parse_each([file])[file]
            self._safetensors[file] = {} if isinstance(parsed, InspectorError) else {e.name: e for e in parsed.entries}
        found = self._safetensors[file].get(wanted.name)
        if found and found.shape == wanted.shape:
            return found
        return wanted._replace(problem=f"{file} does not hold the pieces that the metadata says.")


DCP = SplitFormat(_NAMES, _groups)
