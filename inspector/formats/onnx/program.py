"""What a model computes, without the names of its values: nodes, their effective attributes, and what feeds them."""

import hashlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from inspector.core.manifest import Entry
from inspector.core.wiring import Node, Program, Value
from inspector.formats.onnx.tensors import Graph, text

_LABELS = ("name", "doc_string")
_SCALARS, _LISTS = ("f", "i", "s"), ("floats", "ints", "strings")


def program(model: Any, graphs: Sequence[Graph], stored: Sequence[Mapping[str, Entry]]) -> Program:
    """`stored` has the tensors that each graph can see. A node takes the results of its subgraphs as further inputs."""
    opsets = {_domain(each.domain): each.version for each in model.opset_import}
    functions = {(each.domain, each.name): place for place, each in enumerate(model.functions, 1)}
    scopes = _scopes(graphs, stored)
    results = [_results(graph.message, scope) for graph, scope in zip(graphs, scopes, strict=True)]
    inner = iter(results[1 + len(model.functions) :])
    nodes = []
    for graph, scope in zip(graphs, scopes, strict=True):
        for node in graph.message.node:
            inputs = [scope.get(text(name), Value("absent")) for name in node.input]
            while inputs and inputs[-1].kind == "absent":
                inputs.pop()
            for attribute in node.attribute:
                for _ in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    inputs += next(inner).values()
            if place := functions.get((node.domain, node.op_type)):
                inputs += results[place].values()
            operator = ".".join(filter(None, (_domain(node.domain), text(node.op_type))))
            attributes = dict(_defaults(node, opsets)) | {text(each.name): _value(each) for each in node.attribute}
            nodes.append(Node(text(node.name), operator, attributes, tuple(inputs)))
    inputs_ = {text(each.name): _shape(each) for each in model.graph.input if text(each.name) not in stored[0]}
    maker = (text(model.producer_name), text(model.producer_version), model.ir_version, *sorted(opsets.items()))
    return Program(tuple(nodes), inputs_, results[0], maker)


def _scopes(graphs: Sequence[Graph], stored: Sequence[Mapping[str, Entry]]) -> list[ChainMap[str, Value]]:
    scopes: list[ChainMap[str, Value]] = []
    depths: list[int] = []
    first = 0
    for place, (_, graph, outer) in enumerate(graphs):
        scope: ChainMap[str, Value] = ChainMap() if outer is None else scopes[outer].new_child()
        depths.append(min(place, 1) if outer is None else depths[outer] + 1)
        for position, name in enumerate(map(_name, graph.input)):
            scope[name] = Value("argument", str(depths[-1]), output=position) if place else Value("input", name)
        own = [text(tensor.name) for tensor in getattr(graph, "initializer", ())]
        for number, node in enumerate(graph.node, first):
            scope |= {text(name): Value("node", "", number, at) for at, name in enumerate(node.output) if name}
            own += map(text, node.output if node.op_type == "Constant" else ())
        scope |= {name: Value("stored", stored[place][name].name) for name in own if name in stored[place]}
        scopes.append(scope)
        first += len(graph.node)
    return scopes


def _results(graph: Any, scope: Mapping[str, Value]) -> dict[str, Value]:
    """If a graph declares no outputs, whatever no node takes."""
    taken = {name for node in graph.node for name in node.input}
    loose_ends = (text(name) for node in graph.node for name in node.output if name not in taken)
    return {name: scope.get(name, Value("absent")) for name in [*map(_name, graph.output)] or loose_ends}


def _name(value: Any) -> str:
    """A function has bare names where a graph has records."""
    return text(getattr(value, "name", value))


def _domain(domain: str | bytes) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)


def _defaults(node: Any, opsets: Mapping[str, int]) -> Iterator[tuple[str, Any]]:
    from onnx import defs

    domain = _domain(node.domain)
    with suppress(defs.SchemaError, TypeError):
        for name, attribute in defs.get_schema(text(node.op_type), opsets.get(domain, 1), domain).attributes.items():
            if attribute.default_value.type:
                yield name, _value(attribute.default_value)


def _value(attribute: Any) -> Any:
    """A number, a text, a tuple of those, or a digest of anything larger."""
    from onnx import numpy_helper

    for field in _SCALARS:
        if attribute.HasField(field):
            return text(attribute.s) if field == "s" else getattr(attribute, field)
    for field in _LISTS:
        if items := getattr(attribute, field):
            return tuple(map(text, items) if field == "strings" else items)
    if attribute.HasField("g") or attribute.graphs:
        return "a graph"
    if attribute.HasField("t") and set(attribute.t.dims) <= {1} and not attribute.t.external_data:
        with suppress(ValueError, TypeError, KeyError):
            return numpy_helper.to_array(attribute.t).item()
    bare = type(attribute).FromString(attribute.SerializeToString())
    for label in _LABELS:
        bare.ClearField(label)
    return f"data {hashlib.sha256(bare.SerializeToString()).hexdigest()[:12]}"
