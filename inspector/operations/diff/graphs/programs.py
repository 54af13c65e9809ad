"""Whether two graphs compute the same: their operators, attributes, wiring and constants."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.core.wiring import Node, Program
from inspector.models import anatomy
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.diff.graphs import constants, landmarks, literals, places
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
    "Compare the two models' outputs; if that is intended, compare with --weights-only.",
)
GRAPH_NOT_COMPARED = Rule(
    "graph-not-compared",
    "note",
    "settings",
    "An ONNX graph's operators, attributes and constants were not compared: the other side has no graph built alike.",
    "A wrong activation, epsilon, mask or RoPE base does not show in the weights.",
    "Run both models and compare their outputs.",
)

_QUANTISING = ("DequantizeLinear", "DynamicQuantizeLinear", "com.microsoft.MatMulNBits")
_IMPLIED = ("kernel_shape", "momentum", "stash_type", "saturate")
"""Attributes that follow from the weights, or do not change what is inferred."""
_NEUTRAL = {"pads": 0, "strides": 1, "dilations": 1, "allowzero": 0, "start": 0, "noop_with_empty_axes": 0}


@dataclass
class Programs:
    """`matches` are the tensors that stand at the same place of both.

    `findings` and `statements` are about the graphs, and `of_tensors` about weights.
    """

    matches: list[Match] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    statements: list[Checked] = field(default_factory=list)
    of_tensors: list[Finding] = field(default_factory=list)
    by_two_tools: bool = False

    def leave_open(self, fact: str, reason: str = "the graph's computation was not compared") -> None:
        self.findings.append(GRAPH_NOT_COMPARED.found(fact))
        self.statements.append(skipped("settings", reason))


def compare(sides: Sequence[Side]) -> Programs:
    """Takes the tensors that it pairs, and the constants that it cannot, out of both sides."""
    result = Programs()
    ours, theirs = map(_programs, sides) if all(side.format.holds_graph for side in sides) else ({}, {})
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    stored = [_by_stored_name(side) for side in sides] if ours else []
    for key in [key for key in ours if key in theirs]:
        result.by_two_tools |= ours[key].maker != theirs[key].maker
        _Comparer(sides, stored, ours[key], theirs[key], result).run()
    if (not ours or ours.keys() != theirs.keys()) and any(side.checkpoint.graph_names.uses for side in sides):
        result.leave_open(
            "The graph's computation was not compared, as the other side has no such graph: a wrong activation, "
            "epsilon or mask would not show."
        )
    for number, side in enumerate(sides):
        paired = {(match.a, match.b)[number].name for match in result.matches}.union(side.expected)
        side.left = {key: each for key, each in side.left.items() if each.name not in paired}
    if ours and theirs:
        literals.set_aside_namesakes(*sides)
        for original, graph in (sides, sides[::-1]):
            constants.settle_positions(Export(original, graph, graph is sides[1], result.matches, result.of_tensors))
    return result


def _programs(side: Side) -> dict[str, Program]:
    """A file without nodes is a mere container of tensors."""
    return {key: each for key, each in side.checkpoint.files.wiring.programs().items() if each.nodes}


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
        self._is_resized = sorted(a.inputs.values()) != sorted(b.inputs.values())
        # Another tool, or another size of input, spells the same axes and shapes with other integers.
        self._made_alike = a.maker == b.maker and not self._is_resized

    def run(self) -> None:
        if not (alignment := align(*self._flows)):
            self._built_differently()
            return
        self._report(list(self._outputs()))
        self._report([each for pair in alignment.nodes for each in self._operators(*pair)])
        self._report([each for pair in alignment.nodes for each in self._attributes(*pair)])
        self._report(list(self._tensors(alignment)))
        self._result.statements.append(examined("settings", "the graphs were compared node by node"))

    def _report(self, differences: Sequence[tuple[str, bool]]) -> None:
        """Each is a fact, and whether it surely changes the result."""
        for is_sure in (True, False):
            if facts := list(dict.fromkeys(fact for fact, sure in differences if sure == is_sure)):
                more = f" There {'is' if len(facts) == 2 else 'are'} {len(facts) - 1:,} more." if facts[1:] else ""
                doubt = "" if is_sure else " The results may yet agree."
                message = f"The graphs differ: {facts[0]}.{more}{doubt}"
                self._result.findings.append(GRAPH_DIFFERS.found(message, severity="error" if is_sure else "warning"))

    def _built_differently(self) -> None:
        a, b = self._flows
        where = ""
        for label, node in (("A", a.first_unlike(b)), ("B", b.first_unlike(a))):
            where = f", first at {_called(node)} in {label}" if node else where
        ours, theirs = (Counter(node.operator for node in flow.nodes.values()) for flow in self._flows)
        if _signatures(a) == _signatures(b):
            is_sure = self._made_alike and len(a.program.outputs) == len(b.program.outputs)
            self._report([(f"they wire the same operators differently{where}", is_sure)])
            return
        if self._made_alike and ours == theirs:
            self._report([(f"a node takes other inputs{where}", False)])
        elif self._made_alike and not self._rounded:
            extras = (("A", ours - theirs), ("B", theirs - ours))
            said = ", and ".join(f"{label} has more of {words.some(list(extra))}" for label, extra in extras if extra)
            is_sure = all(landmarks.ESSENTIAL.issuperset(extra) for _, extra in extras)
            self._report([(f"{said}{where}", is_sure)])
        self._report([(fact, False) for fact in landmarks.differences(a, b)])
        self._result.leave_open(
            f"The graphs are built differently (A has {words.plural(ours.total(), 'node')} and B {theirs.total():,}), "
            "so their computation was not compared node by node."
        )

    def _outputs(self) -> Iterator[tuple[str, bool]]:
        ours, theirs = (flow.program.outputs for flow in self._flows)
        if len(ours) != len(theirs):
            yield from ((f"only A has the output {name}", False) for name in ours if name not in theirs)
            yield from ((f"only B has the output {name}", False) for name in theirs if name not in ours)

    def _operators(self, one: Node, two: Node) -> Iterator[tuple[str, bool]]:
        if one.operator != two.operator:
            is_sure = self._made_alike or landmarks.ESSENTIAL.issuperset((one.operator, two.operator))
            yield f"{_called(two)} in B is {one.operator} in A", is_sure

    def _attributes(self, one: Node, two: Node) -> Iterator[tuple[str, bool]]:
        for name in sorted({*one.attributes, *two.attributes}) if one.operator == two.operator else ():
            ours, theirs = one.attributes.get(name), two.attributes.get(name)
            if name in _IMPLIED or repr(ours) == repr(theirs) or (name == "transB" and self._shows_in_pair(one, two)):
                continue
            if (ours is None or theirs is None) and _is_neutral(name, theirs if ours is None else ours):
                continue
            are_floats = isinstance(ours, float) and isinstance(theirs, float)
            if not (are_floats and literals.agree(np.array(ours), np.array(theirs), self._rounded)):
                fact = f"{name} of {_called(two)} is {literals.shown(ours)} in A and {literals.shown(theirs)} in B"
                # Ranks are not known here, so an axis counted from the end may be the one counted from the start.
                may_be_one_axis = name in ("axis", "axes") and ("-" in repr(ours)) != ("-" in repr(theirs))
                yield fact, are_floats or (self._made_alike and not may_be_one_axis)

    def _shows_in_pair(self, *nodes: Node) -> bool:
        """A matrix with one use is compared as its node multiplies it."""
        for side, stored, node in zip(self._sides, self._stored, nodes, strict=True):
            operand = stored.get(node.inputs[1].name) if node.inputs[1:] else None
            if not operand or len(places.uses_of(side, operand)) != 1:
                return False
        return True

    def _tensors(self, alignment: Alignment) -> Iterator[tuple[str, bool]]:
        sized = 0
        for (ours, theirs), taker in reversed(alignment.tensors.items()):
            first, second = self._stored[0].get(ours), self._stored[1].get(theirs)
            if not first or not second:
                continue  # A scale is compared as a part of its weight.
            difference, is_pair = literals.difference(self._sides, first, second)
            are_floats = all(anatomy.is_float(each.tensor.info) for each in (first, second))
            is_shape = bool(difference) and not are_floats
            if self._is_resized and (is_shape or self._are_tables_of_two_sizes(first, second)):
                sized, is_pair = sized + 1, False
            elif difference:
                is_pair = self._made_alike or (are_floats and not self._is_resized)
                yield f"a constant of {_called(taker) if taker else 'the output'} is {difference}", is_pair
            if is_pair:
                self._result.matches.append(Match(first, second))
            else:
                self._sides[0].expected.append(first.name)
                self._sides[1].expected.append(second.name)
        if sized:
            fact = f"The inputs differ in size, which left {words.plural(sized, 'constant')} uncompared."
            self._result.leave_open(fact, "the graphs take inputs of different sizes")

    def _are_tables_of_two_sizes(self, first: Operand, second: Operand) -> bool:
        return first.shape != second.shape and all(map(constants.is_constant, self._sides, (first, second)))


def _signatures(flow: Flow) -> Counter[tuple[str, int]]:
    """A later opset may take as an input what was an attribute."""
    return Counter((node.operator, len(node.inputs)) for node in flow.nodes.values())


def _is_neutral(name: str, value: object) -> bool:
    """Whether leaving the attribute out means the same, though the operator's schema gives no default."""
    return name in _NEUTRAL and set(value if isinstance(value, tuple) else [value]) == {_NEUTRAL[name]}


def _precision(program: Program, stored: dict[str, Operand]) -> set[str]:
    types = {each.tensor.info.dtype for each in stored.values() if anatomy.is_float(each.tensor.info)}
    return types | {node.operator for node in program.nodes if node.operator in _QUANTISING}


def _called(node: Node) -> str:
    return f"the {node.operator} node {node.name}" if node.name else f"a {node.operator} node"
