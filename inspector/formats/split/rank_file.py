"""One rank's `torch.save` of a state dict with DTensors or ShardedTensors in it."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from inspector.core.manifest import Entry, ParameterGroup, Pickled, Piece, Shape
from inspector.errors import FormatError
from inspector.formats import archive, checks, impostors
from inspector.formats.archive import Member
from inspector.formats.pytorch import sharded
from inspector.formats.pytorch.contents import ArchiveReader
from inspector.formats.pytorch.optimisers import parameter_groups
from inspector.formats.pytorch.sharded import Layout
from inspector.formats.pytorch.tensors import TensorReader
from inspector.formats.pytorch.tree import Walk
from inspector.formats.pytorch.unpickle import Call
from inspector.formats.split.stencil import Stencil
from inspector.sources.header import HeaderReader

_MOST_STENCILS = 8


class Local(NamedTuple):
    """A DTensor on one rank. A rank outside its mesh has no `coordinate`."""

    layout: Layout
    coordinate: Shape | None
    entry: Entry


class Shards(NamedTuple):
    """A ShardedTensor on one rank."""

    shape: Shape
    pieces: list[Piece]


@dataclass(frozen=True)
class RankFile:
    tensors: dict[str, Local | Shards | Entry]
    pickled: Pickled
    size: int
    parameter_groups: tuple[ParameterGroup, ...]

    def entries(self) -> Iterator[Entry]:
        for each in self.tensors.values():
            if isinstance(each, Shards):
                yield from (piece.entry for piece in each.pieces)
            else:
                yield each.entry if isinstance(each, Local) else each


class _Known(NamedTuple):
    """A file that was read in full. `gaps` say where the stencil has each DTensor's coordinate."""

    stencil: Stencil
    rank: RankFile
    root: str
    gaps: dict[str, range | None]

    def like(self, data: bytes, members: Mapping[str, Member], reader: HeaderReader) -> RankFile | None:
        """Another rank's file, whose `members` are named without their folder. None if it holds anything else."""
        if (values := self.stencil.fit(data)) is None:
            return None
        tensors: dict[str, Local | Shards | Entry] = {}
        coordinates: dict[tuple[range | None, Shape], Shape] = {}
        for name, tensor in self.rank.tensors.items():
            if isinstance(tensor, Shards):
                return None
            entry = tensor.entry if isinstance(tensor, Local) else tensor
            if entry.problem or not isinstance(old := entry.container, Member):
                return None
            new = members.get(old.name.removeprefix(self.root))
            if not new or (new.size, new.method) != (old.size, old.method):
                return None
            tensors[name] = entry = entry._replace(file=reader.name, container=new)
            if isinstance(tensor, Local):
                gaps, mesh = key = self.gaps[name], tensor.layout.mesh
                if key not in coordinates:
                    coordinates[key] = place = tuple(values[gap] for gap in gaps or ())
                    if len(place) != len(mesh) or not all(0 <= at < size for at, size in zip(place, mesh, strict=True)):
                        return None
                tensors[name] = Local(tensor.layout, coordinates[key], entry)
        return replace(self.rank, tensors=tensors, size=reader.size)


class RankFiles:
    """Reads the files of one save, and follows only those pickles that differ in more than the rank."""

    def __init__(self) -> None:
        self._known: dict[int | None, deque[_Known]] = defaultdict(lambda: deque(maxlen=_MOST_STENCILS))
        self._lock = threading.Lock()

    def read(self, reader: HeaderReader) -> RankFile:
        if not (head := reader.read(0, 4096)).startswith(archive.MAGIC):
            raise FormatError(f"{reader.name} {impostors.explain(head) or 'is not an archive that torch.save wrote.'}")
        zipped = archive.Archive(reader)
        if zipped.truncated:
            raise FormatError(zipped.cut_short())
        if (root := ArchiveReader.root_of(zipped)) is None or f"{root}data.pkl" not in zipped.members:
            raise FormatError(f"{reader.name} holds no data.pkl: its save was cut short, or was not torch's.")
        data, tensors = zipped.read(f"{root}data.pkl"), ArchiveReader(zipped, root, with_rows=False).tensors("data")
        members = {name.removeprefix(root): member for name, member in zipped.members.items()}
        reader.save()
        with self._lock:
            known = self._known[members["byteorder"].crc if "byteorder" in members else None]
            if rank := next(filter(None, (each.like(data, members, reader) for each in known)), None):
                return rank
            known.appendleft(_followed(data, root, tensors, reader))
            return known[0].rank


def _followed(data: bytes, root: str, tensors: TensorReader, reader: HeaderReader) -> _Known:
    stencil, walk = Stencil(data, reader.name, reader.job), _Walk(reader.name, tensors)
    walk.visit("", stencil.pickle.root)
    plain = checks.uniquely_named(found.entry for found in walk.found)
    named = {entry.name: entry for entry in plain} | walk.distributed
    rank = RankFile(named, stencil.pickle.asks, reader.size, tuple(parameter_groups(stencil.pickle.root)))
    return _Known(stencil, rank, root, {name: stencil.gaps_of(each) for name, each in walk.coordinates.items()})


class _Walk(Walk):
    """Stops at a distributed tensor, whose mesh holds tensors that are none of the model's."""

    def __init__(self, file: str, tensors: TensorReader) -> None:
        super().__init__(file, tensors)
        self.distributed: dict[str, Local | Shards] = {}
        self.coordinates: dict[str, Any] = {}

    def _descend(self, path: str, value: Any, shown: bool) -> None:
        if not (kind := sharded.kind_of(value)):
            super()._descend(path, value, shown)
            return
        name = path or "tensor"
        while name in self.distributed:
            name += "#2"
        try:
            self.distributed[name] = self._local(name, value) if kind == "DTensor" else self._shards(name, value)
        except sharded.MALFORMED:
            raise FormatError(f"{self._file} describes the {kind} {name} in a way that is not understood.") from None

    def _local(self, name: str, call: Call) -> Local:
        layout, coordinate, tensor = sharded.dtensor(call)
        self.coordinates[name] = sharded.stored_coordinate(call)
        return Local(layout, coordinate, self._entry(name, tensor))

    def _shards(self, name: str, call: Call) -> Shards:
        pieces = [Piece(origin, self._entry(name, tensor)) for origin, tensor in sharded.local_shards(call)]
        return Shards(sharded.whole_shape(call), pieces)

    def _entry(self, name: str, tensor: Any) -> Entry:
        if not (found := self._tensors.read(name, tensor)):
            raise ValueError
        return checks.without_plain_strides(found.entry)
