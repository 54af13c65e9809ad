"""Bytes that are not simply a range of the file."""

from dataclasses import dataclass, field

from inspector.bytefile import ByteFile, MemoryFile
from inspector.dtypes import Array, from_numpy
from inspector.manifest import Entry


@dataclass(frozen=True, eq=False)
class Inline:
    """Values that were part of the header, so they are in memory already."""

    data: bytes = field(repr=False)

    def open(self, file: ByteFile) -> ByteFile:
        return MemoryFile(file.name, self.data)

    def span(self) -> None:
        return None


def inline_entry(name: str, file: str, values: Array) -> Entry:
    dtype = from_numpy(values.dtype)
    assert dtype
    return Entry(name, dtype, values.shape, file, 0, values.nbytes, container=Inline(values.tobytes()))
