"""Zip archives, as PyTorch and NumPy use them."""

import re
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from inspector.core import limits, words
from inspector.core.bytefile import ByteFile, Link
from inspector.core.findings import Finding
from inspector.core.job import Job
from inspector.core.manifest import Container, Table
from inspector.errors import FormatError
from inspector.formats.checks import TRUNCATED
from inspector.formats.containers import Packed
from inspector.formats.cursor import Stream
from inspector.sources.header import HeaderReader
from inspector.sources.spool import Pull, Spools

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
DESCRIPTOR = b"PK\x07\x08"
_USUAL_HEADER_BYTES = 128
_TAIL_BYTES = 16 << 10
_LAST_MEMBERS_BYTES = 512
_COMPRESSED_READ = 1 << 20
_TORCH_STORAGE = re.compile(r"/data/\d+$")
_TORCH_ALIGNMENT = 64
_METHODS = {0: "stored", 8: "deflate", 12: "bzip2", 14: "lzma", 93: "zstd"}


class Member(NamedTuple):
    name: str
    header_offset: int
    compressed: int
    size: int
    method: int
    crc: int | None = None

    @property
    def problem(self) -> str | None:
        if self.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return "it is encrypted, or compressed with something other than deflate. Save the file again."
        if self.method and self.size > limits.DECOMPRESSED_BYTES:
            limit = words.size(limits.DECOMPRESSED_BYTES)
            return f"it decompresses to {words.size(self.size)}; the limit is {limit}. Save it uncompressed."
        return None

    def data_offset(self, header: bytes, file: str) -> int:
        # The central directory omits the padding, so the offset comes from the local header.
        if len(header) < _LOCAL_HEADER.size or not header.startswith(MAGIC):
            raise FormatError(f"{file} is damaged: {self.name} is not where the archive says. Download it again.")
        return self.header_offset + _LOCAL_HEADER.size + int(sum(_LOCAL_HEADER.unpack_from(header)[-2:]))

    def likely_header(self) -> bytes | None:
        """What torch writes before a storage. On a disk one read then brings both, of thousands of short members."""
        if self.header_offset + self.size >= 0xFFFF0000 or self.method or not _TORCH_STORAGE.search(self.name):
            return None
        name = self.name.encode(errors="replace")
        padding = -(self.header_offset + _LOCAL_HEADER.size + len(name) + 4) % _TORCH_ALIGNMENT
        fixed = _LOCAL_HEADER.pack(MAGIC, 0, 0x808, 0, 0, 0, 0, 0, 0, len(name), padding + 4)
        return fixed + name + b"FB" + padding.to_bytes(2, "little") + b"Z" * padding

    def span(self) -> tuple[int, int]:
        return self.header_offset, self.header_offset + len(self.name) + _USUAL_HEADER_BYTES + self.compressed

    def open(self, file: ByteFile) -> ByteFile:
        """Its bytes as they lie in the archive."""
        return _StoredMember(self, file)

    def decoder(self, file: ByteFile) -> Pull:
        return _Inflater(self.open(file)).pull


def summed_member(container: Container | None) -> Member | None:
    """The member that a container stands for, if it can be read and has a checksum."""
    part = container.part if isinstance(container, Packed) else container
    return part if isinstance(part, Member) and part.crc is not None and not part.problem else None


class _StoredMember(ByteFile):
    def __init__(self, member: Member, file: ByteFile) -> None:
        self.name = file.name
        self._member = member
        self._file = file
        self._start: int | None = None

    @property
    def link(self) -> Link:  # type: ignore[override]
        return self._file.link

    def size(self, job: Job) -> int:
        return self._member.compressed

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        buffer = buffer[: max(self._member.compressed - offset, 0)]
        may_guess = self._start is None and not (offset or self.link.waits or job.is_limited)
        front = self._member.likely_header() if may_guess else None
        if front and self._file.read_behind(self._member.header_offset, front, buffer, job):
            self._start = self._member.header_offset + len(front)
            return len(buffer)
        if self._start is None:
            header = self._file.read(self._member.header_offset, _LOCAL_HEADER.size, job)
            self._start = self._member.data_offset(header, self.name)
        return self._file.read_into(self._start + offset, buffer, job)


class _Inflater:
    def __init__(self, compressed: ByteFile) -> None:
        self._compressed = compressed
        self._stream = zlib.decompressobj(-zlib.MAX_WBITS)
        self._position = 0

    def pull(self, position: int, wanted: int, job: Job) -> bytes:
        while not self._stream.eof:
            if not (data := self._stream.unconsumed_tail):
                data = self._compressed.read(self._position, min(max(wanted, 1 << 16), _COMPRESSED_READ), job)
                self._position += len(data)
            try:
                inflated = self._stream.decompress(data, _COMPRESSED_READ)
            except zlib.error:
                raise FormatError(f"{self._compressed.name} has damaged compressed data. Download it again.") from None
            if inflated or not data:
                return inflated
        return b""


