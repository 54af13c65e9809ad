"""Writes tests/data/makers: random weights, packed and decoded by the makers' own libraries.

Run it in a separate environment with compressed-tensors, bitsandbytes, auto-round, mlx and nvidia-modelopt.
"""

import json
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
    for make in (compressed_tensors, bitsandbytes, auto_round, mlx, modelopt):
        torch.manual_seed(0)
        make()
