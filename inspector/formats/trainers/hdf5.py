"""HDF5, as Keras writes it. h5py reads the structure only; values are read by range, like any others."""

import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from inspector.core import limits, optional, words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Entry, Manifest, Piece
from inspector.errors import FormatError, InspectorError
from inspector.formats import checks
from inspector.formats.archive import Archive
from inspector.formats.arrays import array_entry
from inspector.formats.containers import Inline, Packed
from inspector.formats.trainers import chunks
from inspector.sources.header import HeaderReader
from inspector.sources.spool import Spools

UNFOLLOWED_LINK = Rule(
    "unfollowed-link",
    "warning",
    "files",
    "An HDF5 file links to another file.",
    "Such a link can name any file on the machine, so it is never followed, and what it leads to is unchecked.",
    "Copy the data into the file itself.",
)

MAGIC = b"\x89HDF\r\n\x1a\n"
KERAS_MEMBER = "model.weights.h5"
_AHEAD = 4 << 10
_SCOPE_NUMBER = re.compile(r":\d+$")


class _Structure(io.RawIOBase):
    """What h5py reads through. HDF5 may turn a failed read into an error of its own, so the cause is kept."""

    def __init__(self, name: str, read: Callable[[int, int], bytes], size: int) -> None:
        self.name, self.size = name, size
        self.failure: InspectorError | None = None
        self._read = read
        self._position = self._consumed = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            self._consumed += len(buffer)
            limits.enforce(self.name, "bytes of structure", self._consumed, limits.HEADER_BYTES)
            data = self._read(self._position, max(min(len(buffer), self.size - self._position), 0))
        except InspectorError as error:
            self.failure = error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def parse(reader: HeaderReader) -> Manifest:
    structure = _Structure(reader.name, lambda offset, length: reader.read(offset, length, _AHEAD), reader.size)
    return _manifest(structure, reader, may_unpack=True)


def parse_keras(archive: Archive) -> Manifest:
    """A `.keras` file is a zip archive with the weights as one HDF5 member."""
    reader, member = archive.reader, archive.members[KERAS_MEMBER]
    if member.problem:
        raise FormatError(f"{KERAS_MEMBER} in {reader.name} cannot be read: {member.problem}")
    container = archive.container(member)
    start = member.data_offset(reader.read(member.header_offset, 64, _AHEAD), reader.name)

    def read(offset: int, length: int) -> bytes:
        if member.method:
            return container.open(reader.file).read(offset, length, reader.job)
        return reader.read(start + offset, length, _AHEAD)

    def inside(entry: Entry) -> Entry:
        pieces = tuple(piece._replace(entry=inside(piece.entry)) for piece in entry.pieces)
        return entry._replace(pieces=pieces) if pieces or entry.container else entry._replace(container=container)

    manifest = _manifest(_Structure(reader.name, read, member.size), reader, may_unpack=False)
    findings = (*archive.findings(0), *manifest.findings)
    return replace(manifest, format="keras", entries=tuple(map(inside, manifest.entries)), findings=findings)


def _manifest(structure: _Structure, reader: HeaderReader, may_unpack: bool) -> Manifest:
    h5py = optional.require("h5py", "keras", f"Reading {reader.name}, an HDF5 file,")
    walk = _Walk(h5py, reader, Spools() if may_unpack else None)
    try:
        with h5py.File(structure, "r") as root:
            listed = list(walk.entries(root, "", 0))
    except (OSError, RuntimeError, ValueError, KeyError, TypeError, OverflowError, SystemError) as error:
        if structure.failure:
            raise structure.failure from None
        state = "is truncated" if "truncated file" in str(error) else "is a damaged HDF5 file"
        raise FormatError(f"{reader.name} {state}, so no tensor can be found in it. Download it again.") from None
    if structure.failure:
        raise structure.failure
    named = checks.uniquely_named(listed)
    entries, truncation = checks.mark_truncated(named, reader.name, structure.size)
    findings: list[Finding] = [*truncation, *checks.unreadable(named)]
    if walk.outside:
        findings.append(UNFOLLOWED_LINK.found(f"In {reader.name}, {words.some(walk.outside)} lies in another file."))
    return Manifest("hdf5", reader.name, reader.size, tuple(entries), findings=tuple(findings))


