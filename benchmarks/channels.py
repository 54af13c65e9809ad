"""Statistics of every row and every column of 128M BF16 values, against the tensor's own `stats()`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import inspector
from benchmarks.measure import INSPECTOR, Row, process, seconds
from benchmarks.statistics import SHAPE, ours
from inspector.operations.channels.result import Channels

_MOST_TIMES, _MOST_MEBIBYTES = 2.5, 400
_CHECKED_EVERY = 61


def _both(path: Path) -> list[Channels]:
    model = inspector.open(path)
    return [inspector.channels(model, "w", per) for per in ("row", "column")]


def _error(found: Channels, lines: torch.Tensor) -> float:
    """The largest among some of the lines, in units of each one's std."""
    values = lines[::_CHECKED_EVERY].double().numpy()
    std = values.std(axis=1, ddof=1)
    expected = [np.linalg.norm(values, axis=1), np.abs(values).max(axis=1), values.mean(axis=1), std]
    measured = np.array([found.l2, found.max_abs, found.mean, found.std])[:, ::_CHECKED_EVERY]
    return float((np.abs(measured - expected) / std).max())


def run(folder: Path) -> Iterator[Row]:
    values, path = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16(), folder / "w.safetensors"
    save_file({"w": values}, path)
    error = max(map(_error, _both(path), (values, values.T)))
    mine, peer = seconds(partial(_both, path), partial(ours, path))
    measured = f"{mine / peer:.1f} × `stats()` ({mine * 1e3:.0f} ms, {peer * 1e3:.0f} ms), within {error:.0e} of NumPy"
    met = mine / peer <= _MOST_TIMES and error < 1e-9
    yield Row("Row and then column statistics of 128M BF16 values", measured, f"{_MOST_TIMES} ×", met)
    peak = process([*INSPECTOR, "show", path, "w", "--per", "column"]).mebibytes
    yield Row(
        "Memory of `show --per column` on them", f"{peak:.0f} MiB", f"{_MOST_MEBIBYTES} MiB", peak <= _MOST_MEBIBYTES
    )
