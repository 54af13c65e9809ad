"""Walks two graphs side by side from their outputs, to see which node or tensor stands for which."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from inspector.core.wiring import Node, Program, Value

_COMMUTATIVE = ("Add", "Mul", "And", "Or", "Equal", "Min", "Max")
_FLOAT_TYPES = (1, 10, 11, 16)
_OF_INTEGERS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_MOST_PARTNERS = 8


class Flow:
    """A program without the nodes that only hand a value on. If `rounded`, casts and quantised weights do just that."""

    def __init__(self, program: Program, rounded: bool) -> None:
        self.program = program
        self.rounded = rounded
        self._sources: dict[int, Value] = {}
        self._prints: dict[int, int] = {}
        self.nodes: dict[int, Node] = {}
        for number in _in_order(program):
            node = program.nodes[number]
            node = node._replace(inputs=tuple(map(self.source, node.inputs)))
            if handed := self._handed_on(node):
                self._sources[number] = handed
            elif node.operator != "Constant":
                self.nodes[number] = node = _unquantised(node) if rounded else node
                prints = [self.fingerprint(each) for each in node.inputs]
                order = sorted(prints) if node.operator in _COMMUTATIVE else prints
                self._prints[number] = hash((node.operator, *order))

    def source(self, value: Value) -> Value:
        return self._sources.get(value.node, value) if value.kind == "node" and not value.output else value

    def node(self, value: Value) -> Node:
        """A Constant that holds no tensor is only in the program."""
        return self.nodes.get(value.node) or self.program.nodes[value.node]

    def fingerprint(self, value: Value) -> int:
        """Equal for values that the same operators compute, in the same way, from any tensors."""
        return hash((self._prints.get(value.node, 0), value.output) if value.kind == "node" else value.kind)

    def first_unlike(self, other: "Flow") -> Node | None:
        known = set(other._prints.values())
        return next((self.nodes[number] for number, each in self._prints.items() if each not in known), None)

    def _handed_on(self, node: Node) -> Value | None:
        if not node.inputs:
            return None
        if node.operator == "Identity":
            return node.inputs[0]
        if not self.rounded:
            return None
        if node.operator in ("DequantizeLinear", "DynamicQuantizeLinear"):
            return node.inputs[0]
        if node.operator == "Cast" and node.attributes.get("to") in _FLOAT_TYPES:
            return node.inputs[0]
        # A product of integers is multiplied by its scales.
        if node.operator == "Mul" and node.inputs[0].kind == "node":
            is_scaling = self.program.nodes[node.inputs[0].node].operator in _OF_INTEGERS
            return node.inputs[0] if is_scaling and self._is_scale(node.inputs[-1]) else None
        return None

    def _is_scale(self, value: Value) -> bool:
        factors = self.node(value).inputs if value.kind == "node" else ()
        return any(each.kind == "node" and self.node(each).operator == "DynamicQuantizeLinear" for each in factors)


def _in_order(program: Program) -> Iterator[int]:
    """Each node after those that feed it. A subgraph's come later in the file, as do a converter's casts."""
    entered: set[int] = set()
    todo = [(number, False) for number in reversed(range(len(program.nodes)))]
    while todo:
        number, is_fed = todo.pop()
        if is_fed:
            yield number
        elif number not in entered:
            entered.add(number)
            todo.append((number, True))
            todo += ((each.node, False) for each in program.nodes[number].inputs if each.kind == "node")


def _unquantised(node: Node) -> Node:
    if node.operator == "com.microsoft.MatMulNBits" and len(node.inputs) <= 4:
        return Node(node.name, "MatMul", {}, node.inputs[:2])
    if node.operator in _OF_INTEGERS:
        return node._replace(operator=_OF_INTEGERS[node.operator], inputs=node.inputs[:2])
    return node


@dataclass
class Alignment:
    """`tensors` has each pair of stored names, with a node of B that takes it. `nodes` may differ in their operator."""

    nodes: list[tuple[Node, Node]] = field(default_factory=list)
    tensors: dict[tuple[str, str], Node | None] = field(default_factory=dict)


def align(a: Flow, b: Flow) -> Alignment | None:
    """None unless the two are wired alike, from every output that both have."""
    first, second = a.program, b.program
    if not (outputs := _counterparts(list(first.outputs), list(second.outputs))):
        return None
    inputs = _counterparts(list(first.inputs), list(second.inputs))
    todo: list[tuple[Value, Value, Node | None]] = [
        (first.outputs[ours], second.outputs[theirs], None) for ours, theirs in outputs.items()
    ]
    found, most = Alignment(), _MOST_PARTNERS * (len(first.nodes) + len(second.nodes))
    seen: dict[tuple[int, int], tuple[Node, Node]] = {}
    while todo:
        ours, theirs, taker = todo.pop()
        ours, theirs = a.source(ours), b.source(theirs)
        if (ours.kind, ours.output) != (theirs.kind, theirs.output):
            return None
        if ours.kind == "stored":
            found.tensors.setdefault((ours.name, theirs.name), taker)
        elif ours.kind != "node":
            if theirs.name != (inputs.get(ours.name) if ours.kind == "input" else ours.name):
                return None
        elif (theirs.node, ours.node) not in seen:
            seen[theirs.node, ours.node] = one, two = a.node(ours), b.node(theirs)
            if len(one.inputs) != len(two.inputs) or len(seen) > most:
                return None
            todo += ((*pair, two) for pair in _inputs(one, two, a, b))
    found.nodes = [seen[key] for key in sorted(seen)]
    return found


def _counterparts(ours: list[str], theirs: list[str]) -> dict[str, str]:
    """By position if there are as many under other names, and else by name."""
    if len(ours) == len(theirs) and set(ours) != set(theirs):
        return dict(zip(ours, theirs, strict=True))
    return {name: name for name in ours if name in theirs}


def _inputs(one: Node, two: Node, a: Flow, b: Flow) -> Iterator[tuple[Value, Value]]:
    ours, theirs = [*map(a.fingerprint, one.inputs)], [*map(b.fingerprint, two.inputs)]
    is_turned = one.operator in _COMMUTATIVE and ours != theirs and ours == theirs[::-1]
    return zip(one.inputs, two.inputs[::-1] if is_turned else two.inputs, strict=True)
