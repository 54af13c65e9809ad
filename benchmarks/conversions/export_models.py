"""Small models with random weights, and the ways in which `exports` spoils their ONNX graphs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from onnx import helper, numpy_helper
from torch import nn

Inputs = dict[str, torch.Tensor]
_SIZES: dict[str, Any] = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}


class Block(nn.Module):
    """Named as torchvision and timm name a residual block."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.Conv2d(8, 8, 3, padding=1)
        self.bn1, self.bn2 = nn.BatchNorm2d(8, epsilon), nn.BatchNorm2d(8, epsilon)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x + self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x))))))


class Convolutional(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GroupNorm(2, 8)
        self.layer1, self.fc = nn.Sequential(Block(1e-3), Block(1e-3)), nn.Linear(8, 8)

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.fc(self.norm(self.layer1(self.bn1(self.conv1(pixel_values)))).amax((2, 3))),)


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def models() -> Iterator[tuple[str, nn.Module, Inputs]]:
    torch.manual_seed(0)
    text = {"input_ids": torch.randint(3, 90, (1, 8)), "attention_mask": torch.ones(1, 8, dtype=torch.long)}
    image = {"pixel_values": torch.randn(1, 3, 32, 32)}
    causal = _SIZES | {"vocab_size": 100, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
    gpt2 = {"vocab_size": 100, "n_embd": 32, "n_layer": 3, "n_head": 4, "use_cache": False}
    t5 = {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "use_cache": False}
    cases = [
        ("BertModel", _SIZES | {"vocab_size": 100}, text),
        ("LlamaForCausalLM", causal | {"tie_word_embeddings": False}, text),
        ("GemmaForCausalLM", causal, text),
        ("GPT2LMHeadModel", gpt2, text),
        ("T5EncoderModel", t5, text),
        ("ViTForImageClassification", _SIZES | {"image_size": 32, "patch_size": 8}, image),
        ("ResNetForImageClassification", {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]}, image),
    ]
    for name, settings, inputs in cases:
        kind = getattr(transformers, name)
        yield name, _trained(kind(kind.config_class(**settings))), inputs
    yield "Convolutional", _trained(Convolutional()), image


def _trained(model: nn.Module) -> nn.Module:
    """Fresh norms and biases are all alike, and fresh matrices too small for a fault to show."""
    for value in model.state_dict().values():
        if value.is_floating_point() and value.ndim == 1:
            value.add_(0.3 * torch.rand_like(value))
        elif value.ndim == 2:
            value.normal_(std=0.2)
    return model.eval()


def _alike(model: onnx.ModelProto, wanted: Callable[[list[int]], bool]) -> list[Any]:
    """The largest set of float initialisers of one wanted shape."""
    groups = defaultdict(list)
    # Softmax cancels a key's bias, so spoiling it would be a difference of weights that no output shows.
    for tensor in (each for each in model.graph.initializer if not each.name.endswith(("key.bias", "k_proj.bias"))):
        if tensor.data_type == onnx.TensorProto.FLOAT and math.prod(tensor.dims) > 1 and wanted(list(tensor.dims)):
            groups[tuple(tensor.dims)].append(tensor)
    return max(groups.values(), key=len, default=[])


def _set(tensor: Any, values: np.ndarray) -> None:
    tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(values), tensor.name))


def faults(model: onnx.ModelProto, random: np.random.Generator) -> Iterator[tuple[str, onnx.ModelProto]]:
    for noun, wanted in (("weights", lambda dims: len(dims) > 1), ("vectors", lambda dims: len(dims) == 1)):
        for spoil in (_swapped, _rewired, _noisy):
            copy = onnx.ModelProto.FromString(model.SerializeToString())
            if len(tensors := _alike(copy, wanted)) > 1:
                first, second = (tensors[each] for each in random.choice(len(tensors), 2, replace=False))
                spoil(copy, first, second)
                yield f"{noun} {spoil.__name__[1:]}", copy
    for label, change in (
        ("square transposed", _transposed),
        ("transB flipped", _flipped),
        ("bias bypassed", _bypassed),
    ):
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        if change(copy, random):
            yield label, copy


def _swapped(model: onnx.ModelProto, first: Any, second: Any) -> None:
    one, two = numpy_helper.to_array(first), numpy_helper.to_array(second)
    _set(first, two)
    _set(second, one)


def _rewired(model: onnx.ModelProto, first: Any, second: Any) -> None:
    other = {first.name: second.name, second.name: first.name}
    for node in model.graph.node:
        node.input[:] = [other.get(name, name) for name in node.input]


def _noisy(model: onnx.ModelProto, first: Any, second: Any) -> None:
    _set(first, numpy_helper.to_array(first) + numpy_helper.to_array(second) / 4)


def _transposed(model: onnx.ModelProto, random: np.random.Generator) -> bool:
    if squares := _alike(model, lambda dims: len(dims) == 2 and dims[0] == dims[1]):
        tensor = squares[random.integers(len(squares))]
        _set(tensor, numpy_helper.to_array(tensor).T)
    return bool(squares)


def _flipped(model: onnx.ModelProto, random: np.random.Generator) -> bool:
    squares = {each.name for each in _alike(model, lambda dims: len(dims) == 2 and dims[0] == dims[1])}
    if nodes := [node for node in model.graph.node if node.op_type == "Gemm" and node.input[1] in squares]:
        node = nodes[random.integers(len(nodes))]
        options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        options["transB"] = 1 - options.get("transB", 0)
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(name, value) for name, value in options.items())
    return bool(nodes)


def _bypassed(model: onnx.ModelProto, random: np.random.Generator) -> bool:
    vectors = {each.name for each in _alike(model, lambda dims: len(dims) == 1)}
    if nodes := [node for node in model.graph.node if node.op_type in ("Add", "Mul") and vectors & {*node.input}]:
        node = nodes[random.integers(len(nodes))]
        node.op_type, node.input[:] = "Identity", [name for name in node.input if name not in vectors]
    return bool(nodes)


def without_node_names(model: onnx.ModelProto) -> onnx.ModelProto:
    """As old exporters and some optimisers leave it."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for number, node in enumerate(copy.graph.node):
        node.name = f"{node.op_type}_{number}"
        del node.metadata_props[:]
    return copy
