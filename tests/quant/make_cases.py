"""Writes tests/data/makers and quantised: random weights, packed and decoded by the makers' own libraries.

Run it in a separate environment with compressed-tensors, bitsandbytes, auto-round, mlx, nvidia-modelopt,
comfy-kitchen, onnxruntime and transformers. Arguments name the functions to run; by default all.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parent.parent / "data/makers"
PROJECTION = "model.layers.0.self_attn.o_proj"


def write(folder, tensors, config, expected):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    np.savez_compressed(f"{folder}.expected.npz", **{name: each.float().numpy() for name, each in expected.items()})


def keep(case, parts, config, expected):
    tensors = {f"layer.{name}": part for name, part in parts.items()}
    write(FOLDER / case, tensors, {"quantization_config": config}, {"layer.weight": expected})


def keep_usual(case, parts, config, expected, section="quantization_config"):
    """`quantised` holds each scheme at its usual settings, under a real model's names."""
    tensors = {f"{PROJECTION}.{name}": part for name, part in parts.items()}
    write(FOLDER.with_name("quantised") / case, tensors, {section: config}, {f"{PROJECTION}.weight": expected})


def usual_weight(rows=64, columns=256):
    return torch.randn(rows, columns) * 0.02


def integer_grid(weight, bits, group):
    """The scale and zero point that span each group of columns."""
    low, high = weight.unflatten(1, (-1, group)).aminmax(dim=2)
    scale = ((high - low) / (2**bits - 1)).half().float()
    return scale, (-low / scale).round()


def compressed_tensors():
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    for bits, group, columns, symmetric in [
        (2, 16, 48, False),
        (3, 32, 96, False),
        (5, None, 75, True),
        (6, 8, 40, False),
        (8, 32, 64, True),
    ]:
        scheme = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": group}
        scheme["strategy"] = "group" if group else "channel"
        half, groups = 1 << (bits - 1), columns // (group or columns)
        codes, scale = torch.randint(-half, half, (21, columns), dtype=torch.int8), torch.rand(21, groups)
        zero = None if symmetric else torch.randint(-half, half, scale.shape, dtype=torch.int8)
        parts = {
            "weight_packed": pack_to_int32(codes, bits),
            "weight_scale": scale,
            "weight_shape": torch.tensor(codes.shape),
        }
        if zero is not None:
            parts["weight_zero_point"] = pack_to_int32(zero, bits, packed_dim=0)
        config = {
            "quant_method": "compressed-tensors",
            "config_groups": {"0": {"targets": ["Linear"], "weights": scheme}},
        }
        keep(f"packed-{bits}", parts, config, dequantize(codes, scale, zero, QuantizationArgs(**scheme)))


def microscaling():
    from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
    from compressed_tensors.compressors.mxfp6.base import MXFP6PackedCompressor
    from compressed_tensors.compressors.mxfp8.base import MXFP8QuantizationCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    for bits, compressor in ((4, MXFP4PackedCompressor), (6, MXFP6PackedCompressor), (8, MXFP8QuantizationCompressor)):
        scheme, scale = preset_name_to_scheme(f"MXFP{bits}A16", ["Linear"]), 2.0 ** torch.randint(-4, 1, (7, 3))
        parts = compressor.compress({"weight": torch.randn(7, 96), "weight_scale": scale}, scheme)
        config = {"quant_method": "compressed-tensors", "config_groups": {"0": scheme.model_dump(mode="json")}}
        keep(f"compressed-mxfp{bits}", parts, config, compressor.decompress(parts, scheme)["weight"])


def comfy():
    import comfy_kitchen

    overall = torch.tensor(0.002)
    packed, scale = comfy_kitchen.quantize_nvfp4(torch.randn(144, 80), overall)
    description = torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)
    parts = {"weight": packed, "weight_scale": scale, "weight_scale_2": overall, "comfy_quant": description}
    keep("comfy-nvfp4", parts, None, comfy_kitchen.dequantize_nvfp4(packed, overall, scale, torch.float32))


def onnxruntime():
    """The weight is what the runtime makes of an identity matrix."""
    from onnx import helper, numpy_helper
    from onnxruntime import InferenceSession
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    for bits, block, symmetric in [(2, 16, False), (4, 16, False), (4, 32, True), (8, 32, False)]:
        ends = [[helper.make_tensor_value_info(name, 1, [72, size])] for name, size in (("x", 72), ("y", 10))]
        weight = numpy_helper.from_array(torch.randn(72, 10).numpy(), "w")
        graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"], "product")], "g", *ends, [weight])
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
        settings = DefaultWeightOnlyQuantConfig(block, symmetric, bits=bits)
        quantiser = MatMulNBitsQuantizer(model, bits, block, symmetric, algo_config=settings)
        quantiser.process()
        (path := FOLDER / f"nbits-{bits}-{block}.onnx").write_bytes(quantiser.model.model.SerializeToString())
        np.save(path.with_suffix(".npy"), InferenceSession(path).run(None, {"x": np.eye(72, dtype=np.float32)})[0])


