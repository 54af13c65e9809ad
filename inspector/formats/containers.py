"""Bytes that are not simply a range of the file."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol

from inspector.core.bytefile import ByteFile, Link, MemoryFile
from inspector.core.dtypes import Array, from_numpy
from inspector.core.job import Job
from inspector.core.manifest import Entry
from inspector.sources.spool import Pull, SpooledFile, Spools


@dataclass(frozen=True, eq=False)
class Inline:
    """Values that were part of the header, so they are in memory already."""

    data: bytes = field(repr=False)

    def open(self, file: ByteFile) -> ByteFile:
        return MemoryFile(file.name, self.data)

    def span(self) -> None:
        return None


class Encoded(Hashable, Protocol):
    """A range of a file that can only be decoded from its start."""

    def decoder(self, file: ByteFile) -> Pull: ...

    def span(self) -> tuple[int, int]: ...


@dataclass(frozen=True)
class Packed:
    """Encoded bytes that unpack to `size`. All those of one file have the same `spools`."""

    part: Encoded
    size: int
    spools: Spools = field(repr=False, compare=False)

    def open(self, file: ByteFile) -> ByteFile:
        return _Unpacked(self, file)

    def span(self) -> tuple[int, int]:
        return self.part.span()


class _Unpacked(ByteFile):
    """Holds no copy itself, so any number of tensors can be open at once."""

    def __init__(self, packed: Packed, file: ByteFile) -> None:
        self.name = file.name
        self._packed = packed
        self._file = file

    @property
    def link(self) -> Link:  # type: ignore[override]
        return SpooledFile.link

    def size(self, job: Job) -> int:
        return self._packed.size

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        part = self._packed.part
        spool = self._packed.spools.get(part, self.name, self._packed.size, lambda: part.decoder(self._file))
        return spool.read_into(offset, buffer, job)


def inline_entry(name: str, file: str, values: Array) -> Entry:
    dtype = from_numpy(values.dtype)
    assert dtype
    return Entry(name, dtype, values.shape, file, 0, values.nbytes, container=Inline(values.tobytes()))
