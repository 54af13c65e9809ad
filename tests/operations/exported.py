"""Small torch modules, and their graphs as torch's TorchScript exporter writes them."""

import io
import warnings
from functools import cache

import onnx
import torch
from onnx import numpy_helper
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.q, self.k = nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 16, bias=False)

    def forward(self, x):
        mask = torch.full((5, 5), torch.finfo(torch.float32).min).triu(1)
        scores = self.q(self.norm(x)) @ self.k(x).transpose(1, 2) + mask
        return x + self.down(self.up(scores.softmax(-1) @ x).relu())


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens, self.layers = nn.Embedding(40, 16), nn.ModuleList(Layer() for _ in range(4))
        self.final_norm, self.lm_head, self.pooler = nn.LayerNorm(16), nn.Linear(16, 40, bias=False), nn.Linear(16, 16)
        self.mix = nn.Linear(16, 16)
        self.skipped = None

    def forward(self, ids):
        x = self.embed_tokens(ids)
        for name, module in [*self.layers.named_children(), ("final_norm", self.final_norm)]:
            x = x if name == self.skipped else module(x)
        return self.lm_head(x), self.mix(x[0])


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4, 1e-3)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, 1e-3)

    def forward(self, x):
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))


@cache
def _exported(kind, skipped, fresh, tied):
    torch.manual_seed(0)
    model = kind().eval()
    model.skipped = skipped
    if tied:
        model.lm_head.weight = model.embed_tokens.weight
    for value in () if fresh else model.state_dict().values():
        if value.ndim == 1:
            value.add_(torch.rand_like(value) / 2)
    example, file = torch.arange(5)[None] if kind is Encoder else torch.randn(1, 4, 8, 8), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example,), file, dynamo=False)
    return model.state_dict(), file.getvalue()


def exported(kind=Encoder, skipped=None, fresh=False, tied=False):
    """The state, and the graph."""
    state, data = _exported(kind, skipped, fresh, tied)
    return {name: value.clone() for name, value in state.items()}, onnx.load_from_string(data)


def node_of(graph, name):
    return next(node for node in graph.graph.node if node.name == name)


def input_of(graph, node, position=1):
    return next(each for each in graph.graph.initializer if each.name == node_of(graph, node).input[position])


def change(tensor, how):
    tensor.CopyFrom(numpy_helper.from_array(how(numpy_helper.to_array(tensor)).copy(), tensor.name))


def swap(first, second):
    first.raw_data, second.raw_data = second.raw_data, first.raw_data


def rewire(first, second):
    first.input[1], second.input[1] = second.input[1], first.input[1]


def as_dynamo_names_it(graph):
    """Its nodes' names say nothing, and their metadata has the module."""
    for number, node in enumerate(graph.graph.node):
        steps = node.name.split("/")[1:-1]
        scopes = ["", *(".".join(steps[: length + 1]) for length in range(len(steps))), "linear"]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
        node.name = f"node_{number}"


def without_node_names(graph):
    for number, node in enumerate(graph.graph.node):
        node.name = f"{node.op_type}_{number}"
