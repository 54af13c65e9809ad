"""A scan of the protobuf wire format that steps over large tensor payloads, and hands `onnx` the rest."""

from dataclasses import dataclass, field
from typing import Any

from inspector.core import limits
from inspector.errors import FormatError
from inspector.formats.cursor import Cursor, EndOfFileError
from inspector.sources.header import HeaderReader

CUT = "\0cut"
"""The key of the `external_data` entry that stands where a payload was; its value indexes `Scan.payloads`."""

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_NESTED = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_PAYLOADS = (4, 5, 7, 9, 10, 11)
_MODEL_TAGS = {1: _VARINT, 5: _VARINT} | dict.fromkeys((2, 3, 4, 6, 7, 8, 14, 20, 25, 26), _SIZED)
_SMALL = 2048


@dataclass(frozen=True)
class Payload:
    field: int
    offset: int
    length: int


@dataclass
class Skimmed:
    model: Any = None
    payloads: list[Payload] = field(default_factory=list)
    truncated: bool = False


def varint(number: int) -> bytes:
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


def sized(number: int, body: bytes) -> bytes:
    return varint(number << 3 | _SIZED) + varint(len(body)) + body


def _decode_varint(data: bytes, place: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        number |= (data[place] & 0x7F) << shift
        place += 1
        if data[place - 1] < 0x80:
            return number, place
    raise ValueError


def recognises(head: bytes) -> bool:
    """There is no magic number: the first fields must be a model's, up to its graph."""
    place = 0
    try:
        while place < len(head):
            tag, place = _decode_varint(head, place)
            if _MODEL_TAGS.get(tag >> 3) != tag & 7:
                return False
            number, place = _decode_varint(head, place)
            if tag >> 3 == 7:
                return head[0] == 8 or head[place : place + 1] in (b"\n", b"\x12", b"*")
            place += number if tag & 7 == _SIZED else 0
    except (IndexError, ValueError):
        return False
    return head[:1] == b"\x08" and place > len(head) >= 1024


def scan(reader: HeaderReader) -> Skimmed:
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    scanner = _Scanner(reader)
    try:
        scanner.result.model = ModelProto.FromString(scanner.message("model", reader.size, 0))
    except (DecodeError, ValueError):
        raise FormatError(f"{reader.name} is a damaged ONNX model: it does not parse. Download it again.") from None
    return scanner.result


class _Scanner:
    def __init__(self, reader: HeaderReader) -> None:
        self.result = Skimmed()
        self._cursor = Cursor(reader)
        self._size = reader.size

    def message(self, kind: str, end: int, depth: int) -> bytes:
        limits.enforce(self._cursor.reader.name, "levels of nesting", depth, limits.NESTING)
        parts: list[bytes] = []
        payloads: list[tuple[int, Payload]] = []
        try:
            while self._cursor.position < end:
                self._field(kind, end if depth else None, depth, parts, payloads)
        except EndOfFileError:
            self.result.truncated = True
        if len(payloads) == 1 and not any(part[:1] and part[0] >> 3 in _PAYLOADS for part in parts):
            parts.append(sized(13, sized(1, CUT.encode()) + sized(2, str(len(self.result.payloads)).encode())))
            self.result.payloads.append(payloads[0][1])
        else:
            # One array split over several fields is legal, and rare enough to be left to `onnx`.
            for place, payload in payloads:
                limits.enforce(
                    self._cursor.reader.name, "bytes of split tensor data", payload.length, limits.HEADER_BYTES
                )
                parts[place] = sized(payload.field, self._cursor.reader.read(payload.offset, payload.length))
        return b"".join(parts)

    def _field(self, kind: str, end: int | None, depth: int, parts: list[bytes], payloads: list[Any]) -> None:
        cursor = self._cursor
        tag = self._varint()
        number, wire = tag >> 3, tag & 7
        if wire == _VARINT:
            parts.append(varint(tag) + varint(self._varint()))
        elif wire in (_FIXED32, _FIXED64):
            parts.append(varint(tag) + cursor.read(4 if wire == _FIXED32 else 8))
        elif wire != _SIZED or not number:
            raise ValueError
        else:
            length = self._varint()
            stop = cursor.position + length
            if end is not None and stop > end:
                raise ValueError
            if length > _SMALL and number in _NESTED[kind]:
                parts.append(sized(number, self.message(_NESTED[kind][number], stop, depth + 1)))
            elif length > _SMALL and kind == "tensor" and number in _PAYLOADS:
                payloads.append((len(parts), Payload(number, cursor.position, length)))
                parts.append(b"")
            else:
                parts.append(sized(number, cursor.read(length)))
            cursor.position = stop
            if stop > self._size:
                raise EndOfFileError

    def _varint(self) -> int:
        cursor = self._cursor
        inside = cursor.need(max(min(10, self._size - cursor.position), 1))
        try:
            number, after = _decode_varint(cursor.buffer, inside)
        except IndexError:
            raise EndOfFileError from None
        cursor.position += after - inside
        return number
