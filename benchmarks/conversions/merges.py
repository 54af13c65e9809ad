"""Merges of adapters and fine-tunes on three real layers of SmolLM2, plain and quantised, compared with `--base`.

PEFT trains and merges each adapter. A merge is spoilt if transformers' logits miss those of the unmerged adapter by
three times what PEFT's own merge does, and a quantised file if the merge that it was made from is.
Needs peft, llama-quantize on PATH, and HuggingFaceTB/SmolLM2-135M with its -Instruct.
"""

import copy
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import inspector
from benchmarks.conversions.llama_gguf import writer_for
from benchmarks.conversions.outcome import Outcome

Weights = dict[str, torch.Tensor]
_BASE = "HuggingFaceTB/SmolLM2-135M"
_LAYERS, _TOKENS, _STEPS = 3, 2048, 4
_TEXT = (
    "The old mill stood by the river, and every morning the miller went down to look at the water. "
    "When it was high he worked all day, and when it was low he sat in the sun and read about other places. "
)
_TYPES = ("Q8_0", "Q4_0", "Q4_K_M")
_MATRICES = ["q_proj", "k_proj", "v_proj", "down_proj"]
_ADAPTERS = {
    "LoRA": LoraConfig(r=8, lora_alpha=16, target_modules=_MATRICES),
    "rsLoRA with patterns": LoraConfig(
        r=8,
        lora_alpha=4,
        use_rslora=True,
        target_modules=_MATRICES,
        alpha_pattern={r"layers\.[12]\..*": 16, "q_proj": 2},
    ),
    "DoRA": LoraConfig(r=8, lora_alpha=16, use_dora=True, target_modules=_MATRICES),
    "IA3": IA3Config(target_modules=_MATRICES, feedforward_modules=["down_proj"]),
}


def outcomes(folder: Path) -> Iterator[Outcome]:
    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(f"{_BASE}-Instruct")(_TEXT, return_tensors="pt").input_ids % _TOKENS
    model = _cut(_BASE)
    base = _weights(model)
    _save(base, model, folder / "base")
    for label, config in _ADAPTERS.items():
        adapted = get_peft_model(copy.deepcopy(model), config)
        _train(adapted, tokens, 3e-3 if label == "IA3" else 1e-3)
        adapted.save_pretrained(folder / label)
        wanted = _logits(adapted, tokens)
        yield from _variants(label, folder, model, tokens, wanted, _weights(adapted.merge_and_unload()))
    instruct = _weights(_cut(f"{_BASE}-Instruct"))
    # A twentieth of the real fine-tune is a change that four bits drown.
    for label, share in (("Instruct", 1.0), ("a twentieth of Instruct", 0.05)):
        tuned = {name: torch.lerp(each, instruct[name], share).bfloat16().float() for name, each in base.items()}
        _save(tuned, model, folder / label)
        yield from _variants(label, folder, model, tokens, _logits(_holding(model, tuned), tokens), tuned)


def _variants(
    label: str, folder: Path, model: Any, tokens: torch.Tensor, wanted: torch.Tensor, merged: Weights
) -> Iterator[Outcome]:
    base = _weights(model)

    def applied(times: float, where: str = "") -> Weights:
        return {name: torch.lerp(base[name], each, times if where in name else 1.0) for name, each in merged.items()}

    def miss(weights: Weights) -> float:
        stored = {name: each.bfloat16().float() for name, each in weights.items()}
        return float((_logits(_holding(model, stored), tokens) - wanted).norm())

    variants = {
        "merged": merged,
        "not merged": base,
        "merged twice": applied(2),
        "at half the scale": applied(0.5),
        "without layer 1": applied(0, ".layers.1."),
    }
    usual = miss(merged)
    for variant, weights in variants.items():
        spoilt = miss(weights) > 3 * usual
        files = {"BF16": _save(weights, model, folder / "b")} | _quantised(weights, model.config, folder)
        for kind, path in files.items():
            result = inspector.diff(folder / label, path, base=folder / "base", weights_only=kind != "BF16")
            yield Outcome(f"{label}, {variant}, {kind}", spoilt, not result.passes)


def _cut(repo: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(repo, num_hidden_layers=_LAYERS, dtype=torch.float32)
    model.resize_token_embeddings(_TOKENS)
    model.config.name_or_path = model.name_or_path = ""
    return model


def _weights(model: Any) -> Weights:
    return {name: each.detach().clone() for name, each in model.named_parameters()}


def _holding(model: Any, weights: Weights) -> Any:
    other = copy.deepcopy(model)
    other.load_state_dict(weights, strict=False)
    return other


def _logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        logits: torch.Tensor = model(tokens).logits
    return logits


def _train(model: Any, tokens: torch.Tensor, rate: float) -> None:
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], rate)
    for _ in range(_STEPS):
        optimiser.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()


def _save(weights: Weights, model: Any, folder: Path) -> Path:
    model.config.save_pretrained(folder)
    save_file({name: each.bfloat16() for name, each in weights.items()}, folder / "model.safetensors")
    return folder


def _quantised(weights: Weights, config: Any, folder: Path) -> dict[str, Path]:
    """The converter takes seconds to start, so its file is written here, with no tokenizer."""
    writer = writer_for(folder / "whole.gguf", config, _LAYERS)
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, _LAYERS)
    for name, weight in weights.items():
        values = weight.bfloat16().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, 2, config.head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(str(table.get_name(name, try_suffixes=[".weight"])), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    files = {kind: folder / f"{kind}.gguf" for kind in _TYPES}
    for kind, path in files.items():
        subprocess.run(["llama-quantize", folder / "whole.gguf", path, kind, "1"], check=True, capture_output=True)
    return files
