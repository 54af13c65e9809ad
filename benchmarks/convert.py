"""`convert` beside `cp` and transformers, on a link, and on a real model as transformers judges it."""

import json
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import transformers

import inspector
from benchmarks.measure import INSPECTOR, SMOLLM, Process, Row, process, snapshot, typical, write_shard
from benchmarks.scale import LINK, publish, share_of_link
from tests.fakehub import FakeHub
from tests.helpers import DATA

_RESAVE = """
import sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[3])
model.save_pretrained(sys.argv[2], max_shard_size="500MB")
"""


def _large_model(folder: Path) -> Path:
    """A Llama of 1.35 billion BF16 values, in one file."""
    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=5504, num_hidden_layers=24, num_attention_heads=16, dtype="bfloat16"
    )
    config.architectures = ["LlamaForCausalLM"]
    with torch.device("meta"):
        shapes = {
            name: ("BF16", each.shape) for name, each in transformers.LlamaForCausalLM(config).state_dict().items()
        }
    fill = np.random.default_rng(0).standard_normal(4_000_037, np.float32).astype(ml_dtypes.bfloat16).tobytes()
    write_shard(folder / "model.safetensors", shapes, fill)
    config.save_pretrained(folder)
    return folder


def _speed(folder: Path) -> Iterator[Row]:
    source, out = _large_model(folder / "large"), folder / "out"

    def afresh(*command: object) -> Process:
        shutil.rmtree(out, ignore_errors=True)
        return process(command)

    convert = (*INSPECTOR, "convert", source, "-o", out, "--shard-size", "500MB")
    ours, copy, compared, peer = typical(
        lambda: afresh(*convert, "--no-compare"),
        lambda: afresh("cp", "-r", source, out),
        lambda: afresh(*convert),
        lambda: afresh(sys.executable, "-c", _RESAVE, source, out, "bfloat16"),
    )
    work, ratio = f"Reshard {(source / 'model.safetensors').stat().st_size / 1e9:.1f} GB", ours.seconds / copy.seconds
    measured = f"{ratio:.2f} × `cp` ({ours.seconds:.2f} s, {copy.seconds:.2f} s); {ours.mebibytes:.0f} MiB"
    yield Row(f"{work}, `--no-compare`", measured, "1.5 ×; 400 MiB", ratio <= 1.5 and ours.mebibytes <= 400)
    yield _beside(f"{work} and compare", compared, peer)
    cast, peer = typical(
        lambda: afresh(*convert, "--no-compare", "--dtype", "float16"),
        lambda: afresh(sys.executable, "-c", _RESAVE, source, out, "float16"),
        times=3,
    )
    yield _beside(f"{work} as float16, `--no-compare`", cast, peer)
    for each in (source, out):
        shutil.rmtree(each)


def _beside(work: str, ours: Process, peer: Process) -> Row:
    measured = (
        f"{ours.seconds:.1f} s, {ours.mebibytes:.0f} MiB; `from_pretrained` with `save_pretrained` "
        f"{peer.seconds:.1f} s, {peer.mebibytes:,.0f} MiB"
    )
    return Row(work, measured, "400 MiB", ours.mebibytes <= 400)


def _link(folder: Path) -> Iterator[Row]:
    with closing(FakeHub()) as hub:
        hub.connection_rate, hub.link_rate, hub.latency = 25e6, LINK, 0.05
        for label, tensors, shape in (
            ("16 tensors of 134 MB", 16, (8192, 8192)),
            ("20,000 tensors of 131 KB", 20_000, (256, 256)),
        ):
            repo = publish(hub, folder, "remote", tensors, shape)
            options = ("-o", str(folder / "out"), "--shard-size", "1GB")
            yield share_of_link(hub, f"{label}, into shards of 1 GB", "convert", repo, *options)
            shutil.rmtree(folder / "out")


def _logits(folder: Path) -> torch.Tensor:
    named = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, named).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if any(report.values()):
        raise RuntimeError(f"{folder} does not load cleanly: {report}")
    with torch.no_grad():
        return torch.as_tensor(model(input_ids=torch.tensor([[1, 7, 20, 9]])).logits)


def _real_model(folder: Path) -> Row:
    import torch.distributed.checkpoint as dcp

    original = snapshot(SMOLLM)
    state = transformers.AutoModelForCausalLM.from_pretrained(original).state_dict()
    torch.save(state, folder / "pytorch_model.bin")
    torch.save({"state_dict": {f"model._orig_mod.{name}": each for name, each in state.items()}}, folder / "last.ckpt")
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": state}, checkpoint_id=folder / "dcp", no_dist=True)  # type: ignore[attr-defined]
    cases = [(folder / name, None) for name in ("pytorch_model.bin", "last.ckpt", "dcp")]
    cases += [(original, None), (original, "float32")]
    meant, equal = _logits(original), 0
    for source, dtype in cases:
        result = inspector.convert(source, folder / "out", config=original, dtype=dtype, shard_size="100MB")
        equal += result.passes and torch.equal(_logits(result.output), meant)
        shutil.rmtree(result.output)
    work = "SmolLM2-135M from `.bin`, a training checkpoint and DCP, resharded and as float32"
    return Row(work, f"equal logits for {equal} of {len(cases)}", "all", equal == len(cases))


def _merges(folder: Path) -> Row:
    """PiSSA is refused, and the convolutions are no model of transformers."""
    cases = [path.parent for path in sorted(DATA.glob("merges/*/*/adapter"))]
    cases = [case for case in cases if case.name != "pissa" and case.parent.name != "convolutions"]
    wrong = []
    for case in cases:
        result = inspector.convert(case.parent / "base", folder / "out", adapter=case / "adapter")
        if not (result.passes and torch.allclose(_logits(result.output), _logits(case / "merged"), atol=1e-4)):
            wrong.append(f"{case.parent.name}/{case.name}")
        shutil.rmtree(result.output)
    measured = " ".join([f"PEFT's logits for {len(cases) - len(wrong)} of {len(cases)}", *wrong])
    return Row("Merge each kind of adapter", measured, "all", not wrong)


def run(folder: Path) -> Iterator[Row]:
    transformers.logging.set_verbosity_error()
    yield from _speed(folder)
    yield from _link(folder)
    yield _real_model(folder)
    yield _merges(folder)
