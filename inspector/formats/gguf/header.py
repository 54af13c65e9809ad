"""A GGUF's header as bytes: taken apart without decoding its values, and put together again."""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from inspector.formats.gguf import MAGIC
from inspector.formats.gguf.fields import CODES, TYPE_NAMES, Fields
from inspector.sources.header import HeaderReader

ARRAY_OF = "array of "
SCALAR_TYPES = tuple(name for name in TYPE_NAMES if name != "array")


class Description(NamedTuple):
    """Of a tensor. `layout` is its rank, axes and type as stored; `offset` counts from the start of the data."""

    name: bytes
    layout: bytes
    offset: int


@dataclass(frozen=True)
class Encoding:
    version: int
    big_endian: bool

    def number(self, code: str, value: Any) -> bytes:
        return struct.pack((">" if self.big_endian else "<") + code, value)

    def length(self, count: int) -> bytes:
        return self.number("I" if self.version == 1 else "Q", count)

    def string(self, text: bytes) -> bytes:
        return self.length(len(text)) + text

    def pair(self, key: str, kind: str, value: Any) -> bytes:
        """`kind` is as in `Metadata.types`. Raises `struct.error` or `OverflowError` for a number out of its range."""
        item = kind.removeprefix(ARRAY_OF)
        tag = self.number("I", TYPE_NAMES.index(item))
        if item == kind:
            return self.string(key.encode()) + tag + self._scalar(item, value)
        items = b"".join(self._scalar(item, each) for each in value)
        array = self.number("I", TYPE_NAMES.index("array"))
        return self.string(key.encode()) + array + tag + self.length(len(value)) + items

    def _scalar(self, kind: str, value: Any) -> bytes:
        return self.string(value.encode()) if kind == "string" else self.number(CODES[TYPE_NAMES.index(kind)], value)

    def header(self, pairs: Mapping[str, bytes], tensors: Iterable[Description]) -> bytes:
        """Without the padding that follows it."""
        described = [self.string(each.name) + each.layout + self.number("Q", each.offset) for each in tensors]
        counts = self.length(len(described)) + self.length(len(pairs))
        return b"".join((MAGIC, self.number("I", self.version), counts, *pairs.values(), *described))


@dataclass(frozen=True)
class RawHeader:
    """Each of `pairs` is a key with its type and value. So text that is no UTF-8, or a NaN's bits, survive a copy."""

    encoding: Encoding
    pairs: Mapping[str, bytes]
    tensors: tuple[Description, ...]
    size: int


def read(reader: HeaderReader) -> RawHeader:
    """Of a file that has been parsed."""
    fields = Fields(reader)
    cursor, count = fields.cursor, fields.length()
    encoding = Encoding(fields.version, fields.big_endian)
    start, pairs = cursor.position + len(encoding.length(0)), {}
    for key, _ in fields.pairs():
        pairs[key], start = reader.read(start, cursor.position - start), cursor.position
    tensors = []
    for _ in range(count):
        name, rank = cursor.read(fields.length()), fields.number("I")
        layout = encoding.number("I", rank) + cursor.read(rank * len(encoding.length(0)) + 4)
        tensors.append(Description(name, layout, fields.number("Q")))
    return RawHeader(encoding, pairs, tuple(tensors), cursor.position)
