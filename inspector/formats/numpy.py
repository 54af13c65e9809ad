"""NumPy's `.npy` and `.npz`."""

import io
import math
from typing import Any

import numpy as np

from inspector import dtypes, limits
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.archive import Archive
from inspector.manifest import Entry, Finding, Manifest, Shape
from inspector.sources.header import HeaderReader

MAGIC = b"\x93NUMPY"
_HEADER_BYTES = 10_000


def array_entry(name: str, file: str, numpy: np.dtype[Any], shape: Shape, fortran: bool) -> Entry:
    """For an array at offset 0."""
    if not checks.is_shape(shape):
        raise FormatError(f"{name} in {file} has a malformed shape. Save the file again.")
    # NumPy saves a bfloat16 array as two anonymous bytes a value.
    dtype = dtypes.DTYPES["BF16"] if numpy == np.dtype("V2") else dtypes.from_numpy(numpy)
    problem = None
    if not dtype:
        dtype = dtypes.unknown("object" if numpy.hasobject else numpy.str)
        problem = (
            "it holds pickled objects, which are never loaded." if numpy.hasobject else "it does not hold numbers."
        )
        problem += " Save it with a numeric dtype."
    strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape))) if fortran else None
    nbytes = 0 if numpy.hasobject else numpy.itemsize * math.prod(shape)
    return Entry(name, dtype, tuple(shape), file, 0, nbytes, strides, numpy.byteorder == ">", problem=problem)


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
    return entry, [Finding("assumed-dtype", "note", name, message)] * (numpy == np.dtype("V2"))


def parse_npy(reader: HeaderReader) -> Manifest:
    entry, notes = _read_header("tensor", reader.name, reader.read(0, _HEADER_BYTES + 16))
    entries, truncation = checks.mark_truncated([entry], reader.name, reader.size)
    return Manifest(
        "npy", reader.name, reader.size, tuple(entries), {}, (*truncation, *checks.unreadable([entry]), *notes)
    )


def parse_npz(archive: Archive) -> Manifest:
    file, entries, findings = archive.reader.name, [], archive.findings(None)
    for path, member in archive.members.items():
        if not path.endswith(".npy"):
            continue
        name = path.removesuffix(".npy")
        try:
            head = archive.read(path, 256)
            if int.from_bytes(head[8:10], "little") > 240:
                head = archive.read(path, _HEADER_BYTES + 16)
            entry, notes = _read_header(name, file, head)
        except FormatError as error:
            entry, notes = Entry(name, dtypes.unknown("?"), (), file, 0, 0, problem=str(error)), []
        short = "the archive holds less data than its shape needs. Save it again."
        problem = entry.problem or member.problem or (short if entry.offset + entry.nbytes > member.size else None)
        entries.append(entry._replace(container=archive.container(member), problem=problem))
        findings += notes
    limits.enforce(file, "tensors", len(entries), limits.TENSORS)
    return Manifest("npz", file, archive.reader.size, tuple(entries), {}, (*findings, *checks.unreadable(entries)))
