"""The small `torch.save` archives that lie one after another in a `.distcp` file, each with one piece or object."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from inspector.core import limits, words
from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.core.manifest import Entry, Manifest
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.archive import DESCRIPTOR, MAGIC, Member
from inspector.formats.pytorch import unpickle
from inspector.formats.pytorch.tensors import Place, TensorReader
from inspector.sources.header import HeaderReader

LONE_FORMAT = "pytorch-distcp"
_LONGEST_HEAD = 4096
_LOCAL_HEADER_BYTES = 30
_VALUES = b"archive/data/0"
_LENGTHS = struct.Struct("<HH")
_END = struct.Struct("<4s8xII2x")
_END_64 = struct.Struct("<4s4xQ4x")
_END_64_RECORD_BYTES = 56
_LISTED = struct.Struct("<4s12xI4xI14xI")
_TOO_LONG = 0xFFFFFFFF
TRAILER_BYTES = 8


@dataclass(frozen=True)
class Blob:
    """Finds a piece's values from the front of its archive, which spares reading the directory at its end."""

    header_bytes: int = 768

    def locate(self, entry: Entry, file: ByteFile, job: Job) -> Entry:
        found = _tensor_at(file.read(entry.offset, min(self.header_bytes, entry.nbytes), job))
        found = found or _tensor_at(file.read(entry.offset, min(_LONGEST_HEAD, entry.nbytes), job))
        if found and found.shape != entry.shape:
            found = _with_unit_axes(found, entry)
        if not found or found.dtype != entry.dtype or found.offset + _extent(found) > entry.nbytes:
            raise FormatError(
                f"{entry.file} does not hold the {entry.dtype} {words.shape(entry.shape)} piece of {entry.name} that "
                f"the metadata places at byte {entry.offset:,}. It is damaged, or from another save. Copy it again."
            )
        return Entry(entry.name, found.dtype, found.shape, entry.file, entry.offset + found.offset, *found[5:])


def vouches_for(trailer: bytes | bytearray, crc: int) -> bool:
    """Whether the bytes behind a piece's values give that CRC. torch writes zero when told not to compute it."""
    return trailer in (DESCRIPTOR + crc.to_bytes(4, "little"), DESCRIPTOR + bytes(4))


def values_member(entry: Entry, file: ByteFile, job: Job) -> Member | None:
    """A piece's storage as the directory of its archive lists it. None if it has no checksum."""
    length = min(entry.nbytes, _LONGEST_HEAD)
    tail = file.read(entry.offset + entry.nbytes - length, length, job)
    start = tail.rfind(_VALUES) - _LISTED.size
    if start < 0 or not tail.startswith(b"PK\x01\x02", start):
        raise FormatError(f"The piece of {entry.name} in {entry.file} has lost its directory.")
    _, crc, size, header = _LISTED.unpack_from(tail, start)
    if size == _TOO_LONG:
        # The true size opens the Zip64 field behind the name.
        size = int.from_bytes(tail[start + _LISTED.size + len(_VALUES) + 4 :][:8], "little")
    if header + size > entry.nbytes:
        raise FormatError(f"The piece of {entry.name} in {entry.file} has a damaged directory.")
    return Member(_VALUES.decode(), entry.offset + header, size, size, 0, crc) if crc else None


def _extent(entry: Entry) -> int:
    return checks.extent(entry) if entry.strides else entry.nbytes


def _with_unit_axes(found: Entry, wanted: Entry) -> Entry | None:
    """Megatron stacks layers along an axis that a layer's own tensor need not have."""
    if found.strides or [n for n in found.shape if n != 1] != [n for n in wanted.shape if n != 1]:
        return None
    return found._replace(shape=wanted.shape)


def _data_start(head: bytes, header: int) -> int | None:
    if header < 0 or not head.startswith(MAGIC, header) or head[header + 8 : header + 10] != b"\0\0":
        return None
    end = header + _LOCAL_HEADER_BYTES
    return end + sum(_LENGTHS.unpack_from(head, end - _LENGTHS.size)) if end <= len(head) else None


def _tensor_at(head: bytes) -> Entry | None:
    """With its offset from the start of the archive. None if `head` is not the front of a tensor's archive."""
    name = head.find(_VALUES)
    start = _data_start(head, name - _LOCAL_HEADER_BYTES)
    return _described(head[:name], start) if start else None


@lru_cache(maxsize=1024)
def _described(front: bytes, start: int) -> Entry | None:
    """Pieces of one dtype and shape begin with the very same bytes, so thousands take a few dozen parses."""
    if not (pickle := _data_start(front, 0)):
        return None
    order = _data_start(front, front.find(b"archive/byteorder") - _LOCAL_HEADER_BYTES)
    big_endian = bool(order and front.startswith(b"big", order))
    tensors = TensorReader("", lambda storage: Place(None, start, storage.nbytes), big_endian)
    try:
        found = tensors.read("", unpickle.load(io.BytesIO(front[pickle:]), "", Job()).root)
    except FormatError:
        return None
    return checks.without_plain_strides(found.entry) if found and not found.entry.problem else None


def pickle_in(blob: bytes, file: str, job: Job) -> unpickle.Pickle:
    """What was saved, as inert data."""
    return unpickle.load(io.BytesIO(blob[_data_start(blob, 0) or 0 :]), file, job)


def _starts(reader: HeaderReader) -> Iterator[int]:
    """From the last archive to the first: the end of each says how long it is."""
    end, tail_bytes = reader.size, _END_64.size + _END.size
    for _ in range(limits.TENSORS):
        tail = reader.read(max(end - tail_bytes, 0), tail_bytes)
        if end < tail_bytes or not tail.startswith(b"PK\x05\x06", _END_64.size):
            return
        (mark, record), (_, size, directory) = _END_64.unpack_from(tail), _END.unpack_from(tail, _END_64.size)
        end -= record + _END_64_RECORD_BYTES + tail_bytes if mark == b"PK\x06\x07" else directory + size + _END.size
        if end < 0:
            return
        yield end


def parse_lone(reader: HeaderReader) -> Manifest | None:
    """A file of several archives, without the metadata that names them. None for any other file."""
    if next(_starts(reader), 0) == 0 or (starts := sorted(_starts(reader)))[0]:
        return None
    entries = []
    for number, start in enumerate(starts):
        if found := _tensor_at(reader.read(start, Blob.header_bytes)) or _tensor_at(reader.read(start, _LONGEST_HEAD)):
            entries.append(found._replace(name=f"piece.{number}", file=reader.name, offset=start + found.offset))
    lone = checks.lone_piece(reader.name, "The names and places of its pieces are in the `.metadata` of its folder.")
    marked, truncation = checks.mark_truncated(entries, reader.name, reader.size)
    return Manifest(LONE_FORMAT, reader.name, reader.size, tuple(marked), findings=(lone, *truncation))
