"""Orbax: a tree of zarr arrays, which `_METADATA` lists."""

import math
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from inspector.core import dtypes, limits, words
from inspector.core.findings import Rule
from inspector.core.manifest import Entry, Manifest
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.containers import Inline
from inspector.formats.split import joining
from inspector.formats.split.group import Folder, Group, SplitFormat
from inspector.sources.documents import parse_object
from inspector.sources.spool import Spools

ABSENT_CHUNKS = Rule(
    "absent-chunks",
    "note",
    "files",
    "An older Orbax checkpoint lacks some chunks, which are read as zeros, as Orbax reads them.",
    "Such versions leave out a chunk of zeros, so a lost chunk looks the same.",
)

_INDEX = "_METADATA"
_PART = r"(?:ocdbt\.process_\d+/)?(?:d/[0-9a-f]{32}|manifest\.ocdbt)|[^/]+/(?:zarr\.json|\d+(?:\.\d+)*)"
_DATA = re.compile(rf"(|.*?/)(?:{_PART})")
_OPTIMISER_ITEM = re.compile(r"opt_state|optimi[sz]er(_state)?")


def _groups(paths: list[str]) -> Iterator[Group]:
    data: dict[str, list[str]] = {}
    for match in filter(None, map(_DATA.fullmatch, paths)):
        data.setdefault(match[1], []).append(match[0])
    for path in (path for path in paths if posixpath.basename(path) == _INDEX):
        yield Group(path, (path, *data.get(path.removesuffix(_INDEX), ())), _assemble, is_index=True)


def _keys(index: str, document: Mapping[str, Any]) -> list[str]:
    """Of the arrays. The tree also has empty nodes and strings."""
    try:
        return [
            ".".join(str(each["key"]) for each in leaf["key_metadata"])
            for leaf in document["tree_metadata"].values()
            if not leaf["value_metadata"]["skip_deserialize"] and leaf["value_metadata"].get("value_type") != "string"
        ]
    except (KeyError, TypeError, AttributeError):
        raise FormatError(f"{index} does not describe a tree as Orbax does. Save the checkpoint again.") from None


def _assemble(group: Group, folder: Folder) -> Manifest:
    from inspector.formats.trainers import stores, zarr

    index, content = group.path, folder.content(group.path)
    document = parse_object(index, content)
    keys = _keys(index, document)
    limits.enforce(index, "tensors", len(keys), limits.TENSORS)
    has_database = document.get("use_ocdbt") or folder.has(index.removesuffix(_INDEX) + stores.MANIFEST)
    store = stores.in_database(index, folder) if has_database else stores.in_files(index, folder)

    def describe(key: str) -> zarr.Layout | FormatError:
        try:
            return zarr.layout(key, store, folder)
        except FormatError as error:
            return error

    described = dict(zip(keys, folder.job.map(describe, keys, 16 if folder.source.remote else 1), strict=True))
    layouts = {key: each for key, each in described.items() if isinstance(each, zarr.Layout)}
    limits.enforce(index, "chunks", sum(each.blocks for each in layouts.values()), limits.ARRAY_ITEMS)
    sizes = {key: each.dtype.nbytes(math.prod(each.shape)) for key, each in layouts.items()}
    # A row may run through all the chunks of a tensor, so those must fit side by side once unpacked.
    spools = Spools(at_least=max(sizes.values(), default=0))
    reader = zarr.Reader(store, folder, spools, document.get("store_array_data_equal_to_fill_value") is True)
    # An item that is saved apart has its name only in its folder's.
    item = posixpath.basename(posixpath.dirname(folder.source.address(index).replace("\\", "/")))
    prefix = "opt_state." if _OPTIMISER_ITEM.fullmatch(item) else ""
    entries = []
    for key, found in described.items():
        if isinstance(found, FormatError):
            entries.append(Entry(prefix + key, dtypes.unknown("?"), (), index, 0, 0, problem=str(found)))
        else:
            entries.append(
                reader.entry(Entry(prefix + key, found.dtype, found.shape, index, 0, sizes[key]), key, found)
            )
    findings = checks.unreadable(each for each in entries if not each.pieces)
    findings += joining.findings([each for each in entries if each.pieces])
    if filled := [each.name for each in entries if any(map(_is_filled, each.ranges))]:
        message = f"{words.some(filled)}: some chunks are not stored, and are read as zeros."
        findings.append(ABSENT_CHUNKS.found(message, filled[0], others=filled[1:]))
    return Manifest("orbax", index, len(content), tuple(entries), findings=tuple(findings))


def _is_filled(entry: Entry) -> bool:
    return isinstance(entry.container, Inline) and entry.strides is not None and not any(entry.strides)


ORBAX = SplitFormat(re.compile(rf"(^|/)({_INDEX}|{_PART})$"), _groups)
