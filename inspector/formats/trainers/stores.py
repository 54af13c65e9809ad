"""Where Orbax keeps the value of a key: in a file of that name, or somewhere in an OCDBT database.

tensorstore decodes the database's index. It is handed the bytes in memory, and so never opens a file or a connection.
"""

import io
import posixpath
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from inspector.core import limits, optional
from inspector.errors import FormatError
from inspector.formats.split.group import Folder
from inspector.sources.base import sibling

MANIFEST = "manifest.ocdbt"
_NODE_HEADER_BYTES = 14
_MOST_INDEX_BYTES = 512 << 20


class Value(NamedTuple):
    """A range of `file`, or of `held` if the index has the bytes itself. With a `problem` it cannot be read."""

    file: str
    offset: int
    length: int
    held: bytes | None = None
    problem: str | None = None

    def read(self, folder: Folder) -> bytes:
        if self.problem:
            raise FormatError(self.problem)
        if self.held is not None:
            return self.held[self.offset : self.offset + self.length]
        limits.enforce(self.file, "bytes in one part of its index", self.length, limits.HEADER_BYTES)
        reader = folder.header(self.file, first_read=1)
        data = reader.read(self.offset, self.length)
        reader.save()
        return data


Store = Callable[[str], Value | None]


def _size(folder: Folder, index: str, relative: str) -> tuple[str, int | None]:
    """The path that is meant, and the file's size if it exists."""
    path = sibling(index, relative)
    if path is None or not folder.source.confined(path, index):
        raise FormatError(f"{index} leads to {relative[:200]}, outside its folder. That is never followed.")
    if not folder.has(path):
        return path, None
    size = folder.source.known_size(path)
    return path, folder.source.file(path).size(folder.job) if size is None else size


def in_files(index: str, folder: Folder) -> Store:
    def find(key: str) -> Value | None:
        path, size = _size(folder, index, key)
        return None if size is None else Value(path, 0, size)

    return find


def in_database(index: str, folder: Folder) -> Store:
    try:
        return _Database(index, folder).values().get
    except (ValueError, KeyError, IndexError):
        name = posixpath.join(posixpath.dirname(index), MANIFEST)
        raise FormatError(f"{name} or a part of its index is damaged. Copy the checkpoint again.") from None


class _Database:
    def __init__(self, index: str, folder: Folder) -> None:
        self._tensorstore = optional.require("tensorstore", "orbax", "Reading an Orbax checkpoint")
        self._zstandard = optional.require("zstandard", "orbax", "Reading an Orbax checkpoint")
        self._memory = self._tensorstore.KvStore.open("memory://").result()
        self._index, self._folder = index, folder
        self._sizes: dict[str, tuple[str, int | None]] = {}
        self._decoded = 0

    def values(self) -> dict[str, Value]:
        manifest = in_files(self._index, self._folder)(MANIFEST)
        if not manifest:
            raise FormatError(
                f"{self._index} has no {MANIFEST} beside it: the save did not finish, or a file was lost."
            )
        root = self._decode(MANIFEST, manifest.read(self._folder))["versions"][-1]["root"]
        pending, seen = [(root["location"], b"")] if "location" in root else [], set()
        values = {}
        for location, prefix in pending:
            self._folder.job.check()
            if location in seen:
                raise ValueError
            seen.add(location)
            relative, node = self._locate(location)
            moved = f"{location.rsplit(':', 2)[0]}:0:{node.length}"
            for entry in self._decode(relative, node.read(self._folder), moved)["entries"]:
                if "location" in entry:
                    pending.append((entry["location"], prefix + entry["subtree_common_prefix"]))
                elif (held := entry.get("inline_value")) is not None:
                    values[(prefix + entry["key"]).decode()] = Value(node.file, 0, len(held), held)
                else:
                    values[(prefix + entry["key"]).decode()] = self._locate(entry["indirect_value"])[1]
            limits.enforce(self._index, "or more chunks", len(values) + len(pending), limits.ARRAY_ITEMS)
        return values

    def _locate(self, location: str) -> tuple[str, Value]:
        _, base, name, offset, length = location.split(":")
        relative = unquote(base + name)
        if relative not in self._sizes:
            self._sizes[relative] = _size(self._folder, self._index, relative)
        (path, size), problem = self._sizes[relative], None
        if size is None or int(offset) + int(length) > size:
            problem = f"{path} is {'missing' if size is None else 'truncated'}."
        return relative, Value(path, int(offset), int(length), problem=problem)

    def _decode(self, relative: str, data: bytes, location: str | None = None) -> Any:
        self._decoded += len(data)
        # tensorstore would decompress a node whole, whatever its size.
        with suppress(self._zstandard.ZstdError):
            stream = self._zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data[_NODE_HEADER_BYTES:-4]))
            while self._decoded <= _MOST_INDEX_BYTES and (part := stream.read(1 << 20)):
                self._decoded += len(part)
        limits.enforce(self._index, "or more bytes of index", self._decoded, _MOST_INDEX_BYTES)
        self._memory[relative] = data
        return self._tensorstore.ocdbt.dump(self._memory, location).result()