class _DirectoryStream(Stream):
    def read(self, size: int = -1) -> bytes:
        # torch's last small members lie just before the directory, and a scan checks them.
        before = min(self._position, _LAST_MEMBERS_BYTES)
        self._position -= before
        return super().read(size + before if size >= 0 else size)[before:]


class Archive:
    def __init__(self, reader: HeaderReader) -> None:
        self.reader = reader
        self.members: dict[str, Member] = {}
        self.truncated = False
        self._budget = limits.PICKLE_BYTES
        self._spools = Spools()
        reader.read(max(reader.size - _TAIL_BYTES, 0), _TAIL_BYTES)
        try:
            listed = zipfile.ZipFile(_DirectoryStream(reader)).infolist()
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, struct.error, OverflowError):
            self.truncated = True
            self.salvage(lambda name: None)
            return
        limits.enforce(reader.name, "archive entries", len(listed), limits.TENSORS)
        for info in listed:
            if not info.filename.endswith("/") and 0 <= info.header_offset < reader.size:
                method = -1 if info.flag_bits & 1 else info.compress_type
                size = info.file_size if method else min(info.file_size, info.compress_size)
                # torch writes zero when it is told not to compute checksums.
                crc = info.CRC if info.CRC or info.filename.endswith(".npy") else None
                self.members[info.filename] = Member(
                    info.filename, info.header_offset, info.compress_size, size, method, crc
                )

    def container(self, member: Member) -> Container:
        return Packed(member, member.size, self._spools) if member.method else member

    def salvage(self, known_size: Callable[[str], int | None]) -> None:
        """With the directory at the end lost, walk the members from the front for as long as they are whole."""
        position = 0
        while (header := self.reader.read(position, _LOCAL_HEADER.size, 512)).startswith(MAGIC):
            if len(header) < _LOCAL_HEADER.size:
                return
            _, _, flags, method, _, _, _, compressed, size, name_length, extra_length = _LOCAL_HEADER.unpack(header)
            rest = self.reader.read(position + len(header), name_length + extra_length)
            name, start = rest[:name_length].decode(errors="replace"), position + len(header) + len(rest)
            if flags & 8:
                found = None if method else known_size(name)
                compressed = size = self._size_by_descriptor(start) if found is None else found
                size = limits.PICKLE_BYTES if method else size
            elif size == 0xFFFFFFFF and rest[name_length:].startswith(b"\x01\x00") and len(rest) >= name_length + 20:
                size, compressed = struct.unpack_from("<QQ", rest, name_length + 4)
            if compressed < 0 or start + compressed > self.reader.size or len(self.members) > limits.TENSORS:
                return
            self.members[name] = Member(name, position, compressed, size, method)
            position = start + compressed
            position += max(self.reader.read(position, 28, 512).find(MAGIC), 0)

    def _size_by_descriptor(self, start: int) -> int:
        """A streamed member's size stands after it. -1 if that is not found nearby."""
        for length in (1 << 10, 1 << 16, 1 << 20, 1 << 23):
            data, place = self.reader.read(start, length), -1
            while (place := data.find(DESCRIPTOR, place + 1)) >= 0:
                if data[place + 8 : place + 12] == place.to_bytes(4, "little"):
                    return place
        return -1

    def read(self, name: str, most: int | None = None) -> bytes:
        """A member that is part of the header: whole, or with `most` its beginning."""
        member, file = self.members[name], self.reader.name
        if most is None and not self.truncated:
            limits.enforce(file, f"bytes for {name}", member.size, self._budget)
        if member.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"{name} in {file} cannot be read: {member.problem}")
        wanted = min(member.size, self._budget if most is None else most)
        length = min(member.compressed, 2 * wanted + 1024 if member.method else wanted)
        header = self.reader.read(member.header_offset, _LOCAL_HEADER.size, min(length, 1 << 16) + 256)
        data = self.reader.read(member.data_offset(header, file), length)
        try:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, wanted) if member.method and wanted else data
        except zlib.error:
            raise FormatError(f"{file} has damaged compressed data in {name}. Download it again.") from None
        self._budget -= len(data)
        return data

    def cut_short(self) -> str:
        return f"{self.reader.name} is truncated: it ends after {words.size(self.reader.size)}, without its directory."

    def findings(self, lost: int | None) -> list[Finding]:
        count = "Some tensors may be lost." if lost is None else f"{words.plural(lost, 'tensor')} cannot be read."
        return [TRUNCATED.found(f"{self.cut_short()} {count}")] if self.truncated else []

    def table(self) -> Table:
        rows: list[tuple[Any, ...]] = [
            (each.name, each.size, each.compressed, _METHODS.get(each.method, "other"))
            for each in self.members.values()
        ]
        return Table("archive", "Archive entries", ("name", "nbytes", "compressed_nbytes", "compression"), rows)
