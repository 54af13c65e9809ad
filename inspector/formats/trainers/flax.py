"""Flax's msgpack files. The `msgpack` package would read every array to reach the next, so this steps over them."""

import math
import re
import struct
from typing import Any

from inspector.core import dtypes, limits, words
from inspector.core.dtypes import DTYPES
from inspector.core.manifest import Entry, Manifest, Piece
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.cursor import Cursor, EndOfFileError
from inspector.formats.trainers import chunks
from inspector.sources.header import HeaderReader

BY_NUMPY_NAME = {dtype.numpy.name: dtype for dtype in DTYPES.values() if not dtype.unpack}

_MAP_WITH_A_TEXT_KEY = re.compile(rb"(?:[\x81-\x8f]|\xde..|\xdf....)(?:[\xa1-\xbf]|\xd9.)[\x20-\x7e]", re.DOTALL)
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_SIZED = {
    0xC4: ("bytes", 1),
    0xC5: ("bytes", 2),
    0xC6: ("bytes", 4),
    0xC7: ("ext", 1),
    0xC8: ("ext", 2),
    0xC9: ("ext", 4),
    0xD9: ("text", 1),
    0xDA: ("text", 2),
    0xDB: ("text", 4),
    0xDC: ("list", 2),
    0xDD: ("list", 4),
    0xDE: ("map", 2),
    0xDF: ("map", 4),
}
"""The kind of value that follows each of these bytes, and how many bytes give its length."""
_ARRAY_EXTENSIONS = (b"\x01", b"\x03")
_CHUNKED = "__msgpack_chunked_array__"
_LONGEST_TEXT, _MOST_METADATA = 4096, 200


def recognises(head: bytes) -> bool:
    return bool(_MAP_WITH_A_TEXT_KEY.match(head))


def parse(reader: HeaderReader) -> Manifest:
    walk, is_cut = _Walk(reader), False
    try:
        walk.value("", 0)
    except EndOfFileError:
        is_cut = True
    except (ValueError, TypeError):
        place = f"{walk.cursor.position:,}"
        raise FormatError(f"{reader.name} is not valid msgpack near byte {place}. Download it again.") from None
    cut = f"{reader.name} is truncated: it ends after {words.size(reader.size)}."
    if not walk.entries:
        raise FormatError(f"{cut} Download it again." if is_cut else f"{reader.name} is msgpack without Flax's arrays.")
    named = checks.uniquely_named(walk.entries)
    entries, findings = checks.mark_truncated(named, reader.name, reader.size)
    if is_cut or walk.cursor.position > reader.size:
        findings = [checks.TRUNCATED.found(f"{cut} Whatever followed {entries[-1].name} is lost, with its names.")]
    elif spare := reader.size - walk.cursor.position:
        findings.append(checks.TRAILING_BYTES.found(f"{reader.name} has {words.size(spare)} after its last tensor."))
    found = (*findings, *checks.unreadable(named))
    return Manifest("flax-msgpack", reader.name, reader.size, tuple(entries), walk.metadata, found)


