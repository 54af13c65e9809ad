"""The files in a tar, as ranges of the archive wherever that lies."""

import posixpath
from contextlib import AbstractContextManager

from inspector.core import words
from inspector.core.bytefile import ByteFile, Link
from inspector.core.job import Job
from inspector.core.names import natural_sorted
from inspector.errors import AmbiguousSourceError, FormatError, MissingFileError, NotFoundError
from inspector.sources.access import Access
from inspector.sources.base import ListedSource, Listing, Source
from inspector.sources.header import HeaderReader
from inspector.sources.tar import INSIDE, compressed, may_be_tar, members
from inspector.sources.tar.members import Index, Member

_AHEAD_BYTES = 8 << 10
_EARLY_PYTORCH = {"sys_info", "pickle", "tensors", "storages"}


class MemberFile(ByteFile):
    """`content` is the `archive` itself, or its unpacked copy."""

    def __init__(self, name: str, member: Member, archive: ByteFile, content: ByteFile) -> None:
        self.name = name
        self.archive = archive
        self._member = member
        self._content = content

    @property
    def link(self) -> Link:  # type: ignore[override]
        return self._content.link

    def size(self, job: Job) -> int:
        return self._member.size

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        length = self._within(offset, len(buffer))
        return length and self._content.read_into(self._member.offset + offset, buffer[:length], job)

    def peek(self, offset: int, length: int, job: Job) -> bytes:
        length = self._within(offset, length)
        return self._content.peek(self._member.offset + offset, length, job) if length else b""

    def holding(self, offset: int, length: int, job: Job) -> AbstractContextManager[None]:
        return self._content.holding(self._member.offset + offset, self._within(offset, length), job)

    def identity(self, job: Job) -> str | None:
        archive = self.archive.identity(job)
        return archive and f"{archive}\0tar\0{self._member.offset}\0{self._member.size}"

    def prove_access(self, job: Job) -> None:
        self.archive.prove_access(job)

    def keep_offline(self, job: Job) -> None:
        self.archive.keep_offline(job)

    def _within(self, offset: int, length: int) -> int:
        if self._member.is_sparse:
            raise FormatError(f"{self.name} is a sparse member of {self.archive.name}. Unpack the archive first.")
        return max(min(length, self._member.size - offset), 0)


class TarSource(ListedSource):
    def __init__(self, outer: Source, path: str, content: ByteFile, index: Index, inside: str) -> None:
        super().__init__({name: member.size for name, member in index.members.items()})
        self._outer, self._path, self._content, self._members = outer, path, content, index.members
        # Most archives have everything in one folder.
        folders = [posixpath.dirname(name) for name in self.listing("", deep=True)]
        self._top = posixpath.commonpath(folders) if folders else ""
        self.target = inside or self._top
        self.title, self.commit = outer.title, outer.commit
        self.remote = outer.remote and content is outer.file(path)
        if inside and inside not in self._members and not self.listing(inside, deep=True):
            held = words.some(natural_sorted(self.listing("", deep=True)), 5)
            raise NotFoundError(f"{path} has no {inside}. It has {held}.")

    def address(self, path: str) -> str:
        archive = self._outer.address(self._path)
        return archive if path in ("", self._top) else f"{archive}{INSIDE}{path}"

    def listing(self, folder: str, *, deep: bool = False) -> Listing:
        """Without hidden files, as in a folder: macOS adds a `._model.safetensors` to each archive."""
        return {
            path: size
            for path, size in super().listing(folder, deep=deep).items()
            if "/." not in "/" + path.removeprefix(folder).removesuffix(".metadata")
        }

    def confirm_unchanged(self) -> None:
        self._outer.confirm_unchanged()

    def close(self) -> None:
        super().close()
        self._outer.close()

    def _open(self, path: str) -> ByteFile:
        if path not in self._members:
            return _Absent(path, self._path)
        return MemberFile(path, self._members[path], self._outer.file(self._path), self._content)


class _Absent(ByteFile):
    """As in a folder, a file that is not there fails only when it is read."""

    def __init__(self, name: str, archive: str) -> None:
        self.name = name
        self._archive = archive

    def size(self, job: Job) -> int:
        raise MissingFileError(f"{self.name} is missing from {self._archive}. Pack the whole folder again.")

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        return self.size(job)


def open_tar(outer: Source, path: str, inside: str, access: Access, job: Job) -> Source | None:
    """None if the file at `path` is no tar of files."""
    file = outer.file(path)
    reader = HeaderReader(file, access.cache, job)
    head = reader.read(0, members.BLOCK_BYTES)
    if members.is_tar(head):
        ahead = _AHEAD_BYTES if outer.remote else 0
        with job.phase(f"Listing {path}"):
            index = members.index(path, lambda offset, length: reader.read(offset, length, ahead))
        reader.save()
        found: tuple[ByteFile, Index] | None = file, index
    else:
        found = compressed.unpacked(file, head, access.public, job)
    if not found or found[1].members.keys() == _EARLY_PYTORCH:
        return None
    return TarSource(outer, path, *found, inside)


def only_tar_in(folder: Source, access: Access, job: Job) -> Source | None:
    """For a folder or repo without other weights, as NeMo's are."""
    listing = {} if isinstance(folder, TarSource) else folder.listing(folder.target, deep=True)
    paths = natural_sorted(filter(may_be_tar, listing))
    if len(paths) > 1:
        choices = tuple((folder.address(path), listing[path]) for path in paths)
        lines = "".join(f"\n  {address}  ({words.size(size)})" for address, size in choices[:50])
        raise AmbiguousSourceError(f"{folder.title} holds {len(paths):,} archives. Open one:{lines}", choices)
    return open_tar(folder, paths[0], "", access, job) if paths else None
