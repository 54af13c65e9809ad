"""Which tensor goes into which shard, and where in it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from inspector.core import names
from inspector.engine import prefetch
from inspector.operations.convert.plan import Component, Plan, Planned, json_bytes

_SUFFIX = ".safetensors"
_LENGTH_AND_PADDING = 16


@dataclass(frozen=True)
class Shard:
    """`tensors` are in the order of their bytes. `prefix` makes their names the plan's."""

    path: str
    tensors: Mapping[str, Planned]
    metadata: Mapping[str, str]
    prefix: str = ""

    @cached_property
    def header(self) -> bytes:
        entries: dict[str, object] = {"__metadata__": self.metadata}
        end = 0
        for name, each in self.tensors.items():
            entries[name] = _entry(each, end, end := end + each.nbytes)
        text = _compact(entries)
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(each.nbytes for each in self.tensors.values())


def _entry(planned: Planned, start: int, end: int) -> dict[str, object]:
    return {"dtype": planned.dtype.name, "shape": planned.tensor.shape, "data_offsets": [start, end]}


def _compact(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def shards_of(plan: Plan, component: Component, most_bytes: int) -> list[Shard]:
    """No file is larger than `most_bytes`, unless one weight is."""
    metadata = plan.metadata.get(component.prefix, {"format": "pt"})
    room = most_bytes - len(_compact({"__metadata__": metadata})) - _LENGTH_AND_PADDING
    filled: list[dict[str, Planned]] = []
    used = 0
    for weight in _weights(plan.tensors_of(component)):
        size = sum(each.nbytes + len(_compact({name: _entry(each, room, room)})) for name, each in weight.items())
        if not filled or used + size > room:
            filled.append({})
            used = 0
        filled[-1] |= weight
        used += size
    numbers = [f"-{number:05}-of-{len(filled):05}" for number in range(1, len(filled) + 1)] if filled[1:] else [""]
    return [
        Shard(component.path(component.stem + number + _SUFFIX), _in_order(tensors), metadata, component.prefix)
        for number, tensors in zip(numbers, filled, strict=False)
    ]


def _weights(tensors: Mapping[str, Planned]) -> Iterator[dict[str, Planned]]:
    """The parts of a quantised weight stay together, since some loaders look for them in one file."""
    weights: dict[object, dict[str, Planned]] = {}
    for name in names.natural_sorted(tensors):
        weights.setdefault(tensors[name].part_of or (name,), {})[name] = tensors[name]
    yield from weights.values()


def _in_order(tensors: Mapping[str, Planned]) -> dict[str, Planned]:
    """Widest first, so that every tensor is aligned; then as in the source, so that reads run on."""
    return dict(sorted(tensors.items(), key=lambda item: (-item[1].dtype.bits, prefetch.place(item[1].tensor))))


def index_of(component: Component, shards: list[Shard]) -> dict[str, bytes]:
    """By its path. One shard needs none."""
    if len(shards) < 2:
        return {}
    homes = {name: shard.path.rpartition("/")[2] for shard in shards for name in shard.tensors}
    total = sum(each.nbytes for shard in shards for each in shard.tensors.values())
    content = {"metadata": {"total_size": total}, "weight_map": dict(sorted(homes.items()))}
    return {component.path(f"{component.stem}{_SUFFIX}.index.json"): json_bytes(content)}
