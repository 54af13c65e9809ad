"""One GGUF file of the output: a new header, and then the source's tensors, byte for byte."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import ChangedError
from inspector.formats.gguf.header import Description, Encoding
from inspector.operations.convert.draft import Compared, OutputFile, key_for

_READ_BYTES = 4 << 20


class Stretch(NamedTuple):
    """Bytes of the source, and the number of zeros that follow them in the output."""

    file: ByteFile
    offset: int
    length: int
    padding: int = 0


def output_file(
    name: str,
    encoding: Encoding,
    pairs: Mapping[str, bytes],
    alignment: int,
    tensors: Sequence[tuple[Description, Stretch]],
    trailing: Sequence[Stretch],
    job: Job,
) -> OutputFile:
    descriptions, stretches, offset = [], [], 0
    for description, stretch in tensors:
        descriptions.append(description._replace(offset=offset))
        stretches.append(stretch._replace(padding=-stretch.length % alignment))
        offset += stretch.length + stretches[-1].padding
    head = encoding.header(pairs, descriptions)
    head += bytes(-len(head) % alignment)
    stretches = _joined([*stretches, *trailing])

    def write(output: BinaryIO) -> int:
        output.write(head)
        checksum = zlib.crc32(head)
        workers = stretches[0].file.link.workers if stretches else 1
        for data in job.map(lambda chunk: _read(chunk, job), _chunks(stretches), workers):
            output.write(data)
            checksum = zlib.crc32(data, checksum)
        return checksum

    reads = sum(each.length for each in stretches)
    recipe = (head, [(each.file.name, *each[1:]) for each in stretches])
    key = key_for(recipe, dict.fromkeys(each.file for each in stretches), job)
    return OutputFile(name, len(head) + reads + sum(each.padding for each in stretches), write, key, reads)


def _joined(stretches: Sequence[Stretch]) -> list[Stretch]:
    """So that small tensors do not take a request each."""
    joined: list[Stretch] = []
    for each in stretches:
        last = joined[-1] if joined else None
        if last and last.file is each.file and not last.padding and last.offset + last.length == each.offset:
            joined[-1] = last._replace(length=last.length + each.length, padding=each.padding)
        else:
            joined.append(each)
    return joined


def _chunks(stretches: Sequence[Stretch]) -> Iterator[Stretch]:
    for file, offset, length, padding in stretches:
        for start in range(0, length, step := file.link.chunk_bytes):
            yield Stretch(file, offset + start, min(step, length - start), padding if start + step >= length else 0)


def _read(chunk: Stretch, job: Job) -> bytearray:
    data = bytearray(chunk.length + chunk.padding)
    if chunk.file.read_into(chunk.offset, memoryview(data)[: chunk.length], job) != chunk.length:
        raise ChangedError(f"{chunk.file.name} became shorter while it was read. Run this again.")
    return data


def compare(folder: Path, checksums: Mapping[str, Any], job: Job) -> Compared:
    with job.phase("Reading the output back"):
        spoilt = tuple(name for name, meant in checksums.items() if _checksum(folder / name, job) != meant)
    if spoilt:
        return Compared(f"{spoilt[0]} differs from what was meant.", spoilt)
    return Compared("Identical to what was meant: the new header, and the source's tensors byte for byte.")


def _checksum(path: Path, job: Job) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            job.check()
            checksum = zlib.crc32(data, checksum)
    return checksum