class _Walk:
    def __init__(self, h5py: Any, reader: HeaderReader, spools: Spools | None) -> None:
        self.outside: list[str] = []
        self._h5py, self._file, self._job, self._spools = h5py, reader.name, reader.job, spools
        self._groups: set[Any] = set()
        self._count = 0

    def entries(self, group: Any, prefix: str, depth: int) -> Iterator[Entry]:
        limits.enforce(self._file, "levels of nesting", depth, limits.NESTING)
        self._groups.add(group.id)
        for key in group:
            self._advance(1)
            # TensorFlow ends a name with `:0`, and transformers spells a list's `layer.3` as `layer_._3`.
            name = prefix + _SCOPE_NUMBER.sub("", str(key)).replace("_._", ".")
            link = group.get(key, getlink=True)
            if isinstance(link, self._h5py.ExternalLink):
                self.outside.append(name)
            # A soft link is another name for what is listed anyway, and may lead through an external one.
            elif isinstance(link, self._h5py.HardLink):
                child = group[key]
                if isinstance(child, self._h5py.Dataset) and child.shape is not None:
                    yield from self._dataset(name, child)
                elif isinstance(child, self._h5py.Group) and child.id not in self._groups:
                    yield from self.entries(child, f"{name}.", depth + 1)

    def _advance(self, count: int) -> None:
        self._job.check()
        self._count += count
        limits.enforce(self._file, "or more groups, tensors and chunks", self._count, limits.TENSORS)

    def _dataset(self, name: str, dataset: Any) -> Iterator[Entry]:
        h5d, options = self._h5py.h5d, dataset.id.get_create_plist()
        layout = options.get_layout()
        if layout == h5d.VIRTUAL or options.get_external_count():
            self.outside.append(name)
            return
        entry = array_entry(name, self._file, dataset.dtype, dataset.shape, fortran=False)
        if dataset.dtype.kind in "OS":
            return  # Text, such as a vocabulary.
        if entry.problem or not entry.numel:
            yield entry
        elif layout == h5d.COMPACT and entry.nbytes == dataset.id.get_storage_size() < 1 << 16:
            yield entry._replace(container=Inline(dataset[...].tobytes()))
        elif layout == h5d.CHUNKED:
            filters = [options.get_filter(number)[0] for number in range(options.get_nfilters())]
            yield self._chunked(entry, dataset, filters)
        elif layout == h5d.CONTIGUOUS and (offset := dataset.id.get_offset()) is not None:
            yield entry._replace(offset=offset)
        else:
            yield entry._replace(problem="its values were never written. Save the file again.")

    def _chunked(self, entry: Entry, dataset: Any, filters: list[int]) -> Entry:
        spools = self._spools
        if filters and (filters != [self._h5py.h5z.FILTER_DEFLATE] or not spools):
            return entry._replace(problem="it has filters that cannot be undone here. Run `h5repack -f NONE` on it.")
        self._advance(dataset.id.get_num_chunks())
        size = entry.dtype.nbytes(math.prod(dataset.chunks))
        pieces: list[Piece] = []

        def add(chunk: Any) -> None:
            stored = entry._replace(offset=chunk.byte_offset)
            if filters and spools and not chunk.filter_mask:
                stored = entry._replace(
                    container=Packed(chunks.Chunk("zlib", chunk.byte_offset, chunk.size), size, spools)
                )
            pieces.append(chunks.piece(stored, tuple(chunk.chunk_offset), dataset.chunks))

        dataset.id.chunk_iter(add)
        return chunks.joined(entry, pieces)
