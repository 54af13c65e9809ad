"""The 16 leading singular values of a 4096 × 14336 matrix, against `torch.linalg.svdvals` and NumPy in float64."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.measure import INSPECTOR, Row, process

SHAPE, COUNT = (4096, 14336), 16


def matrices() -> Iterator[tuple[str, torch.Tensor]]:
    """A flat spectrum is the hard case. Training adds a falling one, and a few large channels."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(SHAPE, generator=generator)
    yield "Gaussian", (0.02 * noise).bfloat16()
    left, right = (torch.randn(length, 64, generator=generator) for length in SHAPE)
    shaped = noise + 0.2 * (left * torch.arange(1, 65) ** -0.7) @ right.T
    shaped[:, [7, 4000]] *= 20
    yield "falling", (0.02 * shaped).bfloat16()


def _reference(matrix: torch.Tensor) -> np.ndarray:
    wide = matrix.double().numpy()
    return np.sqrt(np.linalg.eigvalsh(wide @ wide.T)[::-1][:COUNT])


def run(folder: Path) -> Iterator[Row]:
    path, peer = folder / "w.safetensors", 0.0
    for name, matrix in matrices():
        save_file({"w": matrix}, path)
        if not peer:
            # Its time does not depend on the values. It is given them in memory, while ours is a whole process.
            upcast, started = matrix.float(), time.perf_counter()
            torch.linalg.svdvals(upcast)
            peer = time.perf_counter() - started
        mine = process([*INSPECTOR, "show", path, "w", "--spectrum", COUNT, "--json"])
        error = np.abs(mine.json["spectrum"]["singular_values"] / _reference(matrix) - 1).max()
        measured = (
            f"within {100 * error:.2g} %, in {mine.seconds / peer:.2f} of svdvals' time "
            f"({mine.seconds:.1f} s, {peer:.1f} s), {mine.mebibytes:.0f} MiB"
        )
        met = error <= 0.01 and mine.seconds <= peer / 5 and mine.mebibytes <= 400
        yield Row(f"16 singular values of 4096 × 14336 BF16, {name}", measured, "1 %, 0.2, 400 MiB", bool(met))
