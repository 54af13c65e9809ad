"""What following a run costs, and whether it names the onset in real runs."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import inspector
from benchmarks import training_runs
from benchmarks.measure import INSPECTOR, Row, process, write_shard

SETTING = training_runs.Setting(seed=23, width=36, layers=3, steps=280, every=20, rate=1.5e-3, onset=171)
"""Not one that the rules were tuned on."""
_FEW, _MANY = 6, 48


def run(folder: Path) -> Iterator[Row]:
    yield from _costs(folder / "long")
    yield from _onsets(folder)


def _costs(folder: Path) -> Iterator[Row]:
    tensors = {f"layers.{layer}.weight": ("F32", (1024, 512)) for layer in range(8)}
    generator = np.random.default_rng(0)
    values = generator.normal(0, 0.02, 1 << 18)

    def grow_to(count: int) -> int:
        for step in range(len(list(folder.glob("*"))), count):
            values[:] += generator.normal(0, 0.001, len(values))
            write_shard(folder / f"step-{step + 1}/model.safetensors", tensors, values.astype("<f4").tobytes())
        return sum(path.stat().st_size for path in folder.glob("*/*"))

    command, home, peaks = [*INSPECTOR, "history", folder, "--json"], str(folder.with_name("home")), []
    for count in (_FEW, _MANY):
        size = grow_to(count)
        done = process(command, HF_HOME=f"{home}-{count}")
        peaks.append(done.mebibytes)
        ratio = done.json["bytes_read"] / size
        yield Row(f"`history` of {count} steps of 17 MB: bytes read", f"{ratio:.2f} × the files", "≤ 2", ratio <= 2)
    measured = f"{peaks[0]:.0f} MiB for {_FEW} steps, {peaks[1]:.0f} MiB for {_MANY}"
    yield Row("Its memory", measured, "less than one step more", peaks[1] - peaks[0] < 16)
    step = grow_to(_MANY + 1) / (_MANY + 1)
    ratio = process(command, HF_HOME=f"{home}-{_MANY}").json["bytes_read"] / step
    yield Row("Again with one new step: bytes read", f"{ratio:.2f} steps", "2, and their headers", ratio < 2.02)


def _onsets(folder: Path) -> Iterator[Row]:
    torch.set_num_threads(1)
    quiet, named = [], []
    for number, each in enumerate(training_runs.RUNS):
        result = inspector.history(training_runs.train(each, SETTING, folder / str(number)))
        first = result.first_anomaly
        print(f"{each.name}: {first.message if first else result.verdict}", file=sys.stderr)
        if each.fault:
            after = [step.label for step in result.steps if (step.number or 0) >= SETTING.onset]
            named.append(first is not None and first.label in after[:2])
        else:
            quiet.append(result.is_clear)
    yield Row("Failing runs: onset within one checkpoint", f"{sum(named)} of {len(named)}", "all", all(named))
    yield Row("Sound runs: no alarm", f"{sum(quiet)} of {len(quiet)}", "all", all(quiet))
