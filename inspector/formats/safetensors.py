"""safetensors: a length, a JSON header, then the tensors' bytes."""

import json
import math
import operator
import re
from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import Any

from inspector.core import dtypes, limits, words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Entry, Manifest, Shape
from inspector.core.mends import REPACK
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.checks import DUPLICATE_KEY, TRAILING_BYTES
from inspector.sources.documents import nesting
from inspector.sources.header import HeaderReader

GAPS = Rule(
    "gaps",
    "warning",
    "files",
    "Unused bytes lie between the tensors of a safetensors file.",
    "The format wants tensors to tile the data.",
    "The tensors read correctly, but strict loaders such as safetensors refuse the file. Save it again.",
    fix="Writes the tensors again without gaps.",
)
BAD_METADATA = Rule(
    "bad-metadata",
    "warning",
    "files",
    "A safetensors file's metadata is not all text.",
    "The format allows only strings there.",
    "Strict loaders refuse that; save it again.",
    fix="Writes the tensors again, under metadata that is all text.",
)

RANK_SHARD = re.compile(r"(?:^|/)shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors$")
_METADATA = "__metadata__"
_FIELDS = operator.itemgetter("dtype", "shape", "data_offsets")


def recognises(head: bytes) -> bool:
    """There is no magic number: a length whose top bytes are zero, and the start of a JSON object."""
    body = head[8:].removeprefix(b"\xef\xbb\xbf").lstrip()
    return body[:1] == b"{" and (head[6:8] == b"\0\0" or body[1:].lstrip()[:1] == b'"')


def parse(reader: HeaderReader) -> Manifest:
    length = int.from_bytes(reader.read(0, 8), "little")
    limits.enforce(reader.name, "bytes of header", length, limits.HEADER_BYTES)
    start = 8 + length
    if start > reader.size:
        raise FormatError(
            f"{reader.name} is truncated inside its header: {reader.size:,} of at least {start:,} bytes. "
            "Download it again."
        )
    header, findings = _load(reader.name, reader.read(8, length))
    metadata = header.pop(_METADATA, None)
    limits.enforce(reader.name, "tensors", len(header), limits.TENSORS)
    if (entries := _flawless_entries(header, reader.name, start, reader.size)) is None:
        entries = [_entry(name, fields, reader.name, start) for name, fields in header.items()]
        findings += checks.unreadable(entries)
        findings += _layout_findings(entries, reader.name, start, reader.size)
        entries, truncation = checks.mark_truncated(entries, reader.name, reader.size)
        findings = truncation + findings
    if metadata is not None and not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
        message = f"{reader.name} has metadata that is not all text."
        findings.append(BAD_METADATA.found(message, mend=REPACK))
    metadata = metadata if isinstance(metadata, dict) and nesting(metadata) <= limits.NESTING else {}
    if (placed := origins(metadata)) and (RANK_SHARD.search(reader.name) or any(map(any, placed.values()))):
        findings.append(checks.lone_piece(reader.name))
    return Manifest("safetensors", reader.name, reader.size, tuple(entries), metadata, tuple(findings))


def origins(metadata: Mapping[str, Any]) -> dict[str, Shape]:
    """Where `torch.distributed.checkpoint` says that the file's tensors lie in the whole ones."""
    try:
        said = {name: each["saved_offsets"] for name, each in json.loads(metadata["DCP_SHARDING_INFO"]).items()}
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        return {}
    return {name: tuple(origin) for name, origin in said.items() if checks.is_shape(origin)}


def _load(file: str, text: bytes) -> tuple[dict[str, Any], list[Finding]]:
    repeated: list[str] = []

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            repeated.extend(key for key, times in Counter(key for key, _ in pairs).items() if times > 1)
        return fields

    try:
        decoded = text.rstrip(b"\0").decode("utf-8-sig")
        header = json.loads(decoded)
        # Every key has a colon, so with no colon to spare no key was repeated, and the slow parse is not needed.
        if decoded.count(":") != len(header) + sum(len(each) for each in header.values() if type(each) is dict):
            header = json.loads(decoded, object_pairs_hook=build)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file} has a damaged header ({error}). Download it again.") from None
    findings = [
        DUPLICATE_KEY.found(
            f"{file} repeats the key {key} in its header.",
            key if key in header and key != _METADATA else None,
            remedy="The last one is used; other loaders may differ.",
        )
        for key in repeated[:100]
    ]
    return header, findings


def _flawless_entries(header: dict[str, Any], file: str, start: int, size: int) -> list[Entry] | None:
    """None unless every entry is sound and they tile the data exactly, so that there is nothing to report.

    That is the usual case, and checking it a column at a time is several times quicker than entry by entry.
    """
    try:
        tags, shapes, offsets = zip(*map(_FIELDS, header.values()), strict=True)
        begins, ends = zip(*offsets, strict=True)
        sizes = list(map(operator.sub, ends, begins))
        kinds = list(zip(tags, map(tuple, shapes), sizes, strict=True))
        distinct = set(kinds)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    if set(map(type, shapes)) != {list} or set(map(type, chain(begins, ends, *shapes))) != {int}:
        return None
    if [*sorted(begins), size - start] != [0, *sorted(ends)]:
        return None
    # Thousands of tensors share a few dtypes and shapes, so each combination is checked only once.
    examples = {
        (tag, shape, nbytes): _entry("", {"dtype": tag, "shape": shape, "data_offsets": (0, nbytes)}, file, start)
        for tag, shape, nbytes in distinct
    }
    if any(example.problem for example in examples.values()):
        return None
    return [
        Entry(name, like.dtype, like.shape, file, start + begin, like.nbytes)
        for name, like, begin in zip(header, map(examples.__getitem__, kinds), begins, strict=True)
    ]


def _entry(name: str, fields: Any, file: str, start: int) -> Entry:
    fields = fields if isinstance(fields, dict) else {}
    tag, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    dtype = dtypes.DTYPES.get(tag) if isinstance(tag, str) else None
    problem = None
    if dtype is None:
        named = isinstance(tag, str) and tag
        dtype = dtypes.unknown(tag[:40] if named else "?")
        problem = f"its dtype {dtype.name} is unknown." if named else "its dtype is empty or missing."
        problem += " Save the file again, or update Weight Inspector if the type is new."
    if not checks.is_shape(shape):
        shape, problem = (), "its shape is malformed or past the limit. Save the file again."
    match offsets:
        case [int(begin), int(end)] if 0 <= begin <= end < 2**63:
            if not problem and (needed := dtype.nbytes(math.prod(shape))) != end - begin:
                problem = (
                    f"{dtype} {words.shape(shape)} takes {needed:,} bytes, but the header gives it {end - begin:,}. "
                    "Save the file again."
                )
        case _:
            begin, end, problem = 0, 0, "its offsets are malformed. Save the file again."
    return Entry(name, dtype, tuple(shape), file, start + begin, end - begin, problem=problem)


def _layout_findings(entries: list[Entry], file: str, start: int, size: int) -> list[Finding]:
    """The format wants tensors to tile the data exactly."""
    findings = checks.overlaps(entries)
    end = max((entry.offset + entry.nbytes for entry in entries), default=start)
    gaps = 0 if findings else end - start - sum(entry.nbytes for entry in entries)
    if gaps:
        findings.append(GAPS.found(f"{file} has {gaps:,} unused bytes between tensors.", mend=REPACK))
    if size > end:
        message = f"{file} has {words.plural(size - end, 'trailing byte')} after its last tensor."
        findings.append(TRAILING_BYTES.found(message, remedy=GAPS.remedy, mend=REPACK))
    return findings
