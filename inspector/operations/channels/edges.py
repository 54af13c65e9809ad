"""The channels along the two edges of a tensor's heatmap."""

from contextlib import suppress
from dataclasses import dataclass

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.errors import UsageError
from inspector.operations.channels.division import Division, divide
from inspector.operations.channels.result import Channels, of_each
from inspector.stats.heatmap import Grid


@dataclass(frozen=True)
class Edges:
    """Rows and columns are those of the picture. `groups` are heads or experts, where the tensor has such."""

    grid: Grid
    rows: Channels
    columns: Channels
    groups: Channels | None = None


def has_edges(tensor: Tensor) -> bool:
    return min(Grid(tensor.shape).extent) > 1


def of(checkpoint: Checkpoint, tensor: Tensor) -> Edges:
    grid, axes = Grid(tensor.shape), tuple(range(tensor.ndim))
    divisions = [
        Division("row", tensor.indices, axes[: grid.split]),
        Division("column", tensor.indices, axes[grid.split :]),
    ]
    for per in ("head", "expert"):
        with suppress(UsageError):
            divisions.append(divide(checkpoint, tensor, per))
    return Edges(grid, *of_each(checkpoint, tensor, divisions[:3]))
