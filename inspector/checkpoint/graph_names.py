"""Names for the weights that a graph stores under made-up ones, from the nodes that use them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from inspector.checkpoint.tensor import TensorInfo
from inspector.core.wiring import Use

_REAL = ("F64", "F32", "F16", "BF16")


class Stored(NamedTuple):
    name: str
    transposed: bool

    def describe(self, info: TensorInfo, name: str) -> TensorInfo:
        return info._replace(name=name, shape=info.shape[::-1] if self.transposed else info.shape)


@dataclass(frozen=True)
class GraphNames:
    """`stored` leads from each new name to its tensor. `uses` are by the names of the listing."""

    names: Collection[str] = ()
    stored: Mapping[str, Stored] = field(default_factory=dict)
    uses: Mapping[str, list[Use]] = field(default_factory=dict)

    @cached_property
    def listed(self) -> Mapping[str, str]:
        """The new name of each tensor that has one."""
        return {each.name: name for name, each in self.stored.items()}

    @classmethod
    def of(
        cls, uses: Mapping[str, list[Use]], names: Collection[str], info_of: Callable[[str], TensorInfo | None]
    ) -> "GraphNames":
        stored: dict[str, Stored] = {}
        for name, (first, *_) in uses.items():
            place, info = first.place, info_of(name)
            if not (place and first.anonymous and first.is_learned) or place in names or place in stored:
                continue
            # Codes whose real values are unknown stay as they are stored.
            if info and info.dtype in _REAL and not info.problem and name in names:
                stored[place] = Stored(name, first.is_matrix and first.inputs_first and len(info.shape) == 2)
        listed = {each.name: name for name, each in stored.items()}
        renamed = dict.fromkeys(listed.get(name, name) for name in names)
        return cls(renamed.keys(), stored, {listed.get(name, name): each for name, each in uses.items()})


def by_tensor(uses: Iterable[Use], weights: Mapping[str, str]) -> dict[str, list[Use]]:
    """`weights` has the name of each quantised weight, by that of its codes."""
    found: dict[str, list[Use]] = defaultdict(list)
    for use in uses:
        name = weights.get(use.tensor, use.tensor)
        found[name].append(use._replace(name=name) if use.name == use.tensor else use)
    return dict(found)
