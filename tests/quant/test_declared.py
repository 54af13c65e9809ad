import io

import gguf
import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import inspector
from tests.helpers import DATA, assert_windows, onnx_model, randn, torch_bytes, write_gguf

RANDOM = np.random.default_rng(0)


def opened(model):
    return inspector.open(io.BytesIO(model.SerializeToString()))


def constants(**arrays):
    return [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]


@pytest.mark.parametrize(
    ("kind", "scale_shape", "attributes"),
    [
        (TensorProto.UINT8, (), {}),
        (TensorProto.INT8, (40,), {}),
        (TensorProto.INT32, (6,), {"axis": -2}),
        (TensorProto.INT4, (6, 3), {"axis": 1, "block_size": 16}),
    ],
)
def test_dequantize_linear_equals_the_reference(kind, scale_shape, attributes):
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    parts = constants(
        w_quantized=RANDOM.integers(-8, 8, (6, 40)).astype(dtype),
        s=RANDOM.random(scale_shape, np.float32),
        z=RANDOM.integers(0, 4, scale_shape).astype(dtype),
    )
    node = helper.make_node("DequantizeLinear", ["w_quantized", "s", "z"], ["y"], **attributes)
    model = onnx_model(parts, [node], outputs=[helper.make_tensor_value_info("y", 1, None)])
    assert list(opened(model)) == ["w"]
    assert_windows(opened(model)["w"], ReferenceEvaluator(model).run(None, {})[0], rtol=1e-6)


def test_behind_a_gather_and_in_matmul_integer():
    codes, scale = RANDOM.integers(0, 255, (6, 4), np.uint8), RANDOM.random(4, np.float32)
    nodes = [
        helper.make_node("Gather", ["e_quantized", "ids"], ["rows"]),
        helper.make_node("DequantizeLinear", ["rows", "es", "z"], ["x"]),
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "qs", "qz"]),
        helper.make_node("MatMulInteger", ["q", "w_quantized", "qz", "z"], ["i"]),
        helper.make_node("Cast", ["i"], ["f"], to=1),
        helper.make_node("Mul", ["qs", "ws"], ["both"]),
        helper.make_node("Mul", ["f", "both"], ["y"]),
        helper.make_node("MatMulInteger", ["q", "lost"], ["j"]),
    ]
    model = opened(
        onnx_model(
            constants(e_quantized=codes, w_quantized=codes, lost=codes, es=scale[0], ws=scale, z=np.uint8(9)), nodes
        )
    )
    assert_windows(model["e"], (codes.astype(np.float32) - 9) * scale[0])
    assert_windows(model["w"], (codes.astype(np.float32) - 9) * scale)
    assert [(finding.check, finding.tensor) for finding in model.findings] == [("quantisation", "lost")]


@pytest.mark.parametrize("path", sorted(DATA.glob("makers/nbits-*.onnx")), ids=lambda path: path.stem)
def test_matmul_n_bits_equals_what_onnx_runtime_computes(path):
    assert_windows(inspector.open(path)["w"], np.load(path.with_suffix(".npy")), rtol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_pytorchs_quantised_tensors():
    tensors = {
        "tensor": torch.quantize_per_tensor(randn(5, 6), 0.05, 3, torch.qint8),
        "channel": torch.quantize_per_channel(randn(5, 6), randn(6).abs(), torch.arange(6), 1, torch.quint8),
    }
    layer = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(6, 5)))
    content = torch_bytes({**tensors, **layer.state_dict()})
    model, raw = inspector.open(io.BytesIO(content)), inspector.open(io.BytesIO(content), raw=True)
    for name, tensor in {**tensors, "0._packed_params._packed_params.0": layer[0].weight()}.items():
        assert_windows(model[name], tensor.dequantize(), rtol=1e-6)
        assert_windows(raw[name], tensor.int_repr())


def test_a_gguf_sibling_scale_for_each_expert(tmp_path):
    blocks, scale = RANDOM.integers(0, 120, (2, 3, 72), np.uint8), np.array([2, 0.25], np.float32)
    kind = gguf.GGMLQuantizationType.NVFP4
    model = inspector.open(write_gguf(tmp_path / "m", {"up.weight": (blocks, kind), "up.scale": scale}))
    assert_windows(model["up.weight"], gguf.dequantize(blocks, kind) * scale[:, None, None])


@pytest.mark.hub
def test_minilm_comes_out_close_to_its_original():
    quantised, original = (
        inspector.open(f"Xenova/all-MiniLM-L6-v2/onnx/{name}.onnx") for name in ("model_quantized", "model")
    )
    assert original.bytes_read < 9_000_000
    weights = [info.name for info in quantised.listing().tensors if info.scheme]
    assert (len(weights), quantised.findings) == (39, ())
    for name in weights:
        ours, theirs = quantised[name].numpy(), original[name].numpy()
        # The matrices were quantised to seven bits.
        half_a_step = np.abs(theirs).max() / 127
        assert np.abs(ours - theirs).max() <= 1.01 * half_a_step, name