class _Walk:
    def __init__(self, reader: HeaderReader) -> None:
        self.cursor = Cursor(reader, limit=limits.PICKLE_BYTES)
        self.entries: list[Entry] = []
        self.metadata: dict[str, Any] = {}
        self._file = reader.name
        self._steps = 0

    def _head(self) -> tuple[str, Any]:
        """The next value's kind, with its length or, if it is `plain`, with itself."""
        self._steps += 1
        limits.enforce(self._file, "or more objects", self._steps, limits.PICKLE_STEPS)
        (byte,) = self.cursor.read(1)
        if byte < 0x80 or byte >= 0xE0:
            return "plain", byte if byte < 0x80 else byte - 256
        if byte < 0xC0:
            return ("text", byte - 0xA0) if byte >= 0xA0 else ("list" if byte >= 0x90 else "map", byte % 16)
        if byte in _CONSTANTS:
            return "plain", _CONSTANTS[byte]
        if code := _NUMBERS.get(byte):
            return "plain", struct.unpack(f">{code}", self.cursor.read(struct.calcsize(f">{code}")))[0]
        if 0xD4 <= byte <= 0xD8:
            return "ext", 1 << (byte - 0xD4)
        if byte not in _SIZED:
            raise ValueError
        kind, width = _SIZED[byte]
        return kind, int.from_bytes(self.cursor.read(width))

    def _expect(self, wanted: str) -> Any:
        kind, length = self._head()
        if kind != wanted:
            raise ValueError
        return length

    def _text(self, length: int) -> str:
        text = self.cursor.read(min(length, _LONGEST_TEXT)).decode(errors="replace")
        self.cursor.position += max(length - _LONGEST_TEXT, 0)
        return text

    def _key(self) -> str:
        kind, value = self._head()
        if kind not in ("text", "plain"):
            raise ValueError
        return self._text(value) if kind == "text" else str(value)

    def value(self, path: str, depth: int) -> None:
        limits.enforce(self._file, "levels of nesting", depth, limits.NESTING)
        self._steps += len(path) // 64
        kind, value = self._head()
        if kind in ("map", "list"):
            for number in range(value):
                key = self._key() if kind == "map" else str(number)
                if key == _CHUNKED and (number, value) == (0, 3):
                    self._add(self._chunked(path))
                    return
                self.value(f"{path}.{key}" if path else key, depth + 1)
        elif kind == "ext" and self.cursor.read(1) in _ARRAY_EXTENSIONS:
            self._add(self._array(path, value))
        elif kind in ("ext", "bytes"):
            self.cursor.position += value
        else:
            value = self._text(value) if kind == "text" else value
            if len(self.metadata) < _MOST_METADATA:
                self.metadata[path] = value

    def _add(self, entry: Entry) -> None:
        self.entries.append(entry)
        limits.enforce(self._file, "tensors", len(self.entries), limits.TENSORS)

    def _array(self, name: str, length: int) -> Entry:
        """The extension's bytes are msgpack again: a list of the shape, NumPy's name for the type, and the values."""
        stop = self.cursor.position + length
        if self._expect("list") != 3:
            raise ValueError
        shape = tuple(self._expect("plain") for _ in range(self._expect("list")))
        type_name, nbytes = self._text(self._expect("text")), self._expect("bytes")
        if not checks.is_shape(shape) or self.cursor.position + nbytes != stop:
            raise ValueError
        dtype, problem = BY_NUMPY_NAME.get(type_name), None
        if not dtype:
            problem = "its type cannot be decoded here. Save it as float32 or bfloat16."
        elif dtype.nbytes(math.prod(shape)) != nbytes:
            problem = f"it has {nbytes:,} bytes, which do not fit its shape. Save the file again."
        offset, self.cursor.position = self.cursor.position, stop
        dtype = dtype or dtypes.unknown(type_name[:40])
        return Entry(name, dtype, shape, self._file, offset, nbytes, problem=problem)

    def _chunked(self, name: str) -> Entry:
        """An array of over 1 GiB is stored flat, in several parts."""
        from inspector.formats.split.joining import flat_pieces  # Late, as in `chunks.joined`.

        def items(key: str) -> range:
            if self._key() != key:
                raise ValueError
            return range(self._expect("map"))

        self._expect("plain")
        shape, parts = [], []
        for _ in items("shape"):
            self._key()
            shape.append(self._expect("plain"))
        for _ in items("chunks"):
            self._key()
            length = self._expect("ext")
            self.cursor.read(1)
            parts.append(self._array(name, length))
        if not parts or not checks.is_shape(shape) or sum(part.numel for part in parts) != math.prod(shape):
            raise ValueError
        whole, start = parts[0]._replace(shape=tuple(shape)), 0
        pieces: list[Piece] = []
        for part in parts:
            pieces += flat_pieces(whole.shape, start, part)
            start += part.numel
        return chunks.joined(whole, pieces)
