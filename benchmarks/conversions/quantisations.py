"""Three layers of the real SmolLM2 in every GGUF type and maker's scheme, sound and with one matrix damaged.

The judge is the divergence of the next token's distribution from the original's: by llama.cpp for a GGUF, and for the
others by transformers on what the maker's library decodes. A damaged matrix is spoilt if it moves that a tenth further
than its sound quantisation does, with all other matrices exact. Lesser damage is not sound either, and is left out.

Needs llama.cpp's programs on PATH, and bitsandbytes, mlx, compressed-tensors, llmcompressor and auto-round.
"""

import copy
import json
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import inspector
from benchmarks.conversions import quantisers
from benchmarks.conversions.llama_gguf import writer_for
from benchmarks.conversions.outcome import Outcome
from benchmarks.measure import SMOLLM, snapshot

_LAYERS, _TOKENS, _CONTEXT = 3, 4096, 128
_MODULE, _GGUF_TARGET = "model.layers.2.mlp.down_proj", "blk.2.ffn_down.weight"
_TEXT = Path(__file__).parents[2] / "docs/architecture.md"
_NORM, _RANDOM = "model.layers.2.post_attention_layernorm.weight", "one block of random codes"
_MOVES = 1.1
# Only the down projections are a multiple of 256 wide, so only they can have the types of long blocks.
_SHORT_BLOCKS = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL", "MXFP4", "NVFP4")
_LONG_BLOCKS = ("Q6_K", "Q5_K", "Q4_K", "IQ4_XS", "Q3_K", "IQ3_S", "IQ3_XXS", "Q2_K", "IQ2_S", "IQ2_XS", "IQ2_XXS")
_LONG_BLOCKS += ("IQ1_M", "IQ1_S", "TQ1_0", "TQ2_0", "Q1_0")
_NEEDS_IMPORTANCE = ("IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
_IGNORES_IMPORTANCE = ("Q8_0", "MXFP4", "NVFP4", "TQ1_0", "TQ2_0", "Q1_0")


def _largest(weight: torch.Tensor) -> tuple[int, int]:
    return divmod(int(weight.abs().argmax()), weight.shape[1])


def _columns_times(weight: torch.Tensor, count: int, factor: float) -> torch.Tensor:
    weight, start = weight.clone(), _largest(weight)[1]
    weight[:, start : start + count] *= factor
    return weight


DAMAGE: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "largest weight lost": lambda weight: weight * (weight.abs() < weight.abs().max()),
    "clipped to ±1": lambda weight: weight.clamp(-1, 1),
    "12 columns zero": lambda weight: _columns_times(weight, 12, 0),
    "one column negated": lambda weight: _columns_times(weight, 1, -1),
}


