"""Modules as rectangles whose area is their size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inspector.operations.info.overview import Module
from inspector.render.sections import walk

_MOST_TILES = 80
_ASPECT = 3.0


@dataclass(frozen=True)
class Tile:
    """Left, top, width and height are in percent."""

    module: Module
    hue: int
    box: tuple[float, float, float, float]


def tiles(modules: Sequence[Module]) -> list[Tile]:
    leaves = sorted(
        (module for _, module in walk(modules) if not module.children and module.nbytes), key=lambda m: -m.nbytes
    )
    if rest := leaves[_MOST_TILES:]:
        totals = (sum(getattr(module, key) for module in rest) for key in ("tensors", "parameters", "nbytes"))
        tensors, parameters, nbytes = totals
        leaves[_MOST_TILES:] = [Module("others", f"{len(rest):,} others", tensors, parameters, nbytes, ())]
    parents = list(dict.fromkeys(module.path.removesuffix(module.name) for module in leaves))
    return [
        Tile(module, (235 + 67 * parents.index(module.path.removesuffix(module.name))) % 360, box)
        for module, box in _halve(leaves, 0, 0, 100, 100)
    ]


def _halve(
    modules: Sequence[Module], left: float, top: float, width: float, height: float
) -> Iterator[tuple[Module, tuple[float, float, float, float]]]:
    """Split the list where its weight is half, and the rectangle across its longer side."""
    if len(modules) < 2:
        yield from ((module, (left, top, width, height)) for module in modules)
        return
    total = sum(module.nbytes for module in modules)
    cut = min(range(1, len(modules)), key=lambda at: abs(2 * sum(module.nbytes for module in modules[:at]) - total))
    share = sum(module.nbytes for module in modules[:cut]) / total
    if width * _ASPECT > height * 1.6:
        yield from _halve(modules[:cut], left, top, width * share, height)
        yield from _halve(modules[cut:], left + width * share, top, width * (1 - share), height)
    else:
        yield from _halve(modules[:cut], left, top, width, height * share)
        yield from _halve(modules[cut:], left, top + height * share, width, height * (1 - share))
