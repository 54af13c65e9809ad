"""Timing, memory and fixtures that the benchmarks share."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSPECTOR = [sys.executable, "-m", "inspector"]
DOWNLOADS = Path.home() / ".cache" / "weight-inspector-tests"
FP8_CONFIG = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1}
# A child's peak RSS starts from its parent's, so a small process in between does the measuring.
_MEASURE = """
import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - started, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status), file=sys.stderr)
"""


@dataclass(frozen=True)
class Row:
    work: str
    measured: str
    target: str
    met: bool


@dataclass(frozen=True)
class Process:
    seconds: float
    mebibytes: float
    output: str

    @property
    def json(self) -> Any:
        return json.loads(self.output)


def peer(program: str, package: str, version: str) -> Path:
    """Another tool to compare with, installed into a folder of its own."""
    environment = DOWNLOADS / f"{program}-{version}"
    if not (path := environment / "bin" / program).exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", f"{package}=={version}"], check=True, capture_output=True)
    return path


def process(command: Sequence[object], statuses: Sequence[int] = (0,), **settings: str) -> Process:
    """One whole process, with empty caches unless `HF_HOME` is given."""
    os.sync()  # Fixtures that are still being written out would take a core.
    with tempfile.TemporaryDirectory() as home:
        environment = {**os.environ, "HF_HOME": home, **settings}
        wrapped = [sys.executable, "-S", "-c", _MEASURE, *map(str, command)]
        done = subprocess.run(wrapped, env=environment, capture_output=True, text=True, check=True)
    seconds, mebibytes, status = map(float, done.stderr.split()[-3:])
    if status not in statuses:
        raise RuntimeError(done.stderr)
    return Process(seconds, mebibytes, done.stdout)


def typical(*runs: Callable[[], Process], times: int = 5) -> list[Process]:
    """For each contender its median run, taking turns so that drift hits all alike."""
    rounds = [[run() for run in runs] for _ in range(times)]
    return [sorted(each, key=lambda run: run.seconds)[times // 2] for each in zip(*rounds, strict=True)]


def seconds(*calls: Callable[[], object], times: int = 5) -> list[float]:
    """Median times in this process, after one call to warm up."""

    def timed(call: Callable[[], object]) -> float:
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    rounds = [[timed(call) for call in calls] for _ in range(times + 1)][1:]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def read_through(path: Path, piece: int = 256 << 10) -> None:
    """The machine's own limit: two threads copy a file out of the page cache, and do nothing with it."""

    def read(starts: range) -> None:
        buffer = bytearray(piece)
        for start in starts:
            os.preadv(file.fileno(), [buffer], start)

    starts = range(0, path.stat().st_size, piece)
    with path.open("rb") as file, ThreadPoolExecutor(2) as pool:
        list(pool.map(read, (starts[: len(starts) // 2], starts[len(starts) // 2 :])))


def snapshot(repo: str, *patterns: str) -> Path:
    from huggingface_hub import snapshot_download

    wanted = list(patterns or ("model.safetensors", "*.json", "merges.txt"))
    return Path(snapshot_download(repo, allow_patterns=wanted, cache_dir=DOWNLOADS))


def write_shard(path: Path, tensors: Mapping[str, tuple[str, Sequence[int]]], fill: bytes = b"") -> None:
    """A safetensors file that repeats `fill`, or without it is a hole that takes no disk space."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + _BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _ in range(0, end, len(fill)) if fill else ():
            file.write(fill)
        file.truncate(8 + len(text) + end)


def _rest_of_deepseek(layers: int) -> tuple[dict[str, Any], dict[str, tuple[str, Sequence[int]]]]:
    """Its config, and from transformers' own class all of its tensors but the routed experts."""
    import torch
    import transformers

    config = transformers.DeepseekV3Config(num_hidden_layers=layers + 1, first_k_dense_replace=1)
    with torch.device("meta"):
        tensors = transformers.DeepseekV3ForCausalLM(config).state_dict()
    rest = {name: ("BF16", tensor.shape) for name, tensor in tensors.items() if ".experts." not in name}
    return config.to_dict() | {"architectures": ["DeepseekV3ForCausalLM"]}, rest


def giant_model(folder: Path, layers: int = 60, shards: int = 163, whole: bool = False) -> Path:
    """Like DeepSeek-V3: about 92,000 tensors and 680 GB of FP8, in sparse files. Only if `whole` would it load."""
    config, tensors = _rest_of_deepseek(layers) if whole else ({}, {})
    for layer in range(whole, layers + whole):
        for expert in range(256):
            for role, shape in (("gate", (2048, 7168)), ("up", (2048, 7168)), ("down", (7168, 2048))):
                name = f"model.layers.{layer}.mlp.experts.{expert}.{role}_proj.weight"
                tensors[name] = ("F8_E4M3", shape)
                tensors[f"{name}_scale_inv"] = ("F32", [length // 128 for length in shape])
    names, weight_map = list(tensors), {}
    for number in range(shards):
        file = f"model-{number + 1:05}-of-{shards:06}.safetensors"
        members = names[len(names) * number // shards : len(names) * (number + 1) // shards]
        write_shard(folder / file, {name: tensors[name] for name in members})
        weight_map.update(dict.fromkeys(members, file))
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
    )
    (folder / "config.json").write_text(json.dumps(config | FP8_CONFIG))
    return folder