def bitsandbytes():
    from bitsandbytes import functional

    for kind, block, nested, storage in [
        ("fp4", 64, False, torch.uint8),
        ("nf4", 128, True, torch.bfloat16),
        ("fp4", 256, True, torch.uint8),
    ]:
        packed, state = functional.quantize_4bit(
            torch.randn(18, 74), blocksize=block, compress_statistics=nested, quant_type=kind, quant_storage=storage
        )
        parts = {"weight": packed, **{f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}}
        keep(f"bnb-{kind}-{block}", parts, {"quant_method": "bitsandbytes"}, functional.dequantize_4bit(packed, state))


def auto_round():
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    for form, module in (("gptq", qlinear_torch_zp), ("gptq_v2", qlinear_torch)):
        for bits, group in [(2, 32), (3, -1), (4, 16), (8, 48)]:
            layer, groups = module.QuantLinear(bits, group, 96, 32, False), -(-96 // group) if group > 0 else 1
            layer.device = "cpu"
            scales = (torch.rand(32, groups) * 0.2 / 2**bits + 1e-4).half().float()
            layer.pack(
                torch.nn.Linear(96, 32, False),
                scales,
                torch.randint(1, min(2**bits, 128), (32, groups)).float(),
                device="cpu",
            )
            parts = {name: getattr(layer, name).clone() for name in ("qweight", "qzeros", "scales")}
            layer.scales = layer.scales.float()
            config = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": form}
            keep(f"{form}-{bits}", parts, config, layer(torch.eye(96)).T)
    words = [torch.randint(-(2**31), 2**31, shape, dtype=torch.int32) for shape in ((96, 3), (3, 3))]
    parts = {"qweight": words[0], "qzeros": words[1], "scales": torch.rand(3, 24)}
    keep("awq-32", parts, {"quant_method": "awq", "group_size": 32}, dequantize_gemm(*parts.values(), 4, 32).T)


def mlx():
    import mlx.core as mx

    affine = [("affine", bits, group) for bits, group in [(2, 32), (3, 64), (5, 32), (6, 128), (8, 64)]]
    for mode, bits, group in [*affine, ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]:
        settings = {"group_size": group, "bits": bits, "mode": mode}
        packed = mx.quantize(mx.array(torch.randn(2, 5, 128).numpy()), **settings)
        parts = {
            name: torch.from_numpy(np.array(part))
            for name, part in zip(("weight", "scales", "biases"), packed, strict=False)
        }
        expected = torch.from_numpy(np.array(mx.dequantize(*packed, **settings, dtype=mx.float32)))
        keep(f"mlx-{mode}-{bits}", parts, {"group_size": 64, "bits": 4, "layer": settings}, expected)


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, overall = NVFP4QTensor.quantize(weight, 16)
    parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    return parts, packed.dequantize(dtype=torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16})


def modelopt():
    parts, expected = modelopt_nvfp4(torch.randn(13, 80))
    keep("modelopt", parts, {"quant_algo": "NVFP4"}, expected)


def usual_compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    for case, form, kind, bits, strategy, group, symmetric in [
        ("fp8-channel", "float-quantized", "float", 8, "channel", None, True),
        ("int8-channel", "int-quantized", "int", 8, "channel", None, True),
        ("int4-packed", "pack-quantized", "int", 4, "group", 64, False),
        ("nvfp4-compressed-tensors", "nvfp4-pack-quantized", "float", 4, "tensor_group", 16, True),
    ]:
        settings = {"num_bits": bits, "type": kind, "symmetric": symmetric, "group_size": group, "strategy": strategy}
        described = {"targets": ["Linear"], "weights": settings | {"dynamic": False}}
        scheme, state = QuantizationScheme(**described), {"weight": usual_weight()}
        if strategy == "tensor_group":
            scheme.weights.scale_dtype = torch.float8_e4m3fn
            state["weight_global_scale"] = generate_gparam(*state["weight"].aminmax())
        low, high = state["weight"].unflatten(1, (-1, group or 256)).aminmax(dim=2)
        state["weight_scale"], zero = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
        if not symmetric:
            state["weight_zero_point"] = zero
        compressor = BaseCompressor.get_value_from_registry(form)
        parts = compressor.compress(state, scheme)
        config = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": described}}
        keep_usual(case, parts, config, compressor.decompress(parts, scheme)["weight"])


