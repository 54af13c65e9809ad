"""The typed values of a GGUF header."""

import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from inspector.core import limits
from inspector.errors import FormatError
from inspector.formats.cursor import Cursor, EndOfFileError
from inspector.sources.header import HeaderReader

CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
TYPE_NAMES = ("u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool", "string", "array", "u64", "i64", "f64")
_UNFOLDED, _SHOWN = 256, 8


@dataclass(frozen=True)
class FoldedArray:
    length: int
    first: tuple[Any, ...]

    def __str__(self) -> str:
        return f"[{', '.join(map(repr, self.first))}, … {self.length:,} items]"


class Metadata(dict[str, Any]):
    """`types` are those in the file, such as `u32` or `array of string`, which a Python value does not show.

    `spans` are the bytes of the file that each value takes.
    """

    def __init__(
        self, values: Mapping[str, Any], types: Mapping[str, str], spans: Mapping[str, tuple[int, int]] | None = None
    ) -> None:
        super().__init__(values)
        self.types, self.spans = types, spans or {}


class Fields:
    def __init__(self, reader: HeaderReader) -> None:
        self.cursor = Cursor(reader, 4)
        self._file = reader.name
        self.spans: dict[str, tuple[int, int]] = {}
        self.types: dict[str, str] = {}
        """Of the pairs read so far."""
        stored = self.cursor.read(4)
        self.big_endian = stored[:2] == b"\0\0"
        self._order = ">" if self.big_endian else "<"
        (self.version,) = struct.unpack(self._order + "I", stored)
        if self.version not in (1, 2, 3):
            raise FormatError(
                f"{reader.name} is GGUF version {self.version}; versions 1 to 3 can be read. "
                "Download it again, or update Weight Inspector."
            )
        self._length = struct.Struct(self._order + ("I" if self.version == 1 else "Q"))

    def number(self, code: str) -> Any:
        return struct.unpack(self._order + code, self.cursor.read(struct.calcsize(code)))[0]

    def length(self) -> int:
        return int(self._length.unpack(self.cursor.read(self._length.size))[0])

    def string(self) -> str:
        return self.cursor.read(self.length()).decode(errors="replace")

    def pairs(self, unfolded: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
        """The metadata. Long arrays are folded, but for those of the keys in `unfolded`."""
        count = self.length()
        limits.enforce(self._file, "metadata keys", count, limits.METADATA_KEYS)
        for _ in range(count):
            key, kind = self.string(), self.number("I")
            self.types[key] = self._type_name(kind)
            start, value = self.cursor.position, self.value(kind, fold=key not in unfolded)
            self.spans[key] = start, self.cursor.position
            yield key, value

    def _type_name(self, kind: int) -> str:
        kinds = [kind]
        if kind == _ARRAY:
            kinds.append(self.number("I"))
            self.cursor.position -= 4
        return " of ".join(TYPE_NAMES[each] if each < len(TYPE_NAMES) else "unknown" for each in kinds)

    def value(self, kind: int, fold: bool = True, depth: int = 0) -> Any:
        if kind in CODES:
            return self.number(CODES[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise FormatError(f"{self._file} has a damaged header: a value has type {kind}. Download it again.")
        limits.enforce(self._file, "levels of nesting", depth, limits.NESTING)
        kind, length = self.number("I"), self.length()
        limits.enforce(self._file, "items in one array", length, limits.ARRAY_ITEMS)
        if length > self.cursor.reader.size - self.cursor.position:
            raise EndOfFileError
        if not fold and kind == _STRING:
            return self._strings(length)
        if not fold and kind in CODES:
            layout = struct.Struct(f"{self._order}{length}{CODES[kind]}")
            return list(layout.unpack(self.cursor.read(layout.size)))
        if length <= _UNFOLDED or not fold:
            return [self.value(kind, fold, depth + 1) for _ in range(length)]
        first = tuple(self.value(kind, fold, depth + 1) for _ in range(_SHOWN))
        self._skip(kind, length - _SHOWN, depth)
        return FoldedArray(length, first)

    def _strings(self, count: int) -> list[str]:
        cursor, unpack, width = self.cursor, self._length.unpack_from, self._length.size
        found: list[str] = []
        while len(found) < count:
            # This one may fetch the next buffer; the loop then takes all that lie within it.
            found.append(self.string())
            buffer, place = cursor.buffer, cursor.position - cursor.start
            size = len(buffer)
            for _ in range(count - len(found)):
                start = place + width
                if start > size or (stop := start + unpack(buffer, place)[0]) > size:
                    break
                found.append(buffer[start:stop].decode("utf-8", "replace"))
                place = stop
            cursor.position = cursor.start + place
        return found

    def _skip(self, kind: int, count: int, depth: int) -> None:
        cursor = self.cursor
        if kind in CODES:
            cursor.position += count * struct.calcsize(CODES[kind])
        elif kind == _ARRAY:
            for _ in range(count):
                self.value(kind, True, depth + 1)
        else:
            # A vocabulary has 100,000 strings or more, so this loop stays inside one buffer as long as it can.
            unpack, width = self._length.unpack_from, self._length.size
            while count:
                place = cursor.need(width)
                buffer = cursor.buffer
                last = len(buffer) - width
                while count and place <= last:
                    place += width + unpack(buffer, place)[0]
                    count -= 1
                cursor.position = cursor.start + place
