"""`scan` and `diff` of SmolLM2 as whole processes, against `sft`, which is installed into a folder of its own."""

import json
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks.measure import INSPECTOR, SMOLLM, Process, Row, peer, process, snapshot, typical

_READ = """
import sys, numpy
piece = bytearray(1 << 18)
for path in sys.argv[1:]:
    with open(path, "rb", 0) as file:
        while file.readinto(piece):
            pass
"""


def _only_reading(files: list[Path]) -> Process:
    """The machine's own limit: Python starts, imports NumPy, and reads the bytes."""
    return process([sys.executable, "-c", _READ, *files])


def _details(ours: Process, theirs: Process, least: Process) -> str:
    times = f"{ours.seconds:.2f} s, {theirs.seconds:.2f} s; starting and reading alone {least.seconds:.2f} s"
    return f"({times}); {ours.mebibytes:.0f} MiB"


def _tenfold(model: Path, folder: Path) -> Path:
    folder.mkdir()
    weights = load_file(model / "model.safetensors")
    for copy in range(10):
        renamed = {re.sub(r"^model\.", f"model{copy}.", name): tensor for name, tensor in weights.items()}
        save_file(renamed, folder / f"model-{copy + 1:05}-of-00010.safetensors")
    (folder / "config.json").write_text(json.dumps({}))
    return folder


def run(folder: Path) -> Iterator[Row]:
    # Copied, because sft follows the links of a snapshot and then misses the file's ending.
    tuned, sft = shutil.copytree(snapshot(SMOLLM), folder / "tuned"), peer("sft", "sft-cli", "0.2.2")
    ours, theirs, least = typical(
        lambda: process([*INSPECTOR, "scan", tuned]),
        lambda: process([sft, "stat", tuned / "model.safetensors"]),
        lambda: _only_reading([tuned / "model.safetensors"]),
    )
    ratio = ours.seconds / theirs.seconds
    measured = f"{ratio:.2f} of `sft stat` {_details(ours, theirs, least)}"
    yield Row("Scan SmolLM2-135M", measured, "0.33; 400 MiB", ratio <= 0.33 and ours.mebibytes <= 400)
    large = process([*INSPECTOR, "scan", _tenfold(tuned, folder / "large")])
    yield Row(
        "Scan ten times that", f"{large.seconds:.2f} s; {large.mebibytes:.0f} MiB", "400 MiB", large.mebibytes <= 400
    )

    base = shutil.copytree(snapshot("HuggingFaceTB/SmolLM2-135M"), folder / "base")
    files = [model / "model.safetensors" for model in (base, tuned)]
    ours, theirs, least = typical(
        lambda: process([*INSPECTOR, "diff", base, tuned, "--json"], [1]),
        lambda: process([sft, "diff", "--delta", *files], [0, 1]),
        lambda: _only_reading(files),
    )
    ratio = ours.seconds / theirs.seconds
    measured = f"{ratio:.2f} of `sft diff --delta` {_details(ours, theirs, least)}"
    yield Row("Compare SmolLM2-135M with Instruct", measured, "0.25; 400 MiB", ratio <= 0.25 and ours.mebibytes <= 400)
    sampled = process(
        [*INSPECTOR, "diff", "HuggingFaceTB/SmolLM2-135M", SMOLLM, "--budget", "20MB", "--json"], [1]
    ).json
    off = abs(sampled["rel_error"] / ours.json["rel_error"] - 1)
    measured = f"overall error {off:.1%} off the exact one; {sampled['bytes_read'] / 1e6:.1f} MB read"
    yield Row("The same from the Hub, `--budget 20MB`", measured, "10 %", off <= 0.1)
