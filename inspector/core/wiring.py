"""What a graph does with the tensors that it stores."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Use(NamedTuple):
    """One input of a node that leads to an output, fed by a stored tensor."""

    tensor: str
    """The stored name; for a quantised weight, that of its codes."""
    name: str
    """What the node calls it. An exporter stores equal tensors once, and may hand them on under their own names."""
    anonymous: bool
    """`name` was made up by the exporter."""
    node: int
    kind: str
    """`product`, `convolution`, `norm`, `lookup`, `arithmetic` or `other`."""
    module: str
    """The module that the node was traced in. Empty if the graph does not say."""
    role: str | None = None
    """What a module calls this input: `weight`, `bias` and so on."""
    inputs_first: bool = False
    """A weight is stored [in, out]."""
    crowded: bool = False
    """Its module has several weights, as `MultiheadAttention` has, and so names none."""
    position: int = 0
    """Which of the node's inputs it is."""

    @property
    def place(self) -> str | None:
        """The name of the parameter that belongs here."""
        return f"{self.module}.{self.role}" if self.module and self.role and not self.crowded else None

    @property
    def is_matrix(self) -> bool:
        return self.kind == "product" and self.role == "weight"

    @property
    def is_learned(self) -> bool:
        """Only a parameter makes sense here; a mask or a rotary table does not."""
        return self.kind in ("product", "convolution") and self.role is not None


@dataclass(frozen=True)
class Wiring:
    """`uses` are in the order of the nodes. `modules` are all those that a node was traced in."""

    uses: tuple[Use, ...] = ()
    modules: frozenset[str] = frozenset()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    def prefixed(self, prefix: str) -> "Wiring":
        uses = (
            use._replace(tensor=prefix + use.tensor, name=prefix + use.name, module=use.module and prefix + use.module)
            for use in self.uses
        )
        return Wiring(tuple(uses), frozenset(prefix + each for each in self.modules), self.inputs, self.outputs)

    @classmethod
    def joined(cls, parts: Iterable["Wiring"]) -> "Wiring":
        whole = cls()
        for part in parts:
            first = whole.uses[-1].node + 1 if whole.uses else 0
            uses = (*whole.uses, *(use._replace(node=first + use.node) for use in part.uses))
            whole = cls(uses, whole.modules | part.modules, whole.inputs + part.inputs, whole.outputs + part.outputs)
        return whole
