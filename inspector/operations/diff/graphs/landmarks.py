"""What stays of a computation however it is exported: its activations, and the epsilons of its norms."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from inspector.core.wiring import Node
from inspector.operations.diff.graphs import literals
from inspector.operations.diff.graphs.alignment import Flow

_ACTIVATIONS = ("Relu", "LeakyRelu", "Erf", "Tanh", "Sigmoid", "Softmax", "LogSoftmax")
ESSENTIAL = frozenset((*_ACTIVATIONS, "Gelu", "LayerNormalization"))
"""No simplifier adds or removes these and leaves all else."""
_HIDING = ("Attention", "Swish", "Mish", "QuantizeLinear", "If", "Loop", "Scan")
"""These may have absorbed an activation, as may any operator of another domain."""


def differences(a: Flow, b: Flow) -> Iterator[str]:
    """For graphs that cannot be aligned. Finding nothing does not show that they agree."""
    both = [_fed_by_inputs(flow) for flow in (a, b)]
    if any("." in node.operator or node.operator in _HIDING for nodes in both for node in nodes):
        return
    ours, theirs = (Counter(map(_activation, nodes)) for nodes in both)
    if unlike := [name for name in _ACTIVATIONS if ours[name] != theirs[name]]:
        yield ", and ".join(f"{name} is applied {ours[name]:,} times in A and {theirs[name]:,} in B" for name in unlike)
    first, second = (_epsilons(nodes) for nodes in both)
    for one, two in zip(first, second, strict=True) if len(first) == len(second) else ():
        if not literals.agree(np.array(one), np.array(two), a.rounded):
            yield f"a LayerNormalization's epsilon is {literals.shown(one)} in A and {literals.shown(two)} in B"


def _fed_by_inputs(flow: Flow) -> list[Node]:
    """An exporter may compute the others ahead."""
    fed: dict[int, Node] = {}
    for number, node in flow.nodes.items():
        if any(
            each.kind in ("input", "argument") or (each.kind == "node" and each.node in fed) for each in node.inputs
        ):
            fed[number] = node
    return list(fed.values())


def _activation(node: Node) -> str:
    """Older opsets spell a GELU out."""
    if node.operator == "Gelu":
        return "Tanh" if node.attributes.get("approximate") == "tanh" else "Erf"
    return node.operator


def _epsilons(nodes: list[Node]) -> list[float]:
    found = (node.attributes.get("epsilon") for node in nodes if node.operator == "LayerNormalization")
    return sorted(each for each in found if isinstance(each, float))
