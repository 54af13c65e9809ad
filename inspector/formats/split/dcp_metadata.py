"""What the `.metadata` of a `torch.distributed.checkpoint` folder says: each tensor's chunks, and where they lie."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from inspector.core import dtypes, limits, words
from inspector.core.dtypes import DType
from inspector.core.manifest import Pickled, Shape
from inspector.errors import FormatError
from inspector.formats import impostors
from inspector.formats.pytorch import imports, is_pickle
from inspector.formats.pytorch.sharded import fields, shape_in
from inspector.formats.pytorch.tensors import BY_TORCH_NAME
from inspector.formats.pytorch.unpickle import Call
from inspector.formats.split import dcp_pickle
from inspector.sources.base import sibling
from inspector.sources.header import HeaderReader


class Stored(NamedTuple):
    file: str
    offset: int
    length: int


class Described(NamedTuple):
    """`chunks` are pairs of origin and shape."""

    dtype: DType
    shape: Shape
    chunks: list[tuple[Shape, Shape]]


@dataclass(frozen=True)
class Metadata:
    """`places` go by name and origin. An item that is no tensor has None for its origin."""

    tensors: dict[str, Described]
    places: dict[tuple[str, Shape | None], Stored]
    pickled: Pickled
    size: int


def read(reader: HeaderReader) -> Metadata:
    file = reader.name
    limits.enforce(file, "bytes", reader.size, limits.HEADER_BYTES)
    data = reader.read(0, reader.size)
    if not is_pickle(data):
        cause = impostors.explain(data[:4096]) or "is not the metadata of a distributed checkpoint. Check the file."
        raise FormatError(f"{file} {cause}")
    pickle = dcp_pickle.load(data, file, reader.job)
    try:
        root, reading = fields(pickle.root), _Reading(file)
        tensors = dict(reading.tensors(root["state_dict_metadata"]))
        metadata = Metadata(tensors, dict(reading.places(root["storage_data"])), pickle.asks, reader.size)
    except (ValueError, TypeError, KeyError, IndexError, AttributeError):
        reached = imports.dangerous(pickle.asks.imports)
        advice = f"It reaches for {words.some(reached)}. Do not load it." if reached else "Copy it again."
        raise FormatError(f"{file} does not describe a distributed checkpoint as torch does. {advice}") from None
    reader.save()
    return metadata


class _Reading:
    """Equal records are often one object, which is then checked once."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._shapes: dict[Any, Shape] = {}
        self._chunks: dict[Any, tuple[Shape, Shape]] = {}
        self._paths: dict[str, str] = {}

    def tensors(self, items: Any) -> Iterator[tuple[str, Described]]:
        total = 0
        for name, item in _items(items):
            if not isinstance(name, str):
                raise TypeError
            if item.path.endswith("BytesStorageMetadata"):
                continue
            own = fields(item)
            state = own["properties"].state
            path = (state["dtype"] if isinstance(state, dict) else state[0]).path
            dtype = BY_TORCH_NAME.get(path.removeprefix("torch."))
            limits.enforce(self._file, "or more pieces", total := total + 1 + len(own["chunks"]), limits.TENSORS)
            chunks = [(type(each) is Call and self._chunks.get(each)) or self._chunk(each) for each in own["chunks"]]
            # torch counts FP4 in pairs, so its chunks would be misplaced.
            known = dtype if dtype and dtype.bits >= 8 else dtypes.unknown(path[:40])
            yield name, Described(known, shape_in(own["size"]), chunks)

    def places(self, items: Any) -> Iterator[tuple[tuple[str, Shape | None], Stored]]:
        for index, info in _items(items):
            key, place = index.state, info.state
            name, origin, offset, length = key["fqn"], key.get("offset"), place["offset"], place["length"]
            if not (type(name) is str and type(offset) is type(length) is int and 0 <= offset | length < 2**62):
                raise ValueError
            if place.get("transform_descriptors"):
                raise FormatError(
                    f"{self._file} says that its files went through an extension, such as compression, which cannot "
                    "be read. Convert them with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch`."
                )
            yield (name, origin and self._shape(origin)), Stored(self._path(place["relative_path"]), offset, length)

    def _chunk(self, chunk: Any) -> tuple[Shape, Shape]:
        own = fields(chunk)
        return self._chunks.setdefault(chunk, (shape_in(own["offsets"]), shape_in(own["sizes"])))

    def _shape(self, size: Any) -> Shape:
        if type(size) is not Call:
            return shape_in(size)
        return self._shapes.get(size) or self._shapes.setdefault(size, shape_in(size))

    def _path(self, relative: Any) -> str:
        if type(relative) is not str:
            raise TypeError
        if relative not in self._paths:
            if not (path := sibling(self._file, relative)):
                raise FormatError(f"{self._file} names {relative[:200]}, which is outside its folder. It is not read.")
            self._paths[relative] = path
        return self._paths[relative]


def _items(mapping: Any) -> Any:
    return (mapping if isinstance(mapping, dict) else mapping.items).items()
