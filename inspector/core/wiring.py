"""What a graph does with the tensors that it stores."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple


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


class Value(NamedTuple):
    """What feeds a node. An `argument` is an input of a subgraph or function, named by its depth."""

    kind: Literal["node", "stored", "input", "argument", "absent"]
    name: str = ""
    node: int = 0
    output: int = 0


class Node(NamedTuple):
    """`attributes` include the operator's defaults."""

    name: str
    operator: str
    attributes: Mapping[str, Any]
    inputs: tuple[Value, ...]


class Program(NamedTuple):
    """What one file computes. `inputs` has their shapes, and `maker` the tool and opsets that it was written with."""

    nodes: tuple[Node, ...]
    inputs: Mapping[str, tuple[int, ...]]
    outputs: Mapping[str, Value]
    maker: tuple[object, ...]

    def prefixed(self, prefix: str) -> "Program":
        def renamed(value: Value) -> Value:
            return value._replace(name=prefix + value.name) if value.kind == "stored" else value

        nodes = tuple(node._replace(inputs=tuple(map(renamed, node.inputs))) for node in self.nodes)
        return self._replace(nodes=nodes, outputs={name: renamed(each) for name, each in self.outputs.items()})


@dataclass(frozen=True)
class Wiring:
    """`uses` are in the order of the nodes. `modules` are all those that a node was traced in."""

    uses: tuple[Use, ...] = ()
    modules: frozenset[str] = frozenset()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    builders: tuple[tuple[str, Callable[[], Program]], ...] = field(default=(), compare=False, repr=False)
    """For each file, the prefix of its names and what makes its program, which only a comparison of graphs needs."""

    def programs(self) -> dict[str, Program]:
        return {prefix: build().prefixed(prefix) for prefix, build in self.builders}

    def prefixed(self, prefix: str) -> "Wiring":
        uses = (
            use._replace(tensor=prefix + use.tensor, name=prefix + use.name, module=use.module and prefix + use.module)
            for use in self.uses
        )
        builders = tuple((prefix + own, build) for own, build in self.builders)
        modules = frozenset(prefix + each for each in self.modules)
        return replace(self, uses=tuple(uses), modules=modules, builders=builders)

    @classmethod
    def joined(cls, parts: Iterable["Wiring"]) -> "Wiring":
        whole = cls()
        for part in parts:
            first = whole.uses[-1].node + 1 if whole.uses else 0
            uses = (*whole.uses, *(use._replace(node=first + use.node) for use in part.uses))
            inputs, outputs = whole.inputs + part.inputs, whole.outputs + part.outputs
            whole = cls(uses, whole.modules | part.modules, inputs, outputs, whole.builders + part.builders)
        return whole
