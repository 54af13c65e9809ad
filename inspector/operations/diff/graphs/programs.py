"""Whether two graphs compute the same: their operators, attributes, wiring and constants."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.core.wiring import Node, Program
from inspector.models import anatomy
from inspector.operations.diff.graphs import constants, literals, places
from inspector.operations.diff.graphs.alignment import Alignment, Flow, align
from inspector.operations.diff.graphs.export import Export
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Match, Operand

GRAPH_DIFFERS = Rule(
    "graph-differs",
    "error",
    "settings",
    "Two ONNX graphs differ in an operator, an attribute, a constant or their wiring. A warning if they may yet agree.",
    "The same weights then give another output.",
    "Compare the two models' outputs.",
)
GRAPH_NOT_COMPARED = Rule(
    "graph-not-compared",
    "note",
    "settings",
    "An ONNX graph's operators, attributes and constants were not compared: the other side has no graph built alike.",
    "A wrong activation, epsilon, mask or RoPE base does not show in the weights.",
    "Only the two models' outputs can show that those are right.",
)

_QUANTISING = ("DequantizeLinear", "DynamicQuantizeLinear", "com.microsoft.MatMulNBits")
_ESSENTIAL = {"Relu", "LeakyRelu", "Gelu", "Erf", "Tanh", "Sigmoid", "Softmax", "LogSoftmax", "LayerNormalization"}
"""No simplifier adds or removes these and leaves all else."""
_IMPLIED = ("kernel_shape", "momentum", "stash_type", "saturate")
"""Attributes that follow from the weights, or do not change what is inferred."""


@dataclass
class Programs:
    """`matches` are the tensors that stand at the same place of both. `is_open` says that a graph was not compared.

    `findings` are about the graphs, and `of_tensors` about weights.
    """

    matches: list[Match] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    of_tensors: list[Finding] = field(default_factory=list)
    is_open: bool = False

    def leave_open(self, fact: str) -> None:
        self.is_open = True
        self.findings.append(GRAPH_NOT_COMPARED.found(fact))


def compare(sides: Sequence[Side]) -> Programs:
    """Takes the tensors that it pairs, and the constants that it cannot, out of both sides."""
    result = Programs()
    ours, theirs = (side.checkpoint.files.wiring.programs() for side in sides) if _are_graphs(sides) else ({}, {})
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    stored = [_by_stored_name(side) for side in sides] if ours else []
    for key in [key for key in ours if key in theirs]:
        _Comparer(sides, stored, ours[key], theirs[key], result).run()
    if (not ours or ours.keys() != theirs.keys()) and any(side.checkpoint.graph_names.uses for side in sides):
        result.leave_open("The graph's operators, their attributes and its constants have nothing to be compared with.")
    for number, side in enumerate(sides):
        paired = {(match.a, match.b)[number].name for match in result.matches}.union(side.expected)
        side.left = {key: each for key, each in side.left.items() if each.name not in paired}
    if ours:
        literals.set_aside_namesakes(*sides)
        for original, graph in (sides, sides[::-1]):
            constants.settle_positions(Export(original, graph, graph is sides[1], result.matches, result.of_tensors))
    return result


def _are_graphs(sides: Sequence[Side]) -> bool:
    return all(side.format.holds_graph for side in sides)


def _by_stored_name(side: Side) -> dict[str, Operand]:
    """Each tensor as its first node sees it."""
    found = {}
    for operand in side.left.values():
        uses = places.uses_of(side, operand)
        found[uses[0].tensor if uses else operand.name] = places.as_used(side, operand, uses[0]) if uses else operand
    return found


class _Comparer:
    def __init__(
        self, sides: Sequence[Side], stored: Sequence[dict[str, Operand]], a: Program, b: Program, result: Programs
    ) -> None:
        self._sides, self._stored, self._result = sides, stored, result
        self._rounded = _precision(a, stored[0]) != _precision(b, stored[1])
        self._flows = Flow(a, self._rounded), Flow(b, self._rounded)
        # Another tool, or another size of input, spells the same axes and shapes with other integers.
        self._made_alike = a.maker == b.maker and list(a.inputs.values()) == list(b.inputs.values())

    def run(self) -> None:
        alignment = align(*self._flows)
        replaced = [(one, two) for one, two in alignment.nodes if one.operator != two.operator] if alignment else []
        if not alignment or (replaced and not self._made_alike):
            self._built_differently()
            return
        self._report([(f"{_called(two)} is {one.operator} in A", True) for one, two in replaced])
        self._report([each for pair in alignment.nodes for each in self._attributes(*pair)])
        self._report(list(self._tensors(alignment)))

    def _report(self, differences: Sequence[tuple[str, bool]]) -> None:
        """Each is a fact, and whether it surely changes the result."""
        for is_sure in (True, False):
            if facts := list(dict.fromkeys(fact for fact, sure in differences if sure == is_sure)):
                more = f" There {'is' if len(facts) == 2 else 'are'} {len(facts) - 1:,} more." if facts[1:] else ""
                doubt = "" if is_sure else " They were exported differently, so that may mean the same."
                message = f"The graphs differ: {facts[0]}.{more}{doubt}"
                self._result.findings.append(GRAPH_DIFFERS.found(message, severity="error" if is_sure else "warning"))

    def _built_differently(self) -> None:
        a, b = self._flows
        where = ""
        for label, node in (("A", a.first_unlike(b)), ("B", b.first_unlike(a))):
            where = f", first at {_called(node)} in {label}" if node else where
        counts = [Counter(node.operator for node in flow.nodes.values()) for flow in self._flows]
        if not self._made_alike or self._rounded:
            sizes = f"A has {words.plural(counts[0].total(), 'node')} and B {counts[1].total():,}"
            self._result.leave_open(f"The graphs are built differently ({sizes}), so only their weights were compared.")
        elif counts[0] == counts[1]:
            self._result.findings.append(GRAPH_DIFFERS.found(f"The graphs wire the same operators differently{where}."))
        else:
            extras = (("A", counts[0] - counts[1]), ("B", counts[1] - counts[0]))
            said = [f"{label} has more of {words.some(list(extra))}" for label, extra in extras if extra]
            message = f"The graphs are built differently{where}: {', and '.join(said)}."
            is_sure = all(_ESSENTIAL.issuperset(extra) for _, extra in extras)
            self._result.findings.append(GRAPH_DIFFERS.found(message, severity="error" if is_sure else "warning"))

    def _attributes(self, one: Node, two: Node) -> Iterator[tuple[str, bool]]:
        for name in sorted({*one.attributes, *two.attributes}) if one.operator == two.operator else ():
            ours, theirs = one.attributes.get(name), two.attributes.get(name)
            if name in _IMPLIED or repr(ours) == repr(theirs) or (name == "transB" and self._shows_in_pair(one, two)):
                continue
            are_floats = isinstance(ours, float) and isinstance(theirs, float)
            if not (are_floats and literals.agree(np.array(ours), np.array(theirs), self._rounded)):
                fact = f"{name} of {_called(two)} is {literals.shown(ours)} in A and {literals.shown(theirs)} in B"
                yield fact, are_floats or self._made_alike

    def _shows_in_pair(self, *nodes: Node) -> bool:
        """A matrix with one use is compared as its node multiplies it."""
        for side, stored, node in zip(self._sides, self._stored, nodes, strict=True):
            operand = stored.get(node.inputs[1].name) if node.inputs[1:] else None
            if not operand or len(places.uses_of(side, operand)) != 1:
                return False
        return True

    def _tensors(self, alignment: Alignment) -> Iterator[tuple[str, bool]]:
        for (ours, theirs), taker in reversed(alignment.tensors.items()):
            first, second = self._stored[0].get(ours), self._stored[1].get(theirs)
            if not first or not second:
                continue  # A scale is compared as a part of its weight.
            difference, is_pair = literals.difference(self._sides, first, second)
            if difference:
                is_sure = self._made_alike or all(anatomy.is_float(each.tensor.info) for each in (first, second))
                yield f"a constant of {_called(taker) if taker else 'the output'} is {difference}", is_sure
                is_pair = is_sure
            if is_pair:
                self._result.matches.append(Match(first, second))
            else:
                self._sides[0].expected.append(first.name)
                self._sides[1].expected.append(second.name)


def _precision(program: Program, stored: dict[str, Operand]) -> set[str]:
    types = {each.tensor.info.dtype for each in stored.values() if anatomy.is_float(each.tensor.info)}
    return types | {node.operator for node in program.nodes if node.operator in _QUANTISING}


def _called(node: Node) -> str:
    return f"the {node.operator} node {node.name}" if node.name else f"a {node.operator} node"
