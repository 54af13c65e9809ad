"""Small JSON files beside the weights: configs and shard indexes."""

import json
from itertools import chain
from typing import Any

from inspector.core import limits
from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import FormatError, LimitError
from inspector.sources.cache import Cache

_NESTED = frozenset((list, dict))


def read_document(file: ByteFile, cache: Cache, job: Job) -> bytes:
    slot = cache.slot("document", [file], job)
    if (cached := slot.get()) is not None:
        return cached
    data = file.read_all(limits.JSON_BYTES, job)
    if data is None:
        raise LimitError(f"{file.name} is larger than the limit of {limits.JSON_BYTES:,} bytes for a JSON file.")
    slot.put(data)
    return data


def nesting(document: Any) -> int:
    """How deep lists and objects go, counted no further than just past the limit."""
    depth, level = 0, [document]
    while (level := [item for item in level if type(item) in _NESTED]) and depth <= limits.NESTING:
        depth, level = (
            depth + 1,
            list(chain.from_iterable(each.values() if type(each) is dict else each for each in level)),
        )
    return depth


def parse_object(name: str, data: bytes) -> dict[str, Any]:
    """Takes UTF-8 and UTF-16, with or without a byte-order mark, and Windows-1252."""
    try:
        try:
            document = json.loads(data, strict=False)
        except UnicodeDecodeError:
            document = json.loads(data.decode("cp1252", errors="replace"), strict=False)
    except (ValueError, RecursionError) as error:
        cause = "it is a Git LFS pointer" if data.startswith(b"version https://git-lfs") else error
        raise FormatError(f"{name} is not valid JSON: {cause}. Repair it or download it again.") from None
    limits.enforce(name, "or more levels of nesting", nesting(document), limits.NESTING)
    if not isinstance(document, dict):
        raise FormatError(f"{name} does not hold a JSON object. Repair it or download it again.")
    return document
