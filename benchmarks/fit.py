"""Is the KV cache of `info --context` the one that transformers and llama.cpp really make?"""

import json
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import inspector
from benchmarks import real_caches
from benchmarks.measure import SMOLLM, Row, peer, process
from inspector.models.kv_cache import in_transformers

_FAMILIES = Path(__file__).parent.parent / "tests/data/families/converted.tar.xz"
_DEPTH, _CONTEXT = 6, 9000
_CHANGES: dict[str, dict[str, Any]] = {
    "gemma3n_text": {"num_kv_shared_layers": 1, "layer_types": ["sliding_attention", "full_attention"] * 3},
    "gemma4_text": {"per_layer_config": {"5": {"head_dim": 512}}},
    "deepseek_v2": {"num_experts_per_tok": 2},
}
_GGUF_VARIANTS = {
    "gemma3_text": [({"attention.sliding_window": 1024}, 12)],
    "gemma4_text": [({"attention.shared_kv_layers": 2}, 3)],
    "exaone4": [({}, 64), ({}, 30)],
    "olmo3": [({}, 8)],
    "phi3": [({"attention.sliding_window": 2047}, 2)],
    "mistral": [({"attention.sliding_window": 1024}, 2)],
    "starcoder2": [({"attention.sliding_window": 1024}, 2)],
    "llama4_text": [({"attention.sliding_window": 0}, 1)],
    "gemma2": [({"attention.sliding_window_pattern": 3}, 3)],
}


def _default_configs() -> Iterator[tuple[str, dict[str, Any]]]:
    """At their real widths, cut to a few layers."""
    import transformers

    # Jamba's scan takes a step in Python for each token; its tiny model stands for it.
    for name in sorted(in_transformers.known_types() - {"jamba"}):
        config = json.loads(json.dumps(transformers.AutoConfig.for_model(name).to_dict()))
        if (layers := config.get("num_hidden_layers", 0)) > _DEPTH:
            cut = {key: each[:_DEPTH] for key, each in config.items() if isinstance(each, list) and len(each) == layers}
            config |= cut | {"num_hidden_layers": _DEPTH}
        yield name, config | _CHANGES.get(name, {})


def _tiny_configs(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in sorted(folder.glob("*/original/config.json")):
        config = json.loads(path.read_text())
        text = in_transformers.text_settings(config)
        if text.get("model_type") in in_transformers.known_types() and not text.get("use_bidirectional_attention"):
            config.pop("quantization_config", None)
            yield f"tiny {path.parts[-3]}", config


def _against_transformers(folder: Path) -> Row:
    wrong, judged = [], []
    for name, config in [*_default_configs(), *_tiny_configs(folder)]:
        context = 48 if name.startswith("tiny") else _CONTEXT
        try:
            real = real_caches.of_transformers(config, context)
        except Exception:  # Not every default config makes a model, nor does every model run on the meta device.
            continue
        judged.append(in_transformers.text_settings(config)["model_type"])
        if real != 2 * sum(each.width * each.tokens for each in in_transformers.layers(config, context)):
            wrong.append(name)
    measured = f"{len(judged) - len(wrong)} of {len(judged)} configs, of {len(set(judged))} types, to the byte"
    unjudged = sorted(in_transformers.known_types() - set(judged))
    return Row("KV cache against transformers", f"{measured}; wrong: {wrong}; not run: {unjudged}", "all", not wrong)


def _against_llama_cpp(folder: Path) -> Row:
    if not shutil.which(real_caches.LLAMA_CPP):
        return Row("KV cache against llama.cpp", f"not run: {real_caches.LLAMA_CPP} is not on PATH", "all", False)
    wrong, judged, unjudged = [], [], []
    for path in sorted(folder.glob("*/gguf/model.gguf")):
        name = path.parts[-3]
        for changes, repeats in [({}, 1), *_GGUF_VARIANTS.get(name, [])]:
            copy = real_caches.with_keys(path, folder / "copy.gguf", changes, repeats)
            result = inspector.info(copy, context=20_000)
            if not result.memory.kv_cache:
                continue
            if (real := real_caches.of_llama_cpp(copy, 20_000)) is None:
                unjudged.append(name)
                continue
            judged.append(result.metadata["general.architecture"])
            # The log has two decimals for each of up to two caches.
            if abs(real - result.memory.kv_cache / 2**20) > 0.01:
                wrong.append((name, changes, repeats, real, result.memory.kv_cache / 2**20))
    measured = f"{len(judged) - len(wrong)} of {len(judged)} files, of {len(set(judged))} architectures"
    return Row("KV cache against llama.cpp", f"{measured}; wrong: {wrong}; not run: {unjudged}", "all", not wrong)


def _beside_hf_mem() -> Row:
    options = ["--model-id", SMOLLM, "--experimental", "--max-model-len", 8192, "--json-output"]
    theirs = process([peer("hf-mem", "hf-mem", "0.5.6"), *options]).json
    ours = inspector.info(SMOLLM, context=8192).memory
    pairs = {"weights": (ours.weights, theirs["memory"]), "cache": (ours.kv_cache, theirs["kv_cache"])}
    measured = "; ".join(f"{what} {mine:,} and {other:,} bytes" for what, (mine, other) in pairs.items())
    return Row("SmolLM2 at 8,192 tokens, beside `hf-mem`", measured, "equal", all(a == b for a, b in pairs.values()))


def run(folder: Path) -> Iterator[Row]:
    with tarfile.open(_FAMILIES) as archive:
        archive.extractall(folder, filter="data")
    yield _against_llama_cpp(folder)
    yield _against_transformers(folder)
    yield _beside_hf_mem()
