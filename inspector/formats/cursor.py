"""Sequential reading of a header whose length is not known in advance."""

import io
from typing import Any

from inspector.core import limits
from inspector.sources.header import HeaderReader

_LEAST_AHEAD, _MOST_AHEAD = 4 << 10, 2 << 20
_LOOK_AHEAD = 256 << 10


class EndOfFileError(Exception):
    """The header goes on past the end of the file."""


class Stream(io.RawIOBase):
    """A header as a seekable file, for the standard library."""

    def __init__(self, reader: HeaderReader, position: int = 0) -> None:
        self._reader = reader
        self._position = position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._reader.size)[whence]
        if position < 0:
            raise OSError("before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        size = self._reader.size - self._position if size < 0 else size
        limits.enforce(self._reader.name, "bytes of archive directory", size, limits.HEADER_BYTES)
        data = self._reader.read(self._position, size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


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

    def rest(self) -> io.BufferedReader:
        """A fast look at what follows, which leaves the position where it is."""
        return io.BufferedReader(Stream(self.reader, self.position), _LOOK_AHEAD)

    def readline(self) -> bytes:
        line = b""
        while not line.endswith(b"\n"):
            inside = self.need(1)
            line += self.read((self.buffer.find(b"\n", inside) + 1 or len(self.buffer)) - inside)
        return line
