"""Edits of settings, tokenizer and template on tiny models, as llama.cpp, transformers and `diff` judge them.

It needs transformers, the Hub for SmolLM2's tokenizer, and `convert-hf-to-gguf`, `llama-debug` and `llama-tokenize` on
PATH. An edited GGUF is spoilt if llama.cpp refuses it, or its tokens, logits or stop tokens are not those of the
converter's own file. An edited folder is spoilt if that holds in transformers. On both, so is a template that
transformers renders otherwise.
"""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.utils.chat_template_utils import render_jinja_template

import inspector
from benchmarks.conversions.outcome import Outcome
from tests.gguf_editing import changed, read_gguf, write_gguf

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIECES = Path(__file__).parents[2] / "tests/data/conversion/llama/tokenizer.model"
PROMPT = "<|im_start|>In 2024 the cat's   10 mice ran.\n    return the rest, and then some more of the same words"
CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "So?"},
]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"pad_token_id": 0, "initializer_range": 0.2}
SHORT = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT}
LONG = {"rope_type": "longrope", "long_factor": [1.0 + n for n in range(8)], "short_factor": [1.0] * 8}
MODELS: Mapping[str, Mapping[str, Any]] = {
    "llama": {"rope_parameters": {"rope_theta": 5e5, **LLAMA3}},
    "smollm": {},
    "qwen2": {"rope_parameters": {"rope_theta": 1e6, "rope_type": "yarn", "factor": 4.0, **SHORT}},
    "phi3": {"rope_parameters": {"rope_theta": 1e4, **LONG}, **SHORT},
    "gemma2": {"sliding_window": 8, "query_pre_attn_scalar": 16, "final_logit_softcapping": 5.0},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
Edits = Mapping[str, Any]
"""For each key its new value, None to drop it, or a function of the old value."""


def swapped(items: list[Any], first: int, second: int) -> list[Any]:
    items = list(items)
    items[first], items[second] = items[second], items[first]
    return items


OF_ANY_GGUF: list[Edits] = [
    {"general.name": "Another name"},
    {"{}.rope.freq_base": 500.0},
    {"{}.rope.freq_base": None},
    {"{}.attention.layer_norm_rms_epsilon": 0.01},
    {"{}.attention.layer_norm_rms_epsilon": None},
    {"{}.rope.scaling.type": "linear", "{}.rope.scaling.factor": 2.0},
    {"{}.rope.scaling.type": "none", "{}.rope.scaling.factor": 4.0},
    {"{}.rope.scaling.attn_factor": 1.5},
    {"{}.attention.sliding_window": 4},
    {"{}.final_logit_softcapping": 2.0},
    {"tokenizer.ggml.eos_token_id": 100},
    {"tokenizer.ggml.add_bos_token": True},
    {"tokenizer.ggml.add_bos_token": False},
    {"tokenizer.ggml.add_eos_token": True},
]
OF_ONE_GGUF: Mapping[str, list[Edits]] = {
    "llama": [
        {"rope_freqs.weight": None},
        {"rope_freqs.weight": lambda factors: factors[::-1]},
    ],
    "smollm": [
        {"tokenizer.ggml.eos_token_id": 100},
        {"tokenizer.ggml.add_bos_token": True},
        *({"tokenizer.ggml.pre": name} for name in ("starcoder", "gpt-2", "llama-bpe", "qwen2", "default", None)),
        {"tokenizer.ggml.tokens": lambda tokens: swapped(tokens, 260, 284)},
        {"tokenizer.ggml.merges": lambda merges: merges[:500]},
        {"tokenizer.ggml.token_type": lambda kinds: [kinds[0], 1, *kinds[2:]]},
        {"tokenizer.chat_template": lambda text: text.replace("assistant\n", "model\n")},
        {"tokenizer.chat_template": lambda text: "{# ChatML #}" + text.replace("['role']", ".role")},
        {"tokenizer.chat_template": None},
    ],
    "qwen2": [{"{}.rope.scaling.original_context_length": 16}, {"{}.rope.scaling.type": None}],
    "phi3": [
        {"rope_factors_long.weight": lambda factors: factors * 2},
        {"rope_factors_long.weight": None, "rope_factors_short.weight": None},
        {"{}.rope.scaling.attn_factor": None},
    ],
    "gemma2": [{"{}.attn_logit_softcapping": each} for each in (1.0, None)] + [{"{}.attention.sliding_window": None}],
    "mixtral": [
        {"{}.expert_used_count": 1},
        {"tokenizer.ggml.add_space_prefix": False},
        {"tokenizer.ggml.scores": lambda scores: [-score for score in scores]},
    ],
}
OF_ANY_CONFIG: list[Edits] = [
    {"transformers_version": "4.40.0", "attention_dropout": 0.1, "initializer_range": 0.5, "use_cache": False},
    {"is_mine": True, "pretraining_tp": None},
    {"rms_norm_eps": 0.01},
    {"rope_parameters": None},
    {"rope_parameters": lambda rope: rope | {"rope_theta": 500.0}},
    {"hidden_act": "relu"},
]
OF_ONE_FOLDER: Mapping[str, list[tuple[str, Edits]]] = {
    "llama": [
        ("config.json", {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": LLAMA3}),
        ("config.json", {"rope_parameters": lambda rope: rope | {"factor": 32.0}}),
        ("config.json", {"mlp_bias": None, "head_dim": None}),
        ("generation_config.json", {"eos_token_id": [2]}),
        ("generation_config.json", {"eos_token_id": 0}),
    ],
    "smollm": [
        ("tokenizer.json", {"model": lambda model: model | {"merges": model["merges"][:500]}}),
        ("tokenizer.json", {"model": lambda model: model | {"merges": [each.split() for each in model["merges"]]}}),
        ("tokenizer_config.json", {"chat_template": lambda text: text.replace("helpful", "terse")}),
        ("tokenizer_config.json", {"chat_template": lambda text: text.replace("['content']", ".content")}),
    ],
    "qwen2": [
        ("config.json", {"sliding_window": 4}),
        ("config.json", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 0, "layer_types": None}),
        ("config.json", {"rope_parameters": lambda rope: rope | {"beta_fast": 32, "beta_slow": 1}}),
    ],
    "gemma2": [("config.json", {"sliding_window": 4}), ("config.json", {"attn_logit_softcapping": None})],
    "mixtral": [("config.json", {"num_experts_per_tok": each}) for each in (1, None)],
}


def made(folder: Path, family: str) -> Path:
    """One Llama has SmolLM2's tokenizer, and the others have a small SentencePiece model."""
    has_merges = family == "smollm"
    config = transformers.AutoConfig.for_model(
        "llama" if has_merges else family, vocab_size=49152 if has_merges else 320, **SIZES, **MODELS[family]
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    files = Path(snapshot_download(TOKENIZER, allow_patterns="tokenizer*.json")).glob("tokenizer*.json")
    for file in files if has_merges else [PIECES]:
        shutil.copyfile(file, folder / file.name)
    port = folder.with_suffix(".gguf")
    # llama.cpp expects certain tokens of a model that is named after Phi-3.
    command = ["convert-hf-to-gguf", folder, "--outtype", "f32", "--outfile", port, "--model-name", "tiny"]
    subprocess.run(command, capture_output=True, check=True)
    return port


def rendered(template: str | None) -> object:
    return template and render_jinja_template([CHAT], chat_template=template, add_generation_prompt=True)[0]


def in_llama_cpp(port: Path, template: str | None) -> tuple[object, np.ndarray] | None:
    command = ["llama-debug", "-m", port, "-p", PROMPT, "-t", "1", "-c", "256", "-fit", "off", "-v", "--save-logits"]
    if (done := subprocess.run([*command, "--logits-output-dir", port.parent], capture_output=True)).returncode:
        return None
    tokens = subprocess.run(
        ["llama-tokenize", "-m", port, "-p", PROMPT, "--ids"], capture_output=True, check=True
    ).stdout
    # Only this program asks for the special tokens on both ends of a text.
    whole = subprocess.run(["llama-simple", "-m", port, "-n", "0", "Hi"], capture_output=True).stdout
    stops = set(re.findall(rb"EOG token += (\d+)", done.stdout + done.stderr))
    return (tokens, whole, stops, rendered(template)), np.fromfile(port.with_name(f"llamacpp-{port.stem}.bin"), "<f4")


def in_transformers(folder: Path) -> tuple[object, np.ndarray]:
    model, tokens, chat = transformers.AutoModelForCausalLM.from_pretrained(folder), None, None
    if (folder / "tokenizer.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens, chat = tokenizer.encode(PROMPT), rendered(tokenizer.chat_template)
    with torch.no_grad():
        logits = model(torch.arange(100)[None]).logits[0, -1].numpy()
    return (tokens, set(np.ravel(model.generation_config.eos_token_id)), chat), logits


def moved(before: tuple[object, np.ndarray] | None, after: tuple[object, np.ndarray] | None) -> bool:
    assert before
    return not after or before[0] != after[0] or not np.allclose(before[1], after[1], rtol=0, atol=1e-4)


def label(family: str, file: str, edits: Edits) -> str:
    said = (f"{key}={'edited' if callable(edit) else edit}" for key, edit in edits.items())
    return f"{family}, {file}: {', '.join(said)}"


def outcomes(folder: Path) -> Iterator[Outcome]:
    for family in MODELS:
        original, copy = folder / family, folder / "edited"
        port = made(original, family)
        yield Outcome(f"{family}: as converted", False, inspector.diff(original, port).differs)
        stored = read_gguf(port)
        template = stored.get("tokenizer.chat_template")
        before = in_llama_cpp(port, template)
        for edits in OF_ONE_GGUF[family] + ([] if family == "smollm" else OF_ANY_GGUF):
            content = changed(stored, {key.format(stored["general.architecture"]): edit for key, edit in edits.items()})
            other = write_gguf(copy.with_suffix(".gguf"), content)
            spoilt = moved(before, in_llama_cpp(other, content.get("tokenizer.chat_template")))
            for name, source in (("folder", original), ("GGUF", port)):
                yield Outcome(
                    label(family, f"against the {name}", edits), spoilt, inspector.diff(source, other).differs
                )
        before = in_transformers(original)
        for file, edits in (*(("config.json", each) for each in OF_ANY_CONFIG), *OF_ONE_FOLDER.get(family, ())):
            shutil.copytree(original, copy)
            (copy / file).write_text(json.dumps(changed(json.loads((copy / file).read_text()), edits)))
            spoilt = moved(before, in_transformers(copy))
            yield Outcome(label(family, file, edits), spoilt, inspector.diff(original, copy).differs)
            shutil.rmtree(copy)
