"""One rank's `torch.save`, with its plain values as well as its tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inspector import formats
from inspector.core.manifest import Entry, Manifest
from inspector.errors import FormatError
from inspector.formats import archive, checks, pytorch
from inspector.formats.archive import Archive, Member
from inspector.formats.pytorch.contents import ArchiveReader, read_legacy
from inspector.formats.pytorch.unpickle import Call
from inspector.sources.header import HeaderReader

_LOCAL_HEADER_BYTES = 30
_AHEAD_BYTES = 256


@dataclass(frozen=True, eq=False)
class SavedRank:
    """`saved_as` is the name that torch was given for it, without the suffix, if the file tells."""

    manifest: Manifest
    root: Any
    saved_as: str
    reader: HeaderReader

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


def read(reader: HeaderReader) -> SavedRank:
    """A file that is cut short is lost as a whole."""
    head, folder = reader.read(0, 32), None
    if head.startswith(archive.MAGIC):
        zipped = Archive(reader)
        if zipped.truncated:
            raise FormatError(zipped.cut_short())
        if (folder := ArchiveReader.root_of(zipped)) is not None:
            contents = ArchiveReader(zipped, folder, with_rows=False).read()
    if folder is None:
        if not pytorch.is_pickle(head):
            raise FormatError(f"{reader.name} holds {formats.parse(reader).format}, and was not written by torch.save.")
        contents = read_legacy(reader, with_rows=False)
    named = checks.uniquely_named(found.entry for found in contents.found)
    entries, cut = checks.mark_truncated(named, reader.name, reader.size)
    if cut:
        raise FormatError(cut[0].message)
    manifest = Manifest(contents.format, reader.name, reader.size, tuple(entries), pickled=contents.pickled)
    return SavedRank(manifest, contents.root, (folder or "").rstrip("/"), reader)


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
