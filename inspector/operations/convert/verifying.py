"""Reads the written shards back as any other checkpoint, and compares each tensor with what was meant."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import words
from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.core.manifest import Entry
from inspector.errors import FormatError, LimitError
from inspector.operations.convert import streaming
from inspector.operations.convert.draft import Compared
from inspector.operations.convert.layout import Shard


def compare(
    shards: Sequence[Shard], small: Mapping[str, bytes], source: Checkpoint, folder: Path, notes: Mapping[str, Any]
) -> Compared:
    spoilt: dict[str, list[str]] = {
        path: [] for path, content in small.items() if (folder / path).read_bytes() != content
    }
    remote = any(notes[shard.path]["sums"] for shard in shards)
    with source.job.phase(
        "Comparing the output with what was meant", sum(s.nbytes for s in shards) * (2 - remote), whole=True
    ):
        for shard in shards:
            if differing := _differing(shard, folder, notes[shard.path]["sums"], source):
                spoilt[shard.path] = differing
    if spoilt:
        where = [f"{path} ({words.some(tensors)})" if tensors else path for path, tensors in spoilt.items()]
        return Compared(f"The output differs from what was meant in {words.some(where)}.", tuple(spoilt))
    tensors = words.plural(sum(len(shard.tensors) for shard in shards), "tensor")
    how = "by the checksums of what was downloaded" if remote else "byte for byte"
    return Compared(f"Identical to what was meant: {tensors} and {words.plural(len(small), 'other file')}, {how}.")


def _differing(shard: Shard, folder: Path, sums: Mapping[str, int], source: Checkpoint) -> list[str]:
    job = source.job
    try:
        written = Checkpoint.open(folder / shard.path, source.access, job, raw=True)
    except (FormatError, LimitError):
        return ["its header"]
    manifest = written.files.manifests[0]
    entries, file = {each.name: each for each in manifest.entries}, written.files.source.file(manifest.file)
    meant = {name: (each.dtype, each.tensor.shape) for name, each in shard.tensors.items()}
    is_as_meant = {name: (each.dtype, each.shape) for name, each in entries.items()} == meant
    if manifest.findings or manifest.metadata != shard.metadata or not is_as_meant:
        return ["its header"]
    differing = [name for name, expected in sums.items() if _checksum(file, entries[name], job) != expected]
    read = dict.fromkeys(shard.tensors.keys() - sums.keys(), 0)
    for name, data, _ in streaming.chunks({name: each for name, each in shard.tensors.items() if name in read}, job):
        found = bytearray(len(data))
        file.read_into(entries[name].offset + read[name], memoryview(found), job)
        read[name] += len(data)
        if found != data:
            differing.append(name)
    return list(dict.fromkeys(differing + [name for name, count in read.items() if count != entries[name].nbytes]))


def _checksum(file: ByteFile, entry: Entry, job: Job) -> int:
    total, step, end = 0, file.link.chunk_bytes, entry.offset + entry.nbytes
    buffer = memoryview(bytearray(min(step, entry.nbytes)))
    for offset in range(entry.offset, end, step):
        total = zlib.crc32(buffer[: file.read_into(offset, buffer[: end - offset], job)], total)
    return total
