"""What a pickled DTensor or ShardedTensor says of the whole tensor, and of this rank's part in it."""

import math
from typing import Any, NamedTuple

from inspector.core import limits
from inspector.core.manifest import Shape
from inspector.formats import checks
from inspector.formats.pytorch.unpickle import Call, Global

MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError)
_MOST_RANKS = 1 << 16


class Cut(NamedTuple):
    """One axis of the mesh divides one of the tensor. With a `factor` it divides each of that many bands instead."""

    mesh_axis: int
    axis: int
    factor: int = 1


class Layout(NamedTuple):
    """How a DTensor is spread: the same on every rank. `cuts` are in the order in which they are made."""

    shape: Shape
    mesh: Shape
    cuts: tuple[Cut, ...]
    problem: str | None = None

    def runs(self, coordinate: Shape) -> list[list[range]]:
        """For each axis, the indices that the rank at `coordinate` holds, in its own order."""
        runs = [[range(length)] for length in self.shape]
        for mesh_axis, axis, factor in self.cuts:
            bands = (_chunk(runs[axis], factor, number) for number in range(factor))
            runs[axis] = [run for band in bands for run in _chunk(band, self.mesh[mesh_axis], coordinate[mesh_axis])]
        return runs


def _chunk(runs: list[range], count: int, number: int) -> list[range]:
    """As `torch.chunk` cuts: equal parts, rounded up, so that the last ones are short or empty."""
    size = -(-sum(map(len, runs)) // count)
    start, taken = size * number, []
    for run in runs:
        if part := run[max(start, 0) : max(start + size, 0)]:
            taken.append(part)
        start -= len(run)
    return taken


def fields(value: Any) -> dict[Any, Any]:
    """An object's attributes, whether it has slots or not."""
    return _attributes(value.state)


def _attributes(state: Any) -> dict[Any, Any]:
    if isinstance(state, tuple):
        return {key: item for part in state if part for key, item in part.items()}
    if not isinstance(state, dict):
        raise TypeError
    return state


def shape_in(value: Any) -> Shape:
    dims = value.arguments[0] if isinstance(value, Call) and value.path == "torch.Size" else value
    if not checks.is_shape(dims):
        raise ValueError
    return tuple(dims)


def kind_of(value: Any) -> str | None:
    """`DTensor`, `ShardedTensor`, or None for anything else."""
    if not isinstance(value, Call):
        return None
    match value.path, value.arguments:
        case "torch._tensor._rebuild_from_type_v2", [_, Global(path), _, _] if path.startswith("torch.distributed."):
            kind = path.rpartition(".")[2]
            return kind if kind in ("DTensor", "ShardedTensor") else None
    return None


def whole_shape(call: Call) -> Shape:
    return shape_in(call.arguments[2][2])


def dtensor(call: Call) -> tuple[Layout, Shape | None, Any]:
    """Its layout, this rank's place in the mesh if it has one, and the local tensor. Raises one of `MALFORMED`."""
    own, shape = _attributes(call.arguments[3]), whole_shape(call)
    spec = fields(own["_spec"])
    mesh = fields(spec["mesh"])
    sizes, coordinate = _mesh_shape(mesh), mesh["_coordinate_on_dim"]
    if len(spec["placements"]) != len(sizes) or not 0 < math.prod(sizes) <= _MOST_RANKS:
        raise ValueError
    if coordinate is not None:
        coordinate = shape_in(coordinate)
        if not all(place < size for place, size in zip(coordinate, sizes, strict=True)):
            raise ValueError
    cuts, problem = [], None
    for mesh_axis, placement in enumerate(spec["placements"]):
        kind = placement.path.rpartition(".")[2]
        if kind in ("Shard", "_StridedShard"):
            said = fields(placement)
            cuts.append(Cut(mesh_axis, range(len(shape))[said["dim"]], len(range(said.get("split_factor", 1)))))
        elif kind != "Replicate" and sizes[mesh_axis] > 1:
            problem = (
                f"it was saved with the placement {kind}, so no rank holds its values. Redistribute it before saving."
            )
    if not 0 < math.prod(cut.factor for cut in cuts) * math.prod(sizes) <= limits.TENSORS:
        raise ValueError
    order = [axis for entry in spec.get("shard_order") or () for axis in shape_in(entry.arguments[1])]
    if {cut.mesh_axis for cut in cuts} <= set(order):
        cuts.sort(key=lambda cut: order.index(cut.mesh_axis))
    return Layout(shape, sizes, tuple(cuts), problem), coordinate, own["_local_tensor"]


def stored_coordinate(call: Call) -> Any:
    """The very object in a DTensor's pickle that holds this rank's place."""
    return fields(fields(_attributes(call.arguments[3])["_spec"])["mesh"])["_coordinate_on_dim"]


def _mesh_shape(mesh: dict[Any, Any]) -> Shape:
    """torch has kept it as a tensor of ranks, then as a layout with a shape, then as one with axes."""
    if "_layout" not in mesh:
        return shape_in(mesh["mesh"].arguments[2])
    layout = fields(mesh["_layout"])
    axes = [fields(axis)["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return shape_in([axis if type(axis) is int else math.prod(shape_in(axis)) for axis in axes])


def local_shards(call: Call) -> list[tuple[Shape, Any]]:
    """A ShardedTensor's parts on this rank, each with its origin. Raises one of `MALFORMED`."""
    shards = map(fields, call.arguments[3][0])
    return [(shape_in(fields(shard["metadata"])["shard_offsets"]), shard["tensor"]) for shard in shards]


def is_partial(value: Any) -> bool:
    """Whether it is a distributed tensor of which other ranks hold a part."""
    try:
        if (kind := kind_of(value)) == "DTensor":
            layout = dtensor(value)[0]
            return bool(layout.problem) or any(layout.mesh[cut.mesh_axis] > 1 for cut in layout.cuts)
        return bool(kind) and len(fields(value.arguments[3][1])["shards_metadata"]) > 1
    except MALFORMED:
        return True
