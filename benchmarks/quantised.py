"""Statistics of the real values of a 128M-value weight, against decoding it in torch."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.measure import INSPECTOR, Row, process, seconds
from benchmarks.statistics import SHAPE, four_figures, ours

OUTPUTS, INPUTS = SHAPE
GROUP = 128


def _fp8(path: Path) -> object:
    parts = load_file(path)
    blocks = parts["w.weight"].float().view(OUTPUTS // GROUP, GROUP, -1, GROUP)
    return four_figures(blocks.mul_(parts["w.weight_scale_inv"][:, None, :, None]))


def _gptq(path: Path) -> object:
    parts, shifts = load_file(path), torch.arange(0, 32, 4, dtype=torch.int32)
    codes = (parts["w.qweight"][:, None] >> shifts[:, None]).bitwise_and_(15).view(-1, GROUP, OUTPUTS)
    zeros = ((parts["w.qzeros"][..., None] >> shifts) & 15).view(-1, 1, OUTPUTS) + 1
    return four_figures(codes.sub_(zeros).float().mul_(parts["w.scales"].float()[:, None]))


def run(folder: Path) -> Iterator[Row]:
    torch.manual_seed(0)
    groups, path = INPUTS // GROUP, folder / "model.safetensors"
    fp8 = {
        "w.weight": (torch.randn(SHAPE) * 90).clamp(-448, 448).to(torch.float8_e4m3fn),
        "w.weight_scale_inv": torch.rand(OUTPUTS // GROUP, groups) / 1000 + 1e-4,
    }
    gptq = {
        "w.qweight": torch.randint(-(2**31), 2**31, (INPUTS // 8, OUTPUTS), dtype=torch.int32),
        "w.qzeros": torch.full((groups, OUTPUTS // 8), 0x77777777, dtype=torch.int32),
        "w.scales": (torch.rand(groups, OUTPUTS) / 100 + 1e-3).half(),
        "w.g_idx": torch.arange(INPUTS, dtype=torch.int32) // GROUP,
    }
    cases = (
        ("block-scaled FP8", fp8, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}, _fp8, 5),
        ("4-bit GPTQ", gptq, {"quant_method": "gptq", "bits": 4, "group_size": GROUP}, _gptq, 3),
    )
    for name, parts, config, decode, target in cases:
        save_file(parts, path)
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
        mine, peer = seconds(partial(ours, folder, "w.weight"), partial(decode, path))
        peak = process([*INSPECTOR, "show", folder, "w.weight"]).mebibytes
        measured = f"{peer / mine:.1f} × faster than torch ({mine * 1e3:.0f} ms, {peer * 1e3:.0f} ms); {peak:.0f} MiB"
        yield Row(
            f"Real values of 128M {name}", measured, f"{target} ×; 400 MiB", peer / mine >= target and peak <= 400
        )
