"""A small synthetic checkpoint, generated in memory so that the app works with no network."""

import json
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from inspector.core.bytefile import ByteFile, MemoryFile
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.sources.local import FileSet

_LAYERS, _HIDDEN, _INNER, _VOCABULARY, _HEADS, _KV_HEADS, _BLOCK = 6, 128, 320, 1024, 4, 2, 64
_FP8_MAX = 448.0
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "description": "Synthetic: seeded random values, not a trained model.",
    "num_hidden_layers": _LAYERS,
    "hidden_size": _HIDDEN,
    "intermediate_size": _INNER,
    "vocab_size": _VOCABULARY,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KV_HEADS,
    "tie_word_embeddings": True,
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [_BLOCK, _BLOCK]},
}


class _CountedFile(MemoryFile):
    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        job.reserve(len(buffer))
        count = super().read_into(offset, buffer, job)
        job.count(count)
        return count


class DemoSource(FileSet):
    synthetic = True

    def __init__(self, name: str, job: Job) -> None:
        tensors = dict(_tensors())
        if name == "demo-damaged":
            _damage(tensors)
        files: dict[str, ByteFile] = {path: _CountedFile(path, data) for path, data in _files(tensors)}
        super().__init__(name, files, job)

    def address(self, path: str) -> str:
        return self.title


def _tensors() -> Iterator[tuple[str, Array]]:
    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> Array:
        # Rows and columns of uneven strength, as training leaves them.
        strength = random.lognormal(0, 0.25, (rows, 1)) * random.lognormal(0, 0.25, columns)
        return 0.04 * strength * random.standard_normal((rows, columns))

    def norm() -> Array:
        return random.normal(1, 0.08, _HIDDEN).astype(ml_dtypes.bfloat16)

    yield "model.embed_tokens.weight", matrix(_VOCABULARY, _HIDDEN).astype(ml_dtypes.bfloat16)
    shared = _HIDDEN * _KV_HEADS // _HEADS
    for layer in range(_LAYERS):
        prefix = f"model.layers.{layer}"
        yield f"{prefix}.input_layernorm.weight", norm()
        yield f"{prefix}.post_attention_layernorm.weight", norm()
        for role, rows in (("q", _HIDDEN), ("k", shared), ("v", shared), ("o", _HIDDEN)):
            yield f"{prefix}.self_attn.{role}_proj.weight", matrix(rows, _HIDDEN).astype(ml_dtypes.bfloat16)
        for role, shape in (("gate", (_INNER, _HIDDEN)), ("up", (_INNER, _HIDDEN)), ("down", (_HIDDEN, _INNER))):
            codes, scales = _to_fp8(matrix(*shape))
            yield f"{prefix}.mlp.{role}_proj.weight", codes
            yield f"{prefix}.mlp.{role}_proj.weight_scale_inv", scales
    yield "model.norm.weight", norm()


def _damage(tensors: dict[str, Array]) -> None:
    layer = "model.layers.{}.{}.weight".format
    tensors[layer(2, "self_attn.q_proj")][77, 31] = np.nan
    tensors[layer(4, "self_attn.o_proj")][40:72] = 0
    tensors[layer(1, "self_attn.v_proj")][9, 100] = 30_000
    tensors[layer(5, "self_attn.k_proj")] = tensors[layer(3, "self_attn.k_proj")].copy()
    tensors[layer(3, "mlp.down_proj") + "_scale_inv"][:] = 1


def _to_fp8(weight: Array) -> tuple[Array, Array]:
    blocks = weight.reshape(weight.shape[0] // _BLOCK, _BLOCK, -1, _BLOCK)
    scales = (np.abs(blocks).max(axis=(1, 3), keepdims=True) / _FP8_MAX).astype(np.float32)
    return (blocks / scales).reshape(weight.shape).astype(ml_dtypes.float8_e4m3fn), scales[:, 0, :, 0].copy()


def _files(tensors: dict[str, Array]) -> Iterator[tuple[str, bytes]]:
    from safetensors.numpy import save

    names = list(tensors)
    halves = names[: len(names) // 2], names[len(names) // 2 :]
    weight_map = {}
    for number, half in enumerate(halves, 1):
        path = f"model-{number:05}-of-{len(halves):05}.safetensors"
        weight_map.update(dict.fromkeys(half, path))
        yield path, save({name: tensors[name] for name in half}, {"description": "synthetic"})
    yield "model.safetensors.index.json", json.dumps({"metadata": {}, "weight_map": weight_map}).encode()
    yield "config.json", json.dumps(_CONFIG).encode()
