"""Sequential reading of a header whose length is not known in advance."""

from inspector import limits
from inspector.sources.header import HeaderReader

_LEAST_AHEAD, _MOST_AHEAD = 4 << 10, 2 << 20


class EndOfFileError(Exception):
    """The header goes on past the end of the file."""


class Cursor:
    """Reads further ahead the longer it goes straight on, and starts small again after a jump."""

    def __init__(self, reader: HeaderReader, position: int = 0, limit: int = limits.HEADER_BYTES) -> None:
        self.reader = reader
        self.position = position
        self.buffer = b""
        self.start = position
        self._ahead = _LEAST_AHEAD
        self._limit = limit
        self._consumed = 0

    def need(self, length: int) -> int:
        """Have `length` bytes from the position in `buffer`, and return where in it they begin."""
        inside = self.position - self.start
        if inside >= 0 and inside + length <= len(self.buffer):
            return inside
        limits.enforce(self.reader.name, "bytes in one part of its header", length, self._limit)
        if self.position + length > self.reader.size:
            raise EndOfFileError
        self.reader.job.check()
        straight_on = 0 <= inside <= len(self.buffer) + _LEAST_AHEAD
        self._ahead = min(2 * self._ahead, _MOST_AHEAD) if straight_on else _LEAST_AHEAD
        self._consumed += min(max(inside, 0), len(self.buffer))
        limits.enforce(self.reader.name, "bytes of header", self._consumed + length, self._limit)
        self.start, self.buffer = self.position, self.reader.read(self.position, max(length, self._ahead))
        if len(self.buffer) < length:
            raise EndOfFileError
        return 0

    def read(self, length: int) -> bytes:
        inside = self.need(length)
        self.position += length
        return self.buffer[inside : inside + length]

    def readline(self) -> bytes:
        line = b""
        while not line.endswith(b"\n"):
            inside = self.need(1)
            line += self.read((self.buffer.find(b"\n", inside) + 1 or len(self.buffer)) - inside)
        return line
