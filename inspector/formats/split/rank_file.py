"""One rank's `torch.save` of a state dict with DTensors or ShardedTensors in it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from inspector.core.manifest import Entry, ParameterGroup, Pickled, Piece, Shape
from inspector.errors import FormatError
from inspector.formats import archive, checks, impostors
from inspector.formats.pytorch import sharded
from inspector.formats.pytorch.contents import ArchiveReader
from inspector.formats.pytorch.optimisers import parameter_groups
from inspector.formats.pytorch.sharded import Layout
from inspector.formats.pytorch.tensors import TensorReader
from inspector.formats.pytorch.tree import Walk
from inspector.formats.pytorch.unpickle import Call
from inspector.sources.header import HeaderReader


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


def read(reader: HeaderReader) -> RankFile:
    if not (head := reader.read(0, 4096)).startswith(archive.MAGIC):
        raise FormatError(f"{reader.name} {impostors.explain(head) or 'is not an archive that torch.save wrote.'}")
    members = archive.Archive(reader)
    if members.truncated:
        raise FormatError(members.cut_short())
    if (root := ArchiveReader.root_of(members)) is None:
        raise FormatError(f"{reader.name} is not an archive that torch.save wrote.")
    contents = ArchiveReader(members, root, with_rows=False)
    pickle = contents.pickle("data.pkl")
    walk = _Walk(reader.name, contents.tensors("data"))
    walk.visit("", pickle.root)
    reader.save()
    plain = checks.uniquely_named(found.entry for found in walk.found)
    tensors = {entry.name: entry for entry in plain} | walk.distributed
    return RankFile(tensors, pickle.asks, reader.size, tuple(parameter_groups(pickle.root)))


class _Walk(Walk):
    """Stops at a distributed tensor, whose mesh holds tensors that are none of the model's."""

    def __init__(self, file: str, tensors: TensorReader) -> None:
        super().__init__(file, tensors)
        self.distributed: dict[str, Local | Shards] = {}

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
        return Local(layout, coordinate, self._entry(name, tensor))

    def _shards(self, name: str, call: Call) -> Shards:
        pieces = [Piece(origin, self._entry(name, tensor)) for origin, tensor in sharded.local_shards(call)]
        return Shards(sharded.whole_shape(call), pieces)

    def _entry(self, name: str, tensor: Any) -> Entry:
        if not (found := self._tensors.read(name, tensor)):
            raise ValueError
        return checks.without_plain_strides(found.entry)
