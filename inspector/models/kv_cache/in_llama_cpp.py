"""The KV cache that llama.cpp allocates for a GGUF, with its default options."""

from collections.abc import Mapping
from typing import Any

from inspector.models.kv_cache.layers import Layer, UnknownCacheError, depth, size
from inspector.models.llama_cpp import gguf_keys

_PADDING, _BATCH = 256, 512
_UNWINDOWED = """
    arcee bloom chatglm command-r deepseek deepseek2 dots1 ernie4_5 ernie4_5-moe falcon gemma glm4 glm4moe gpt2 gptneox
    granite granitehybrid granitemoe hunyuan-dense hunyuan-moe jamba lfm2 lfm2moe llama minimax-m2 mistral3 mpt nemotron
    nemotron_h nemotron_h_moe olmo olmoe phi2 phi3 phimoe qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe
    qwen3next qwen3vl qwen3vlmoe seed_oss smollm3 stablelm starcoder starcoder2
"""
_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma4": 1, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "exaone4": 4, "llama4": 4}
"""One layer in so many sees everything, unless the file says otherwise."""
_GATED_DELTA = ("qwen3next", "qwen35", "qwen35moe")
_RECURRENT = ("mamba", "mamba2", "rwkv6", "rwkv7")
_ENCODERS = ("bert", "nomic-bert", "modern-bert", "gemma-embedding")
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def layers(metadata: Mapping[str, Any], context: int) -> list[Layer]:
    if not (architecture := str(metadata.get("general.architecture", ""))):
        raise UnknownCacheError("it names no architecture, which in a split GGUF only the first file does")
    own = gguf_keys.own_keys(metadata, architecture)
    if architecture in _ENCODERS:
        return []
    if architecture not in (*_UNWINDOWED.split(), *_PERIODS, *_RECURRENT):
        raise UnknownCacheError(f"llama.cpp's cache for `{architecture[:40]}` is not known here")
    count = depth(own, "block_count")
    if architecture in _RECURRENT:
        return [Layer("recurrent")] * count
    count -= _count(own, "nextn_predict_layers")
    return [_layer(architecture, own, number, count, _padded(context)) for number in range(count)]


def _layer(architecture: str, own: Mapping[str, Any], number: int, count: int, cells: int) -> Layer:
    here = {key: value[number] if isinstance(value, list) and value[number:] else value for key, value in own.items()}
    if architecture in _GATED_DELTA and (number + 1) % size(own, "full_attention_interval", default=4):
        return Layer("recurrent")
    if here.get("attention.head_count_kv") == 0:
        is_mlp = architecture.startswith("nemotron_h") and here.get("feed_forward_length")
        return Layer("no cache of its own" if is_mlp or architecture == "llama" else "recurrent")
    if number >= count - _count(own, "attention.shared_kv_layers"):
        return Layer("no cache of its own")
    heads = size(here, "attention.head_count_kv", "attention.head_count")
    window = _window(architecture, own, number, count)
    usual = size(own, "embedding_length") // size(here, "attention.head_count")
    keys, values = (
        size(own, *([f"{key}_swa"] if window else []), key, default=usual)
        for key in ("attention.key_length", "attention.value_length")
    )
    if own.get("attention.key_length_mla"):
        return Layer("latent attention", heads * keys, cells)
    if window:
        # A batch of new tokens has to fit in beside the window.
        return Layer("sliding window", heads * (keys + values), _padded(min(cells, window + _BATCH)))
    return Layer("full attention", heads * (keys + values), cells)


def _window(architecture: str, own: Mapping[str, Any], number: int, count: int) -> int | None:
    if architecture not in _PERIODS or own.get(_WINDOW) == 0 or (architecture == "exaone4" and count != 64):
        return None
    pattern = own.get(_PATTERN)
    if architecture == "gemma4":
        if not isinstance(pattern, list) or len(pattern) < count:
            raise UnknownCacheError("it does not say which layers have a window")
        slides = pattern[number]
    else:
        # The others read only a number there, and pass over a list.
        slides = (number + 1) % size({} if isinstance(pattern, list) else own, _PATTERN, default=_PERIODS[architecture])
    if not slides:
        return None
    if architecture == "llama4":
        return 8192
    return size(own, _WINDOW, default=4096) if _WINDOW in own or architecture in ("gemma2", "exaone4") else None


def _count(own: Mapping[str, Any], key: str) -> int:
    return size(own, key) if own.get(key) else 0


def _padded(tokens: int) -> int:
    return -(-tokens // _PADDING) * _PADDING