def usual_fp8_blocks():
    """DeepSeek's names, with blocks that the weight does not fill. compressed-tensors does the arithmetic."""
    from compressed_tensors.compressors.naive_quantized.base import FloatQuantizationCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    weight, scheme = usual_weight(200, 160), preset_name_to_scheme("FP8_BLOCK", ["Linear"])
    scale = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    state = FloatQuantizationCompressor.compress({"weight": weight, "weight_scale": scale}, scheme)
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    expected = FloatQuantizationCompressor.decompress(state, scheme)["weight"]
    keep_usual("fp8-block", {"weight": state["weight"], "weight_scale_inv": scale}, config, expected)


def usual_bitsandbytes():
    from bitsandbytes import functional

    codes, scale, _ = functional.int8_vectorwise_quant(usual_weight().half())
    config = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    keep_usual("bnb-int8", {"weight": codes, "SCB": scale}, config, functional.int8_vectorwise_dequant(codes, scale))
    packed, state = functional.quantize_4bit(usual_weight(130, 200), compress_statistics=True, quant_type="nf4")
    parts = {"weight": packed, **{f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}}
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    config |= {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    keep_usual("bnb-nf4", parts, config, functional.dequantize_4bit(packed, state))


def usual_auto_round():
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    linear = torch.nn.Linear(256, 64, False).requires_grad_(False)
    for case, form, module, bits, shuffled in [
        ("gptq-act-order", "gptq", qlinear_torch_zp, 4, True),
        ("gptq-v2", "gptq_v2", qlinear_torch, 3, False),
    ]:
        layer = module.QuantLinear(bits, 64, 256, 64, False)
        layer.device = "cpu"
        layer.pack(linear, *integer_grid(linear.weight.copy_(usual_weight()), bits, 64), device="cpu")
        # The packer knows no activation order, but the decoder takes any assignment of columns to groups.
        layer.g_idx = ((torch.randperm(256) if shuffled else torch.arange(256)) // 64).int()
        parts = {name: getattr(layer, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}
        layer.scales = layer.scales.float()
        config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "desc_act": shuffled, "sym": False}
        keep_usual(case, parts, config | {"checkpoint_format": form}, layer(torch.eye(256)).T)
    scale, zero = (each.T.contiguous() for each in integer_grid(linear.weight.copy_(usual_weight()), 4, 64))
    layer = WQLinear_GEMM.from_linear(linear, 4, 64, scales=scale, zeros=zero, device="cpu")
    parts = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
    keep_usual("awq", parts, config, dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 64).T)


def usual_mlx():
    import mlx.core as mx

    settings = {"group_size": 64, "bits": 4}
    packed = mx.quantize(mx.array(usual_weight().numpy()), **settings)
    *stored, expected = (torch.from_numpy(np.array(each)) for each in (*packed, mx.dequantize(*packed, **settings)))
    parts = dict(zip(("weight", "scales", "biases"), stored, strict=True))
    keep_usual("mlx-affine", parts, settings, expected, section="quantization")


def usual_modelopt():
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    parts, expected = modelopt_nvfp4(usual_weight())
    keep_usual("nvfp4-modelopt", parts, config, expected)


def usual_gpt_oss():
    """transformers packs only on a GPU. Any bytes are valid codes, so these are drawn, and it decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    name = "model.layers.0.mlp.experts.down_proj"
    blocks = torch.randint(256, (2, 32, 8, 16), dtype=torch.uint8)
    scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
    write(
        FOLDER.with_name("quantised") / "mxfp4-gpt-oss",
        {f"{name}_blocks": blocks, f"{name}_scales": scales},
        {"quantization_config": {"quant_method": "mxfp4"}},
        {name: convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)},
    )


MAKERS = (compressed_tensors, microscaling, comfy, onnxruntime, bitsandbytes, auto_round, mlx, modelopt)
MAKERS += (usual_compressed_tensors, usual_fp8_blocks, usual_bitsandbytes, usual_auto_round)
MAKERS += (usual_mlx, usual_modelopt, usual_gpt_oss)

if __name__ == "__main__":
    for make in MAKERS:
        if make.__name__ in (sys.argv[1:] or [make.__name__]):
            torch.manual_seed(0)
            make()
