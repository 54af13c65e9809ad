"""What following a run costs, and whether it names the onset in real runs."""

import random
import shutil
import sys
from collections.abc import Iterable, Iterator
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
_FEW, _MANY, _DRAWN = 6, 48, 200
_FAULTS = ("cut", "zero", "all zero", "rollback", "reset", "fresh", "stale", "stuck")
"""Those that strike whatever the optimiser and the learning rate."""


def run(folder: Path) -> Iterator[Row]:
    yield from _costs(folder / "long")
    yield from _onsets(folder / "ten", product([SETTING], RUNS), "Ten runs")
    yield from _onsets(folder / "sweep", product(SWEEP, RUNS + FURTHER_RUNS), "More kinds, in six settings")
    yield from _onsets(folder / "drawn", map(_drawn, range(_DRAWN)), "Drawn at random")


def _drawn(number: int) -> tuple[Setting, Run]:
    """Every other one fails. Nothing sees to it that the fault is large enough to show."""
    pick = random.Random(number).choice
    every, saves = pick([8, 15, 30, 50]), pick([8, 12, 16])
    onset = every * pick(range(4, saves - 2)) + pick(range(every))
    setting = Setting(
        5000 + number, pick([24, 32, 40]), pick([2, 3]), every * saves, every, pick([3e-4, 1e-3, 3e-3]), onset
    )
    fault = pick(_FAULTS) if number % 2 else None
    return setting, Run(
        fault or "sound",
        pick(["constant", "cosine", "steps", "restarts", "long warm-up"]),
        fault,
        sgd=pick([False, False, True]),
        batch_norm=pick([False, False, True]),
        tuning=None if fault else pick([None, None, "unfreeze", "lora"]),
        dtype=pick([torch.float32, torch.float32, torch.bfloat16]),
        has_log=pick([False, True]),
    )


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


def _onsets(folder: Path, cases: Iterable[tuple[Setting, Run]], title: str) -> Iterator[Row]:
    torch.set_num_threads(1)
    quiet, named, errors, missed = [], [], 0, 0
    for setting, each in cases:
        result = inspector.history(training_runs.train(each, setting, folder))
        shutil.rmtree(folder)
        first = result.first_anomaly
        print(f"{each}, {setting}: {first.message if first else result.verdict}", file=sys.stderr)
        if each.fault:
            after = [step.label for step in result.steps if (step.number or 0) >= setting.onset]
            named.append(first is not None and first.label in after[:2])
            missed += first is None
        else:
            quiet.append(result.is_clear)
            errors += any(finding.severity == "error" for finding in result.findings)
    measured = f"{sum(named)} of {len(named)}" + ("" if all(named) else f"; {missed} without any alarm")
    yield Row(f"{title}, failing: onset within one checkpoint", measured, "all", all(named))
    measured = f"{sum(quiet)} of {len(quiet)}" + ("" if all(quiet) else f"; {errors} with an error")
    yield Row(f"{title}, sound: no alarm", measured, "all", all(quiet))
