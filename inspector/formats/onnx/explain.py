"""An ONNX model's graph, for the overview."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from inspector.core import words
from inspector.core.manifest import Section, Table
from inspector.formats.onnx.tensors import graphs, text, type_name

_MOST_ITEMS = 16


def metadata(model: Any) -> dict[str, Any]:
    return {
        **{text(item.key): text(item.value) for item in model.metadata_props},
        "ir_version": model.ir_version,
        "opsets": {text(opset.domain) or "ai.onnx": opset.version for opset in model.opset_import},
        "producer_name": text(model.producer_name),
        "producer_version": text(model.producer_version),
        "domain": text(model.domain),
        "model_version": model.model_version,
        "doc_string": text(model.doc_string),
        "graph_name": text(model.graph.name),
    }


def sections(model: Any) -> Iterator[Section]:
    weights = {tensor.name for tensor in model.graph.initializer}
    for key, values in (("inputs", model.graph.input), ("outputs", model.graph.output)):
        rows = [
            (text(value.name), *_type(value.type)) for value in values if key == "outputs" or value.name not in weights
        ]
        yield Table(key, key.capitalize(), ("name", "dtype", "shape"), rows)
    nodes, producers = [], {}
    consumers: dict[str, list[str]] = defaultdict(list)
    for path, graph, _ in graphs(model):
        producers.update({text(getattr(value, "name", value)): "graph input" for value in graph.input})
        producers.update({text(tensor.name): "initializer" for tensor in getattr(graph, "initializer", ())})
        for number, node in enumerate(graph.node):
            operator = ".".join(filter(None, (text(node.domain), text(node.op_type))))
            name = text(node.name) or f"{operator} #{number}"
            inputs, outputs = ([text(value) for value in values if value] for values in (node.input, node.output))
            attributes = {text(attribute.name): attribute_value(attribute) for attribute in node.attribute}
            nodes.append((name, operator, inputs, outputs, attributes, path))
            producers.update(dict.fromkeys(outputs, name))
            for value in inputs:
                consumers[value].append(name)
        for value in graph.output:
            consumers[text(getattr(value, "name", value))].append("graph output")
    yield Table("operators", "Operators", ("operator", "count"), Counter(node[1] for node in nodes).most_common())
    yield Table("nodes", "Nodes", ("name", "operator", "inputs", "outputs", "attributes", "graph"), nodes)
    flows = [(value, producers.get(value), consumers[value]) for value in {**producers, **consumers}]
    yield Table("values", "Values", ("name", "producer", "consumers"), flows)


def _type(kind: Any) -> tuple[str, list[int | str] | None]:
    if not kind.HasField("tensor_type"):
        return (kind.WhichOneof("value") or "unknown").removesuffix("_type"), None
    tensor = kind.tensor_type
    dims = [dim.dim_value if dim.HasField("dim_value") else text(dim.dim_param) or "?" for dim in tensor.shape.dim]
    return type_name(tensor.elem_type), dims if tensor.HasField("shape") else None


def attribute_value(attribute: Any) -> Any:
    for field in ("i", "f", "s", "t", "g"):
        if attribute.HasField(field):
            return _item(field, getattr(attribute, field))
    for field in ("ints", "floats", "strings", "tensors", "graphs"):
        if items := getattr(attribute, field):
            more = [f"… {len(items):,} items"] if len(items) > _MOST_ITEMS else []
            return [_item(field[0], item) for item in items[:_MOST_ITEMS]] + more
    return None


def _item(field: str, value: Any) -> Any:
    if field == "t":
        return f"tensor {type_name(value.data_type)} {words.shape(value.dims)}"
    if field == "g":
        return f"graph of {words.plural(len(value.node), 'node')}"
    return text(value)[:500] if field == "s" else value
