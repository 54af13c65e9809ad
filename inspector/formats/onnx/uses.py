"""Follows each stored tensor to the nodes that compute with it."""

import re
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from inspector.core.manifest import Entry
from inspector.core.wiring import Use, Wiring
from inspector.formats.onnx import scopes
from inspector.formats.onnx.tensors import Graph, text

_WEIGHT, _AFFINE = {1: "weight"}, {1: "weight", 2: "bias"}
_OPERATORS: dict[str, tuple[str, Mapping[int, str]]] = {
    **dict.fromkeys(
        ("MatMul", "FusedMatMul", "MatMulInteger", "MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
        ("product", _WEIGHT),
    ),
    "Gemm": ("product", _AFFINE),
    "QLinearMatMul": ("product", {3: "weight"}),
    "QGemm": ("product", {3: "weight", 6: "bias"}),
    **dict.fromkeys(("Conv", "FusedConv", "ConvTranspose"), ("convolution", _AFFINE)),
    "ConvInteger": ("convolution", _WEIGHT),
    "QLinearConv": ("convolution", {3: "weight", 8: "bias"}),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization"), ("norm", _AFFINE)
    ),
    "BatchNormalization": ("norm", _AFFINE | {3: "running_mean", 4: "running_var"}),
    "Gather": ("lookup", {0: "weight"}),
    "Add": ("arithmetic", {0: "bias", 1: "bias"}),
    "Mul": ("arithmetic", {0: "weight", 1: "weight"}),
}
"""Each operator's kind, and what a module calls its inputs."""
_HANDS_ON = ("Identity", "Cast", "Transpose", "DequantizeLinear", "QuantizeLinear")
_MADE_UP = re.compile(r"::|/|^[^.]*$")


class _Constant(NamedTuple):
    """A stored tensor, as some value of the graph carries it."""

    entry: Entry
    name: str
    transposed: bool = False


def wiring(graphs: Sequence[Graph], stored: Sequence[Mapping[str, Entry]]) -> Wiring:
    """`stored` has the tensors that each graph can see."""
    known: list[ChainMap[str, _Constant]] = []
    uses: list[Use] = []
    modules: list[str] = []
    for graph, entries, nodes in zip(graphs, stored, _live_nodes(graphs), strict=True):
        known.append(ChainMap() if graph.outer is None else known[graph.outer].new_child())
        # A converter to float16 lists its casts last, after the nodes that take them.
        for node in sorted(nodes, key=lambda each: not _casts_one_of(entries, each)):
            inputs = [_constant(text(value), known[-1], entries) for value in node.input]
            if handed := _handed_on(node, inputs):
                known[-1][text(node.output[0])] = handed
            else:
                modules.append(scopes.module_of(node))
                uses += _uses(node, inputs, len(modules), modules[-1])
    align = scopes.aligner(
        (use.module, use.name.rpartition(".")[0]) for use in uses if use.module and use.role and not use.anonymous
    )
    uses = _with_crowds([use._replace(module=align(use.module)) for use in uses])
    main = graphs[0].message
    inputs_, outputs = (tuple(text(value.name) for value in values) for values in (main.input, main.output))
    return Wiring(tuple(uses), frozenset(map(align, filter(None, set(modules)))), inputs_, outputs)


def _live_nodes(graphs: Sequence[Graph]) -> list[list[Any]]:
    """For each graph, the nodes that an output depends on."""
    needed: list[set[str]] = [set() for _ in graphs]
    live: list[list[Any]] = [[] for _ in graphs]
    for place in reversed(range(len(graphs))):
        _, graph, outer = graphs[place]
        producers = {value: number for number, node in enumerate(graph.node) for value in node.output}
        todo = [getattr(value, "name", value) for value in graph.output] or list(producers)
        todo += needed[place]
        numbers = set()
        while todo:
            value = todo.pop()
            if (number := producers.get(value)) is None:
                if outer is not None:
                    needed[outer].add(value)
            elif number not in numbers:
                numbers.add(number)
                todo += filter(None, graph.node[number].input)
        live[place] = [graph.node[number] for number in sorted(numbers)]
    return live


def _casts_one_of(entries: Mapping[str, Entry], node: Any) -> bool:
    return node.op_type == "Cast" and any(text(value) in entries for value in node.input)


def _constant(value: str, known: Mapping[str, _Constant], entries: Mapping[str, Entry]) -> _Constant | None:
    if entry := entries.get(value):
        return _Constant(entry, entry.name)
    return known.get(value)


def _handed_on(node: Any, inputs: Sequence[_Constant | None]) -> _Constant | None:
    """The node's output, if that is still a stored tensor."""
    if node.op_type not in _HANDS_ON or not node.output or not inputs or not (source := inputs[0]):
        return None
    if node.op_type == "Identity" and not _MADE_UP.search(output := text(node.output[0])):
        return source._replace(name=output)
    if node.op_type != "Transpose":
        return source
    if len(source.entry.shape) != 2:
        return None
    keeps_order = any(list(each.ints) == [0, 1] for each in node.attribute)
    return source if keeps_order else source._replace(transposed=not source.transposed)


def _uses(node: Any, inputs: Sequence[_Constant | None], number: int, module: str) -> Iterator[Use]:
    kind, roles = _OPERATORS.get(node.op_type, ("other", {}))
    for position, constant in enumerate(inputs):
        if not constant:
            continue
        entry, name, transposed = constant
        role, inputs_first = roles.get(position), node.op_type == "ConvTranspose"
        if kind == "product" and role == "weight":
            role = role if len(entry.shape) == 2 or node.op_type == "MatMulNBits" else None
            inputs_first = transposed == any(each.name == "transB" and each.i for each in node.attribute)
        anonymous = bool(_MADE_UP.search(name))
        if anonymous and node.op_type == "InstanceNormalization":
            role = None  # A GroupNorm is exported as this with ones and zeros, and its own parameters afterwards.
        yield Use(entry.name, name, anonymous, number, kind, module, role, inputs_first, position=position)


def _with_crowds(uses: Sequence[Use]) -> list[Use]:
    weights = {(use.module, use.tensor) for use in uses if use.is_learned and use.role == "weight"}
    products = Counter(module for module, _ in weights)
    return [
        use._replace(crowded=True) if use.is_learned and use.module and products[use.module] > 1 else use
        for use in uses
    ]
