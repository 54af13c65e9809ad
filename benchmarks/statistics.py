"""All statistics of 128M values from the page cache, against torch's min, max, mean and std."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import inspector
from benchmarks.measure import Row, read_through, seconds

SHAPE = (16384, 8192)


def four_figures(values: torch.Tensor) -> object:
    return values.min(), values.max(), values.mean(), values.std()


def _with_torch(path: Path) -> object:
    with safe_open(path, "pt") as file:
        # FP8 has no reductions, and torch is slower on BF16 than on its upcast.
        return four_figures(file.get_tensor("w").float())


def ours(path: Path, name: str = "w") -> object:
    return inspector.open(path)[name].stats()


def run(folder: Path) -> Iterator[Row]:
    values, path = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)), folder / "w.safetensors"
    for name, dtype, target in (
        ("BF16", torch.bfloat16, 10),
        ("FP8", torch.float8_e4m3fn, 20),
        ("F32", torch.float32, 2),
    ):
        save_file({"w": values.to(dtype)}, path)
        mine, peer, read = seconds(partial(ours, path), partial(_with_torch, path), partial(read_through, path))
        times = f"{mine * 1e3:.0f} ms, {peer * 1e3:.0f} ms; reading alone {read * 1e3:.0f} ms"
        measured = f"{peer / mine:.1f} × faster than torch ({times})"
        yield Row(f"Statistics of 128M {name} values", measured, f"{target} ×", peer / mine >= target)