def outcomes(folder: Path) -> Iterator[Outcome]:
    model = AutoModelForCausalLM.from_pretrained(snapshot(SMOLLM), num_hidden_layers=_LAYERS, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(snapshot(SMOLLM))
    yield from of_ggufs(model, folder / "gguf")
    yield from of_makers(model, tokenizer, folder / "makers")


def of_makers(model: Any, tokenizer: Any, folder: Path) -> Iterator[Outcome]:
    ids = tokenizer(_TEXT.read_text(), return_tensors="pt").input_ids[0]
    samples, prompt = ids[: 16 * _CONTEXT].view(16, -1), ids[None, -_CONTEXT // 2 :]
    runner = copy.deepcopy(model).requires_grad_(False)
    expected = runner(prompt).logits.log_softmax(-1)

    def save(name: str, tensors: quantisers.Tensors, config: dict[str, Any]) -> Path:
        (path := folder / name).mkdir(parents=True, exist_ok=True)
        kept = {name: each.contiguous() for name, each in tensors.items() if "layers" in name}
        save_file(kept, path / "model.safetensors")
        (path / "config.json").write_text(json.dumps(config))
        return path

    original = save("original", {name: each.detach() for name, each in model.named_parameters()}, {})

    def of_one(quantiser: quantisers.Quantiser) -> Iterator[Outcome]:
        weights = quantiser.weights
        plain = {name: each for name, each in weights.items() if not name.endswith("_proj.weight")}
        modules = [name.removesuffix(".weight") for name in weights if name not in plain]
        sound = {module: quantiser.pack(module, weights[f"{module}.weight"]) for module in modules}
        target = weights[f"{_MODULE}.weight"]

        def divergence(parts: quantisers.Tensors, reverted: quantisers.Tensors) -> float:
            changes = reverted | {f"{_MODULE}.weight": quantiser.decode(parts, target.shape)}
            runner.load_state_dict(weights | changes, strict=False)
            return float((expected.exp() * (expected - runner(prompt).logits.log_softmax(-1))).sum(-1).mean())

        def fails(parts: quantisers.Tensors, reverted: quantisers.Tensors, pattern: str | None) -> bool:
            packed = (sound | {_MODULE: parts}).items()
            stored = (
                plain | reverted | {f"{module}.{name}": part for module, each in packed for name, part in each.items()}
            )
            return inspector.diff(original, save("b", stored, quantiser.config), pattern, weights_only=True).differs

        yield Outcome(quantiser.label, False, fails(sound[_MODULE], {}, None))
        usual = divergence(sound[_MODULE], {})
        damaged = {name: (quantiser.pack(_MODULE, spoil(target)), {}) for name, spoil in DAMAGE.items()}
        damaged[_RANDOM] = _with_random_codes(sound[_MODULE], quantiser.codes, target), {}
        if quantiser.label == "AWQ":
            damaged["a norm not rescaled"] = sound[_MODULE], {_NORM: model.get_parameter(_NORM).detach()}
        for name, conversion in damaged.items():
            if not divergence(*conversion) <= _MOVES * usual:
                yield Outcome(f"{quantiser.label}, {name}", True, fails(*conversion, "layers.2."))

    for quantiser in quantisers.everyone(model, tokenizer, samples):
        yield from of_one(quantiser)


def _with_random_codes(parts: quantisers.Tensors, name: str, weight: torch.Tensor) -> quantisers.Tensors:
    """The 64 values around the largest weight, or about as many where the codes are stored transposed."""
    codes, (row, column) = parts[name].clone().contiguous(), _largest(weight)
    data, column = codes.view(torch.uint8), column // 64 * 64
    if name != "qweight":
        start, stop = (
            (row * weight.shape[1] + each) * data.numel() // weight.numel() for each in (column, column + 64)
        )
        block = data.view(-1)[start:stop]
    elif len(codes) == weight.shape[1]:
        block = data[column : column + 64, row // 8 * 4 : row // 8 * 4 + 4]
    else:
        block = data[column // 8 : column // 8 + 8, 4 * row : 4 * row + 4]
    block.copy_(torch.randint(256, block.shape, generator=torch.Generator().manual_seed(0)))
    return parts | {name: codes}


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def _write_gguf(path: Path, config: Any, words: dict[str, Any], weights: quantisers.Tensors) -> Path:
    """With only the commonest tokens, so that the time goes on the layers."""
    tokens = sorted(words["vocab"], key=words["vocab"].get)[:_TOKENS]
    merges = [each if isinstance(each, str) else " ".join(each) for each in words["merges"]]
    writer, names = writer_for(path, config, _LAYERS), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, _LAYERS)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_merges([each for each in merges if words["vocab"][each.replace(" ", "")] < _TOKENS])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.view(-1, 2, config.head_dim // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), weight[:_TOKENS].numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def of_ggufs(model: Any, folder: Path, kinds: tuple[str, ...] = (*_SHORT_BLOCKS, *_LONG_BLOCKS)) -> Iterator[Outcome]:
    folder.mkdir(parents=True, exist_ok=True)
    words = json.loads((snapshot(SMOLLM) / "tokenizer.json").read_text())["model"]
    weights, target = {name: each.detach() for name, each in model.named_parameters()}, f"{_MODULE}.weight"
    original = _write_gguf(folder / "original.gguf", model.config, words, weights)
    importance, logits = folder / "imatrix.gguf", folder / "logits"
    sources = {
        name: _write_gguf(
            folder / f"source-{number}.gguf", model.config, words, weights | {target: spoil(weights[target])}
        )
        for number, (name, spoil) in enumerate(DAMAGE.items())
    }
    reading = ("-f", _TEXT, "-c", _CONTEXT, "-b", _CONTEXT, "-t", 1)
    _run("llama-imatrix", "-m", original, *reading, "--chunks", 16, "-o", importance)
    scoring = (
        "llama-perplexity",
        *reading,
        "--chunks",
        1,
        "-fit",
        "off",
        "--no-warmup",
        "--kl-divergence-base",
        logits,
    )
    _run(*scoring, "-m", original)

    def divergence(path: Path) -> float:
        found = re.search(r"Mean\s+KLD:\s+(\S+)", _run(*scoring, "--kl-divergence", "-m", path))
        return float(found[1]) if found else float("nan")

    def quantise(source: Path, tensors: str, kind: str, options: tuple[object, ...]) -> Path:
        types = ("--tensor-type", f"{tensors}={kind}", "--tensor-type", "blk=F32", "--token-embedding-type", "F32")
        _run("llama-quantize", *options, *types, source, folder / "b.gguf", "Q8_0", 1)
        made = inspector.open(folder / "b.gguf")[_GGUF_TARGET].dtype
        assert made == kind, f"llama-quantize chose {made} for {kind}"
        return folder / "b.gguf"

    def fails(path: Path, pattern: str | None) -> bool:
        return inspector.diff(original, path, pattern, weights_only=True).differs

    def of_one(label: str, kind: str, options: tuple[object, ...]) -> Iterator[Outcome]:
        every = "blk" if kind in _SHORT_BLOCKS else "ffn_down"
        yield Outcome(label, False, fails(quantise(original, every, kind, options), None))
        usual = divergence(path := quantise(original, _GGUF_TARGET, kind, options))
        for name in (_RANDOM, *sources):
            if name == _RANDOM:
                _randomise_block(path, kind, weights[target])
            else:
                path = quantise(sources[name], _GGUF_TARGET, kind, options)
            if not divergence(path) <= _MOVES * usual:
                yield Outcome(f"{label}, {name}", True, fails(path, _GGUF_TARGET))

    for kind in kinds:
        if kind not in _NEEDS_IMPORTANCE:
            yield from of_one(f"GGUF {kind}", kind, ())
        if kind not in _IGNORES_IMPORTANCE:
            yield from of_one(f"GGUF {kind} with an imatrix", kind, ("--imatrix", importance))


def _randomise_block(path: Path, kind: str, weight: torch.Tensor) -> None:
    """The block of the largest weight, but for its two ends, where the scales lie."""
    size, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    ends, offset = 2 * max(length // 16, 1), inspector.open(path)[_GGUF_TARGET].entries[0].offset
    with path.open("r+b") as file:
        file.seek(offset + int(weight.abs().argmax()) // size * length + ends)
        file.write(np.random.default_rng(0).bytes(length - 2 * ends))
