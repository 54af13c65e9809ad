"""Statistics of GGUF blocks against ggml's own decoders, and whole models as Q4_K_M against themselves in BF16.

It needs Linux, and llama.cpp's `llama-quantize` on PATH, with `libggml-base` in the `lib` folder beside its `bin`.
"""

import ctypes
import json
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors import safe_open
from transformers import AutoConfig

from benchmarks.conversions.llama_gguf import writer_for
from benchmarks.measure import INSPECTOR, SMOLLM, Row, process, read_through, seconds, snapshot, typical
from benchmarks.statistics import SHAPE, ours
from tests.helpers import write_gguf

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DISTINCT_ROWS, _ROWS_AT_A_TIME = 512, 16


def _ggml() -> ctypes.CDLL:
    program = shutil.which("llama-quantize")
    assert program, "Put llama.cpp's programs on PATH."
    return ctypes.CDLL(str(Path(program).resolve().parents[1] / "lib" / "libggml-base.so"))


def _pointer(array: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def _blocks(ggml: ctypes.CDLL, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, SHAPE[1]), np.float32) * np.float32(0.02)
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    ggml.ggml_quantize_chunk(
        int(kind), _pointer(values), _pointer(blocks), *map(ctypes.c_int64, (0, *values.shape)), None
    )
    return np.tile(blocks, (SHAPE[0] // _DISTINCT_ROWS, 1))


def _with_ggml(ggml: ctypes.CDLL, name: str, blocks: np.ndarray) -> None:
    """On two threads, from memory, in pieces that stay in the cache: the quickest way that we found for it."""
    decode = getattr(ggml, "dequantize_row_" + name.lower().replace("_k", "_K"))

    def four_figures(half: np.ndarray) -> None:
        values = np.empty(_ROWS_AT_A_TIME * SHAPE[1], np.float32)
        for start in range(0, len(half), _ROWS_AT_A_TIME):
            decode(_pointer(half[start]), _pointer(values), ctypes.c_int64(values.size))
            values.min(), values.max(), values.sum(), np.einsum("i,i", values, values)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(four_figures, np.split(blocks, 2)))


def statistics(folder: Path) -> Iterator[Row]:
    ggml, path = _ggml(), folder / "w.gguf"
    for name in ("Q8_0", "Q4_K", "Q6_K", "IQ4_XS"):
        blocks = _blocks(ggml, kind := gguf.GGMLQuantizationType[name])
        write_gguf(path, {"w": (blocks, kind)})
        mine, peer, read = seconds(
            partial(ours, path), partial(_with_ggml, ggml, name, blocks), partial(read_through, path)
        )
        times = f"{mine * 1e3:.0f} ms, {peer * 1e3:.0f} ms; reading alone {read * 1e3:.0f} ms"
        yield Row(
            f"Statistics of 128M {name} values", f"{peer / mine:.1f} × ggml's speed ({times})", "1 ×", mine <= peer
        )


def as_gguf(model: Path, path: Path) -> Path:
    """SmolLM2 in BF16, as llama.cpp's converter writes it."""
    config = AutoConfig.from_pretrained(model)
    writer = writer_for(path, config, config.num_hidden_layers)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokens, added = tokenizer["model"]["vocab"], {each["id"] for each in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokens, key=tokens.get))
    writer.add_token_types([3 if number in added else 1 for number in range(len(tokens))])
    gguf.SpecialVocab(model, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    with safe_open(model / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118 - it is no mapping
            weight, new_name = file.get_tensor(name), names.get_name(name, (".weight",))
            if count := heads.get(name.split(".")[-2]):
                weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            if weight.ndim == 1:
                writer.add_tensor(new_name, weight.float().numpy())
            else:
                writer.add_tensor(new_name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def both_ggufs(model: Path, folder: Path) -> tuple[Path, Path]:
    plain, small = as_gguf(model, folder / "BF16.gguf"), folder / "Q4_K_M.gguf"
    subprocess.run(["llama-quantize", plain, small, "Q4_K_M"], check=True, capture_output=True)
    return small, plain


def whole_models(folder: Path) -> Iterator[Row]:
    for repo, title in ((SMOLLM, "SmolLM2-135M"), (LARGE, "SmolLM2-1.7B")):
        files = both_ggufs(model := snapshot(repo), folder)
        for work, verb in ((f"Scan {title}", ["scan"]), (f"Compare the original with {title}", ["diff", model])):
            small, plain = typical(*(partial(process, [*INSPECTOR, *verb, file]) for file in files))
            ratio = small.seconds / plain.seconds
            measured = f"{ratio:.2f} × the time of its BF16 GGUF ({small.seconds:.2f} s, {plain.seconds:.2f} s)"
            yield Row(f"{work} as Q4_K_M", f"{measured}; {small.mebibytes:.0f} MiB", "1 ×", ratio <= 1)


def run(folder: Path) -> Iterator[Row]:
    yield from statistics(folder)
    yield from whole_models(folder)
