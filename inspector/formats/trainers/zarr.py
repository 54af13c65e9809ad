"""One zarr array, of version 2 or 3, as pieces."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inspector.core import dtypes, limits
from inspector.core.dtypes import DType
from inspector.core.manifest import Entry, Piece, Shape
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.containers import Inline, Packed
from inspector.formats.split.group import Folder
from inspector.formats.trainers import chunks
from inspector.formats.trainers.flax import BY_NUMPY_NAME
from inspector.formats.trainers.stores import Store, Value
from inspector.sources.documents import parse_object
from inspector.sources.spool import Spools

_ABSENT = 2**64 - 1


@dataclass(frozen=True)
class Layout:
    """A value of the store holds one `shard`: one `block`, or several with `index_bytes` of index after them."""

    dtype: DType
    shape: Shape
    shard: Shape
    block: Shape
    codecs: tuple[str, ...]
    separator: str
    key_prefix: tuple[str, ...] = ()
    fill: Any = None
    fortran: bool = False
    index_bytes: int = 0

    @property
    def grid(self) -> Shape:
        return tuple(-(-length // size) for length, size in zip(self.shape, self.shard, strict=True))

    @property
    def blocks(self) -> int:
        return math.prod(self.grid) * (math.prod(self.shard) // math.prod(self.block))


def layout(name: str, store: Store, folder: Folder) -> Layout:
    value = store(f"{name}/.zarray") or store(f"{name}/zarr.json")
    if not value:
        raise FormatError("the checkpoint lists it, but does not hold it. The save did not finish, or files were lost.")
    document = parse_object(f"The description of {name}", value.read(folder))
    try:
        found = _second(document) if document["zarr_format"] == 2 else _third(document)
        grids = found.shape, found.shard, found.block
        if all(map(checks.is_shape, grids)) and not any(a % b or not a for _, a, b in zip(*grids, strict=True)):
            return found
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError):
        pass
    raise FormatError("its description is malformed. Save the checkpoint again.")


def _dtype(name: str) -> DType:
    known = BY_NUMPY_NAME.get(name)
    if not known and name[:1] in "<|" and name[1:2] in "fiubc" and name[2:].isdecimal():
        known = dtypes.from_numpy(np.dtype(name))
    return known or dtypes.unknown(name[:40])


def _second(document: Mapping[str, Any]) -> Layout:
    steps = [*(document.get("filters") or ()), *filter(None, [document["compressor"]])]
    block = tuple(document["chunks"])
    return Layout(
        _dtype(document["dtype"]),
        tuple(document["shape"]),
        block,
        block,
        tuple(str(step["id"]) for step in steps),
        "/" if document.get("dimension_separator") == "/" else ".",
        fill=document["fill_value"],
        fortran=document["order"] == "F",
    )


def _third(document: Mapping[str, Any]) -> Layout:
    shard, keys = tuple(document["chunk_grid"]["configuration"]["chunk_shape"]), document["chunk_key_encoding"]
    prefix = ("c",) if keys["name"] == "default" else ()
    separator = str(keys.get("configuration", {}).get("separator", "/" if prefix else "."))
    dtype, steps = _dtype(document["data_type"]), document["codecs"]
    found = Layout(dtype, tuple(document["shape"]), shard, shard, (), separator, prefix, document["fill_value"])
    if [step["name"] for step in steps] == ["sharding_indexed"]:
        inner = steps[0]["configuration"]
        index = _codecs(inner["index_codecs"])
        if inner.get("index_location", "end") == "end" and index in ((), ("crc32c",)):
            block, steps = tuple(inner["chunk_shape"]), inner["codecs"]
            found = replace(
                found, block=block, index_bytes=16 * (math.prod(shard) // math.prod(block)) + 4 * len(index)
            )
    return replace(found, codecs=_codecs(steps))


def _codecs(steps: Any) -> tuple[str, ...]:
    """Without the step that only says that the values are little-endian bytes."""
    plain = ({"name": "bytes"}, {"name": "bytes", "configuration": {"endian": "little"}})
    return tuple(str(step["name"]) for step in steps if step not in plain)


@dataclass(frozen=True)
class Reader:
    """Unless a writer `stores_everything`, it leaves out the chunks that hold nothing but the fill value."""

    store: Store
    folder: Folder
    spools: Spools
    stores_everything: bool

    def entry(self, whole: Entry, key: str, found: Layout) -> Entry:
        size = found.dtype.nbytes(math.prod(found.block))
        if found.dtype.kind == "unknown" or found.codecs not in ((), *((each,) for each in chunks.CODECS)):
            how = " and ".join(found.codecs)[:80] if found.dtype.kind != "unknown" else found.dtype.name
            problem = f"it is stored as {how}, which cannot be decoded here."
            return whole._replace(dtype=dtypes.unknown(how), problem=problem)
        limits.enforce(whole.file, f"bytes for a chunk of {whole.name}", size, limits.DECOMPRESSED_BYTES)
        pieces = []
        for place in itertools.product(*map(range, found.grid)):
            self.folder.job.check()
            name = f"{key}/{found.separator.join((*found.key_prefix, *map(str, place))) or '0'}"
            corner = tuple(index * length for index, length in zip(place, found.shard, strict=True))
            for origin, value in self._blocks(self.store(name), corner, found):
                if value:
                    stored = self._stored(whole, name, value, found, size)
                    pieces.append(chunks.piece(stored, origin, found.block, found.fortran))
                else:
                    pieces.append(self._absent(whole, name, origin, found))
        return chunks.joined(whole, pieces)

    def _blocks(self, value: Value | None, corner: Shape, found: Layout) -> Iterator[tuple[Shape, Value | None]]:
        axes = zip(corner, found.shard, found.block, strict=True)
        origins = list(itertools.product(*(range(start, start + length, step) for start, length, step in axes)))
        body = value.length - found.index_bytes if value else 0
        if value and not value.problem and body < 0:
            value = value._replace(problem=f"{value.file} is truncated.")
        if not value or value.problem or len(origins) == 1:
            yield from ((origin, value and value._replace(length=body)) for origin in origins)
            return
        index = value._replace(offset=value.offset + body, length=16 * len(origins)).read(self.folder)
        for origin, (offset, length) in zip(origins, np.frombuffer(index, "<u8").reshape(-1, 2).tolist(), strict=True):
            problem = None if offset + length <= body else f"{value.file} is truncated or damaged."
            part = value._replace(offset=value.offset + offset, length=length, problem=problem)
            yield origin, None if offset == _ABSENT else part

    def _stored(self, whole: Entry, name: str, value: Value, found: Layout, size: int) -> Entry:
        entry = whole._replace(file=value.file, problem=value.problem)
        if found.codecs:
            chunk = chunks.Chunk(found.codecs[0], value.offset, value.length, name, value.held)
            return entry._replace(container=Packed(chunk, size, self.spools))
        if value.length != size and not value.problem:
            return entry._replace(problem=f"{value.file} holds a chunk of the wrong size.")
        return entry._replace(offset=value.offset, container=None if value.held is None else Inline(value.held))

    def _absent(self, whole: Entry, name: str, origin: Shape, found: Layout) -> Piece:
        if self.stores_everything or found.fill not in (None, 0):
            return chunks.piece(whole._replace(problem=f"The chunk {name} is missing."), origin, found.block)
        zeros = chunks.piece(whole._replace(container=Inline(bytes(whole.dtype.block_bytes))), origin, found.block)
        return zeros._replace(entry=zeros.entry._replace(strides=(0,) * len(origin)))
