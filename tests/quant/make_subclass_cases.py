"""Writes tests/data/subclasses: layers and tiny models, as torchao and optimum-quanto save and decode them.

Run `torchao_layers`, `torchao_model`, `quanto_layers` and `quanto_model` with torchao 0.18, optimum-quanto 0.2.7,
accelerate and transformers, and `older_torchao_layers` with torchao 0.13. Arguments name the functions to run.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parent.parent / "data/subclasses"


def original(rows, columns, dtype=torch.float32):
    """The tests make the same weights again."""
    return torch.from_numpy(np.random.default_rng(rows * columns).normal(0, 0.02, (rows, columns))).to(dtype)


def linear(rows=12, columns=64, dtype=torch.float32, bias=False):
    layer = torch.nn.Linear(columns, rows, bias, dtype=dtype)
    layer.weight.data = original(rows, columns, dtype)
    return torch.nn.Sequential(layer)


def keep_expected(case, values):
    np.savez_compressed(
        FOLDER / f"{case}.npz", **{name: each.detach().float().numpy() for name, each in values.items()}
    )


def by_torchao(config, **sizes):
    from torchao.quantization import quantize_

    quantize_(layer := linear(**sizes), config)
    return layer.state_dict()["0.weight"]


def torchao_layers():
    from torchao import quantization as ao
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    asymmetric, weight = ao.MappingType.ASYMMETRIC, original(12, 64)
    overall = per_tensor_amax_to_scale(weight.abs().max())
    weights = {
        "int8": by_torchao(ao.Int8WeightOnlyConfig()),
        "int8_bf16": by_torchao(ao.Int8WeightOnlyConfig(), dtype=torch.bfloat16),
        "int8_groups": by_torchao(ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32))),
        "int8_dynamic": by_torchao(ao.Int8DynamicActivationInt8WeightConfig()),
        "int8_asymmetric": ao.Int8Tensor.from_hp(weight, ao.PerTensor(), asymmetric),
        "float8": by_torchao(ao.Float8WeightOnlyConfig()),
        "float8_e5m2": ao.Float8Tensor.from_hp(weight, torch.float8_e5m2, ao.PerTensor()),
        "float8_blocks": ao.Float8Tensor.from_hp(weight, granularity=ao.PerBlock((4, 32))),
        "int4_dynamic": by_torchao(ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))),
        "mxfp8": MXTensor.to_mx(weight, torch.float8_e4m3fn, 32),
        "mxfp4": MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32, is_swizzled_scales=True),
        "nvfp4": NVFP4Tensor.to_nvfp4(weight),
        "nvfp4_tiled": NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=overall, is_swizzled_scales=True),
    }
    for bits, mapping in ((2, asymmetric), (3, ao.MappingType.SYMMETRIC), (4, asymmetric), (6, asymmetric)):
        config = ao.IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), ao.PerGroup(16), mapping)
        weights[f"int{bits}"] = by_torchao(config)
    state = {f"{name}.weight": each for name, each in weights.items()}
    torch.save(state, FOLDER / "torchao.pt")
    tensors, metadata = flatten_tensor_state_dict(state)
    save_file(tensors, FOLDER / "torchao.safetensors", metadata)
    keep_expected("torchao", {name: dequantised(each) for name, each in state.items()})
    torch.save({"nf4.weight": to_nf4(original(16, 64), 16, 16)}, FOLDER / "undecoded.pt")


def dequantised(weight):
    """In float32, where the class allows a choice."""
    return weight.dequantize() if "Intx" in type(weight).__name__ else weight.dequantize(torch.float32)


def older_torchao_layers():
    from torchao import quantization as ao
    from torchao.dtypes import Int4CPULayout

    weights = {
        "int8": by_torchao(ao.Int8WeightOnlyConfig()),
        "int8_groups": by_torchao(ao.Int8WeightOnlyConfig(group_size=32)),
        "int8_dynamic": by_torchao(ao.Int8DynamicActivationInt8WeightConfig()),
        "float8": by_torchao(ao.Float8WeightOnlyConfig(version=1)),
        "int4": by_torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)),
    }
    state = {f"{name}.weight": each for name, each in weights.items()}
    torch.save(state, FOLDER / "older-torchao.pt")
    inner = {name: getattr(each, "original_weight_tensor", each) for name, each in state.items()}
    keep_expected("older-torchao", {name: each.dequantize() for name, each in inner.items()})
    packed = by_torchao(ao.Int4WeightOnlyConfig(32, Int4CPULayout()), rows=16, dtype=torch.bfloat16)
    torch.save({"int4.weight": packed}, FOLDER / "older-undecoded.pt")


def quanto_layers():
    from optimum import quanto

    class WithZeroPoint(quanto.MaxOptimizer):
        def __call__(self, *arguments, **options):
            return super().__call__(*arguments, **options, zeropoint=True)

    layers = {name: (name, linear()) for name in ("qint8", "qfloat8_e4m3fn", "qfloat8_e5m2")}
    # A bias gives the shape. Odd numbers of rows end inside a byte, and no group divides 136 columns.
    for kind, rows, columns in (("qint4", 6, 256), ("qint4", 5, 192), ("qint2", 7, 160), ("qint2", 8, 64)):
        layers[f"{kind}_{rows}"] = kind, linear(rows, columns, bias=True)
    layers["qint4_ungrouped"] = "qint4", linear(7, 136)
    layers["qint4_zero_point"] = "qint4", linear(4, 256, bias=True)
    state, expected = {}, {}
    for name, (kind, layer) in layers.items():
        quanto.quantize(layer, weights=kind, optimizer=WithZeroPoint() if "zero" in name else None)
        quanto.freeze(layer)
        state |= layer[0].state_dict(prefix=f"{name}.")
        expected[f"{name}.weight"] = layer[0].weight.dequantize()
    save_file(state, FOLDER / "quanto.safetensors")
    torch.save(state, FOLDER / "quanto.pt")
    keep_expected("quanto", expected)


def tiny_llama():
    import transformers

    sizes = {"hidden_size": 160, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, head_dim=16, **sizes)
    model = transformers.LlamaForCausalLM(config)
    for weight in (each for each in model.parameters() if each.ndim == 2):
        weight.data = original(*weight.shape)
    return model


def torchao_model():
    import transformers
    from torchao.quantization import Int8WeightOnlyConfig

    with tempfile.TemporaryDirectory() as folder:
        tiny_llama().save_pretrained(folder)
        config = transformers.TorchAoConfig(Int8WeightOnlyConfig())
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    model.save_pretrained(FOLDER / "torchao-llama")
    weights = {name: each for name, each in model.state_dict().items() if name.endswith("proj.weight")}
    keep_expected("torchao-llama", {name: dequantised(each) for name, each in weights.items()})


def quanto_model():
    from optimum import quanto

    model = tiny_llama()
    quanto.QuantizedModelForCausalLM.quantize(model, weights="qint4").save_pretrained(FOLDER / "quanto-llama")
    weights = {name: each for name, each in model.named_parameters() if isinstance(each, quanto.QTensor)}
    keep_expected("quanto-llama", {name: each.dequantize() for name, each in weights.items()})


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for maker in sys.argv[1:]:
        torch.manual_seed(0)
        globals()[maker]()
    for unused in (*FOLDER.glob("*/README.md"), *FOLDER.glob("*/generation_config.json")):
        unused.unlink()
