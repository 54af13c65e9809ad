"""NumPy's `.npy` and `.npz`."""

import io

import numpy as np

from inspector.core import dtypes, limits
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.manifest import Entry, Manifest, Pickled
from inspector.errors import FormatError, LimitError
from inspector.formats import checks
from inspector.formats.archive import Archive
from inspector.formats.arrays import array_entry
from inspector.formats.cursor import Cursor
from inspector.formats.pytorch import unpickle
from inspector.formats.pytorch.tensors import Place, TensorReader
from inspector.formats.pytorch.tree import Walk
from inspector.sources.header import HeaderReader

ASSUMED_DTYPE = Rule(
    "assumed-dtype",
    "note",
    "files",
    "A NumPy array of two anonymous bytes a value is read as BF16.",
    "NumPy has no name for BF16, so the type is a guess.",
)

MAGIC = b"\x93NUMPY"
_HEADER_BYTES = 10_000


def _read_header(name: str, file: str, head: bytes) -> tuple[Entry, list[Finding]]:
    stream = io.BytesIO(head)
    try:
        old = np.lib.format.read_magic(stream)[0] == 1
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, numpy = read(stream, _HEADER_BYTES)
    except Exception:  # NumPy hands the text to Python's parser and tokenizer, which fail in many ways.
        raise FormatError(f"{file} has a damaged, truncated or oversized array header. Save it again.") from None
    entry = array_entry(name, file, numpy, shape, fortran)._replace(offset=stream.tell())
    message = f"{name} is stored as two anonymous bytes a value. It is read as BF16, which NumPy saves that way."
    return entry, [ASSUMED_DTYPE.found(message, name)] if numpy == np.dtype("V2") else []


def _pickled_arrays(entry: Entry, prefix: str, stream: Cursor | io.BytesIO, job: Job) -> tuple[list[Entry], Pickled]:
    """An array of objects, such as a saved dict, is a pickle. It stays listed itself only if it holds no arrays."""
    outside = Place(problem="its storage is not in the file. Save it with torch.save.")
    walk = Walk(entry.file, TensorReader(entry.file, lambda _: outside))
    pickle = unpickle.load(stream, entry.file, job)
    walk.visit(prefix, pickle.root)
    return [found.entry for found in walk.found] or [entry], pickle.asks


def parse_npy(reader: HeaderReader) -> Manifest:
    entry, notes = _read_header("tensor", reader.name, reader.read(0, _HEADER_BYTES + 16))
    found, pickled = [entry], Pickled()
    if entry.dtype.name == "object":
        cursor = Cursor(reader, entry.offset, limits.PICKLE_BYTES)
        arrays, pickled = _pickled_arrays(entry, "", cursor, reader.job)
        found = checks.uniquely_named(arrays)
    entries, truncation = checks.mark_truncated(found, reader.name, reader.size)
    findings = (*truncation, *checks.unreadable(found), *notes)
    return Manifest("npy", reader.name, reader.size, tuple(entries), {}, findings, pickled=pickled)


def parse_npz(archive: Archive) -> Manifest:
    file, entries, findings = archive.reader.name, [], archive.findings(None)
    pickled = Pickled()
    for path, member in archive.members.items():
        if not path.endswith(".npy"):
            continue
        name = path.removesuffix(".npy")
        try:
            head = archive.read(path, 256)
            if int.from_bytes(head[8:10], "little") > 240:
                head = archive.read(path, _HEADER_BYTES + 16)
            entry, notes = _read_header(name, file, head)
            if entry.dtype.name == "object":
                stream = io.BytesIO(archive.read(path)[entry.offset :])
                arrays, asks = _pickled_arrays(entry, name, stream, archive.reader.job)
                entries += arrays
                pickled |= asks
                continue
        except (FormatError, LimitError) as error:
            entry, notes = Entry(name, dtypes.unknown("?"), (), file, 0, 0, problem=str(error)), []
        short = "the archive holds less data than its shape needs. Save it again."
        problem = entry.problem or member.problem or (short if entry.offset + entry.nbytes > member.size else None)
        entries.append(entry._replace(container=archive.container(member), problem=problem))
        findings += notes
    limits.enforce(file, "tensors", len(entries), limits.TENSORS)
    entries = checks.uniquely_named(entries)
    findings += checks.unreadable(entries)
    return Manifest("npz", file, archive.reader.size, tuple(entries), {}, tuple(findings), pickled=pickled)
