"""Copies of an ONNX graph that should compute the same, and edits of its computation that leave the weights alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

from benchmarks.conversions.export_models import without_node_names

REFUSALS = (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.RuntimeException, errors.NotImplemented)
_ACTIVATIONS = {"Erf": "Tanh", "Tanh": "Erf", "Gelu": "Relu", "Relu": "Tanh", "Sigmoid": "Tanh"}


def save_copies(source: Path, target: Path) -> Iterator[tuple[str, bool]]:
    """Writes each in turn, and yields its label and whether it is rounded."""
    onnx.save(without_node_names(onnx.load(source)), target)
    yield "renamed nodes", False
    onnx.save(onnx.load(source), target, save_as_external_data=True, location=f"{target.name}.data")
    yield "external data", False
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)
    yield "optimised", False
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True, op_block_list=["Cast"]), target)
    yield "float16", True
    quantize_dynamic(source, target, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
    yield "INT8", True


def faults(model: onnx.ModelProto, random: np.random.Generator) -> Iterator[tuple[str, onnx.ModelProto]]:
    """Each edit is made at one node, drawn from those where it applies."""
    for edit in (_activation, _operator, _epsilon, _axis, _constant, _operands_turned, _summand_lost, _step_skipped):
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        for number in random.permutation(len(copy.graph.node)):
            if edit(copy.graph.node[number], copy.graph):
                yield edit.__name__[1:].replace("_", " "), copy
                break


def _activation(node: Any, graph: Any) -> bool:
    if other := _ACTIVATIONS.get(node.op_type):
        node.op_type = other
        del node.attribute[:]
    return bool(other)


def _operator(node: Any, graph: Any) -> bool:
    if applies := node.op_type == "Add":
        node.op_type = "Sub"
    return applies


def _epsilon(node: Any, graph: Any) -> bool:
    if attribute := next((each for each in node.attribute if each.name == "epsilon"), None):
        attribute.f = 0.01
    return bool(attribute)


def _axis(node: Any, graph: Any) -> bool:
    if applies := node.op_type == "Softmax" and len(node.attribute) == 1:
        node.attribute[0].i -= 1
    return applies


def _constant(node: Any, graph: Any) -> bool:
    tensors = {each.name: each for each in graph.initializer}
    tensors |= {each.output[0]: each.attribute[0].t for each in graph.node if each.op_type == "Constant"}
    for tensor in (tensors[name] for name in node.input if name in tensors):
        if tensor.data_type == onnx.TensorProto.FLOAT and not tensor.dims and node.op_type in ("Add", "Mul", "Div"):
            tensor.CopyFrom(numpy_helper.from_array(np.float32(numpy_helper.to_array(tensor) + 0.25), tensor.name))
            return True
    return False


def _operands_turned(node: Any, graph: Any) -> bool:
    if applies := node.op_type in ("Div", "Sub", "Pow"):
        node.input.reverse()
    return applies


def _summand_lost(node: Any, graph: Any) -> bool:
    """As when a residual connection is wired to the branch."""
    computed = {each.output[0] for each in graph.node if each.op_type != "Constant"}
    if applies := node.op_type == "Add" and computed.issuperset(node.input):
        node.input[0] = node.input[1]
    return applies


def _step_skipped(node: Any, graph: Any) -> bool:
    if applies := node.op_type in ("Softmax", *_ACTIVATIONS):
        node.op_type = "Identity"
        del node.attribute[:]
    return applies
