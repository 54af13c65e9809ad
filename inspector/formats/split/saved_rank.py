"""One rank's `torch.save`, with its plain values as well as its tensors."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from inspector import formats
from inspector.core.manifest import Entry, Manifest
from inspector.errors import FormatError
from inspector.formats import archive, checks, pytorch
from inspector.formats.archive import Archive, Member
from inspector.formats.pytorch.contents import ArchiveReader, Contents, read_legacy
from inspector.formats.pytorch.unpickle import Call
from inspector.sources.header import HeaderReader

_LOCAL_HEADER_BYTES = 30
_AHEAD_BYTES = 256


@dataclass(frozen=True, eq=False)
class SavedRank:
    """`folder` is that of its archive's members."""

    manifest: Manifest
    root: Any
    folder: str
    reader: HeaderReader

    @property
    def saved_as(self) -> str:
        """The name that torch was given for the file, without its suffix, if it was given one."""
        return self.folder.rstrip("/")

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.manifest.entries}

    def under(self, prefix: str) -> dict[str, Entry]:
        return {name.removeprefix(prefix): entry for name, entry in self.entries.items() if name.startswith(prefix)}

    def placed(self, entry: Entry) -> Entry:
        """As a plain range of the file, so that each of many pieces need not look for its member again."""
        member = entry.container
        if not isinstance(member, Member):
            return entry
        header = self.reader.read(member.header_offset, _LOCAL_HEADER_BYTES, _AHEAD_BYTES)
        return entry._replace(container=None, offset=member.data_offset(header, entry.file) + entry.offset)

    def first_bytes(self, entry: Entry, most: int) -> bytes | None:
        """None where they take more than a plain read."""
        entry = self.placed(entry)
        return None if entry.container or entry.problem else self.reader.read(entry.offset, min(entry.nbytes, most))


class RankReader:
    """The ranks of a save mostly have the very same pickle, which this follows only once."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, SavedRank] = {}

    def read(self, reader: HeaderReader) -> SavedRank:
        """A file that is cut short is lost as a whole."""
        head = reader.read(0, 32)
        if pytorch.is_pickle(head):
            return _described(read_legacy(reader, with_rows=False), "", reader)
        if head.startswith(archive.MAGIC):
            zipped = Archive(reader)
            if zipped.truncated:
                raise FormatError(zipped.cut_short())
            folder = ArchiveReader.root_of(zipped)
            if folder is not None and f"{folder}data.pkl" in zipped.members:
                return self._read_zip(zipped, folder)
        raise FormatError(f"{reader.name} holds {formats.parse(reader).format}, and was not written by torch.save.")

    def _read_zip(self, zipped: Archive, folder: str) -> SavedRank:
        reader = zipped.reader
        members = {name.removeprefix(folder): member for name, member in zipped.members.items()}
        key = (
            hashlib.sha256(zipped.read(f"{folder}data.pkl")).digest(),
            members["byteorder"].crc if "byteorder" in members else None,
            tuple((name, member.size, member.method) for name, member in members.items()),
        )
        if not (twin := self._seen.get(key)):
            rank = _described(ArchiveReader(zipped, folder, with_rows=False).read(), folder, reader)
            if not any(member.method for member in members.values()):
                self._seen[key] = rank
            return rank

        def moved(entry: Entry) -> Entry:
            place = entry.container
            if isinstance(place, Member):
                place = members[place.name.removeprefix(twin.folder)]
            return entry._replace(file=reader.name, container=place)

        entries = tuple(map(moved, twin.manifest.entries))
        manifest = replace(twin.manifest, file=reader.name, size=reader.size, entries=entries)
        return SavedRank(manifest, twin.root, folder, reader)


def _described(contents: Contents, folder: str, reader: HeaderReader) -> SavedRank:
    named = checks.uniquely_named(found.entry for found in contents.found)
    entries, cut = checks.mark_truncated(named, reader.name, reader.size)
    if cut:
        raise FormatError(cut[0].message)
    manifest = Manifest(contents.format, reader.name, reader.size, tuple(entries), pickled=contents.pickled)
    return SavedRank(manifest, contents.root, folder, reader)


def mapping(value: Any) -> dict[Any, Any]:
    """A dict or an OrderedDict. Anything else is empty."""
    if isinstance(value, Call):
        return value.items
    return value if isinstance(value, dict) else {}


def sequence(value: Any) -> list[Any]:
    """A list, a tuple or a torch.Size. Anything else is empty."""
    if isinstance(value, Call) and value.path == "torch.Size" and isinstance(value.arguments, tuple):
        value = next(iter(value.arguments), None)
    return list(value) if isinstance(value, list | tuple) else []
