"""Writes tests/data/makers: random weights, packed and decoded by the makers' own libraries.

Run it in a separate environment with compressed-tensors, bitsandbytes, auto-round, mlx, nvidia-modelopt,
comfy-kitchen and onnxruntime. Arguments name the functions to run; by default all.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parent.parent / "data/makers"


def keep(case, parts, config, expected):
    (FOLDER / case).mkdir(parents=True, exist_ok=True)
    save_file({f"layer.{name}": part.contiguous() for name, part in parts.items()}, FOLDER / case / "model.safetensors")
    (FOLDER / case / "config.json").write_text(json.dumps({"quantization_config": config}))
    np.savez_compressed(FOLDER / f"{case}.expected.npz", **{"layer.weight": expected.float().numpy()})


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


def modelopt():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, overall = NVFP4QTensor.quantize(torch.randn(13, 80), 16)
    parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    expected = packed.dequantize(dtype=torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16})
    keep("modelopt", parts, {"quant_algo": "NVFP4"}, expected)


if __name__ == "__main__":
    for make in (compressed_tensors, microscaling, comfy, onnxruntime, bitsandbytes, auto_round, mlx, modelopt):
        if make.__name__ in (sys.argv[1:] or [make.__name__]):
            torch.manual_seed(0)
            make()
