"""The cost of one tensor, and of a listing, in the formats whose headers are scattered or long."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

import inspector
from benchmarks.measure import INSPECTOR, SMOLLM, Row, process, seconds, snapshot
from tests.fakehub import FakeHub
from tests.helpers import write_gguf


def _tokenizer(size: int) -> dict[str, object]:
    tokens = [f"tok{number}" for number in range(size)]
    return {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [1] * size, "tokenizer.ggml.merges": tokens}


def run(folder: Path) -> Iterator[Row]:
    weights = load_file(snapshot(SMOLLM) / "model.safetensors")
    torch.save(weights, folder / "pytorch_model.bin")
    kind, arrays = gguf.GGMLQuantizationType.Q4_0, {name: tensor.float().numpy() for name, tensor in weights.items()}
    blocks = {name: (gguf.quantize(array, kind), kind) if array.ndim == 2 else array for name, array in arrays.items()}
    write_gguf(folder / "model.gguf", blocks, metadata=_tokenizer(49_152))
    onnx = snapshot("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx") / "onnx/model.onnx"
    with closing(FakeHub()) as hub:
        for label, path, name in (
            ("SmolLM2 as Q4_0 GGUF", folder / "model.gguf", "model.norm.weight"),
            ("SmolLM2 as `pytorch_model.bin`", folder / "pytorch_model.bin", "model.norm.weight"),
            ("MiniLM's `model.onnx`", onnx, "embeddings.LayerNorm.weight"),
        ):
            hub.reset()
            hub.add("bench/model", {path.name: path})
            process([*INSPECTOR, "show", "bench/model", name], HF_ENDPOINT=hub.endpoint)
            share = hub.sent / path.stat().st_size
            yield Row(f"One small tensor of {label}", f"{share:.2%} of the file", "under 10 %", share < 0.1)

    path = write_gguf(folder / "vocabulary.gguf", {"w": np.ones(4, np.float32)}, metadata=_tokenizer(128_000))
    ours, peer = seconds(lambda: inspector.open(path).listing(), lambda: gguf.GGUFReader(path), times=1)
    measured = f"{ours / peer:.3f} of `GGUFReader` ({ours:.2f} s, {peer:.1f} s)"
    yield Row("List a GGUF with 128,000 tokens", measured, "0.2", ours / peer <= 0.2)
