"""What following a run costs, and whether it names the onset in real runs."""

import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch

import inspector
from benchmarks import training_runs
from benchmarks.measure import INSPECTOR, Row, process, write_shard
from benchmarks.training_runs import FURTHER_RUNS, RUNS, Run, Setting

SETTING = Setting(seed=23, width=36, layers=3, steps=280, every=20, rate=1.5e-3, onset=171)
SWEEP = (
    Setting(seed=201, width=28, layers=3, steps=260, every=20, rate=2.5e-3, onset=149),
    Setting(seed=202, width=44, layers=4, steps=390, every=30, rate=8e-4, onset=222),
    Setting(seed=203, width=32, layers=2, steps=216, every=12, rate=2e-3, onset=125),
    Setting(seed=204, width=36, layers=3, steps=660, every=60, rate=1.5e-3, onset=415),
    Setting(seed=205, width=24, layers=4, steps=320, every=16, rate=4e-4, onset=187),
    Setting(seed=206, width=40, layers=3, steps=420, every=35, rate=5e-3, onset=251),
)
"""The rules were tuned on none of these."""
_FEW, _MANY = 6, 48


def run(folder: Path) -> Iterator[Row]:
    yield from _costs(folder / "long")
    yield from _onsets(folder / "ten", [SETTING], RUNS, "Ten runs")
    yield from _onsets(folder / "sweep", SWEEP, RUNS + FURTHER_RUNS, "More kinds, in six settings")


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


def _onsets(folder: Path, settings: Sequence[Setting], runs: Sequence[Run], title: str) -> Iterator[Row]:
    torch.set_num_threads(1)
    quiet, named = [], []
    for number, (setting, each) in enumerate(product(settings, runs)):
        result = inspector.history(training_runs.train(each, setting, folder / str(number)))
        first = result.first_anomaly
        print(f"{each.name}, seed {setting.seed}: {first.message if first else result.verdict}", file=sys.stderr)
        if each.fault:
            after = [step.label for step in result.steps if (step.number or 0) >= setting.onset]
            named.append(first is not None and first.label in after[:2])
        else:
            quiet.append(result.is_clear)
    yield Row(f"{title}, failing: onset within one checkpoint", f"{sum(named)} of {len(named)}", "all", all(named))
    yield Row(f"{title}, sound: no alarm", f"{sum(quiet)} of {len(quiet)}", "all", all(quiet))
