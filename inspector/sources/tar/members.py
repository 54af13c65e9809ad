"""Where the files of a tar lie. Their names are only ever keys: nothing is unpacked under them."""

import io
import posixpath
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from inspector.core import limits
from inspector.errors import FormatError, LimitError

BLOCK_BYTES = 512
MOST_MEMBERS = 20_000
_LONGEST_HEADER = 1 << 20
_LONGEST_NAME = 4096
_MOST_LINKS = 8

Read = Callable[[int, int], bytes]
"""Given an offset and a length."""


class Member(NamedTuple):
    offset: int
    size: int
    is_sparse: bool = False


@dataclass(frozen=True)
class Index:
    """`end` is where the last member stops."""

    members: dict[str, Member]
    end: int


class Stream(io.RawIOBase):
    """What the standard library reads archives from."""

    def __init__(self, read: Read) -> None:
        self._read, self._position = read, 0

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise tarfile.ReadError
        data = self._read(self._position, size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset < 0:
            raise tarfile.ReadError
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position


def is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[:BLOCK_BYTES], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def index(name: str, read: Read) -> Index:
    members: dict[str, Member] = {}
    links: dict[str, str] = {}
    end, last, spent = 0, "its start", 0

    def counted(offset: int, length: int) -> bytes:
        nonlocal spent
        spent += length
        limits.enforce(name, "or more bytes of headers", spent, limits.HEADER_BYTES)
        return read(offset, length)

    try:
        with tarfile.open(fileobj=Stream(counted), mode="r:", encoding="utf-8", errors="replace") as archive:
            for count, info in enumerate(archive, 1):
                if count > MOST_MEMBERS:
                    raise LimitError(f"{name} has more than the limit of {MOST_MEMBERS:,} members. Unpack it first.")
                if info.size < 0 or archive.offset <= end or len(info.name + info.linkname) > _LONGEST_NAME:
                    break
                end, last = archive.offset, _tidied(info.name)
                _record(last, info, members, links)
        is_whole = read(end, BLOCK_BYTES) == bytes(BLOCK_BYTES)
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError):
        is_whole = False
    # Nothing tells what else it held, such as the last ranks or a config, so what is left cannot be judged.
    if not is_whole:
        what = "is damaged" if read(end + BLOCK_BYTES - 1, 1) else "is truncated"
        raise FormatError(
            f"{name} {what}, in or after {last}. Download it again, or unpack what is left and open that."
        )
    for path, target in links.items():
        for _ in range(_MOST_LINKS):
            target = links.get(target, target)
        if target in members:
            members[path] = members[target]
    return Index(members, end)


def _record(path: str, info: tarfile.TarInfo, members: dict[str, Member], links: dict[str, str]) -> None:
    """A later member replaces an earlier one of its name. A link leads only to other members."""
    members.pop(path, None)
    links.pop(path, None)
    if path.split("/")[0] in (".", ".."):
        return
    if info.isreg():
        members[path] = Member(info.offset_data, info.size, info.issparse())
    elif info.islnk() and (target := members.get(_tidied(info.linkname))):
        members[path] = target
    elif info.issym():
        links[path] = posixpath.normpath(posixpath.join(posixpath.dirname(path), info.linkname))


def _tidied(name: str) -> str:
    return posixpath.normpath(name.lstrip("/"))
