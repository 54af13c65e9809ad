"""The KV cache that transformers keeps for a config. Only model types whose real cache was measured are listed."""

from collections.abc import Mapping
from typing import Any

from inspector.models import config_defaults, config_settings
from inspector.models.kv_cache.layers import Layer, UnknownCacheError, depth, size

_UNIFORM = """
    apertus arcee aria_text biogpt bitnet bloom codegen cohere ctrl diffllama doge ernie4_5 ernie4_5_moe falcon
    falcon_h1 flex_olmo gemma glm glm4 glm4_moe glm4v_text gpt2 gpt_bigcode gpt_neox gptj granite granitemoe
    granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe internlm3 jais2 llama minimax_m2 ministral3 mistral mixtral
    mpt nanochat nemotron olmo olmo2 olmoe opt persimmon phi phi3 phi4_multimodal phimoe qwen3_moe qwen3_vl_moe_text
    qwen3_vl_text seed_oss solar_open stablelm starcoder2 xglm
"""
_LATENT = "deepseek_v2 deepseek_v3 glm4_moe_lite kimi_linear minicpm3"
_LAYERED = """
    afmoe cohere2 cwm dots1 exaone4 exaone_moe gemma2 gemma3_text gemma3n_text gemma4_text gpt_oss granitemoehybrid
    jamba kimi_linear lfm2 lfm2_moe llama4_text nemotron_h olmo3 olmo_hybrid qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe
    qwen2_vl qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_next smollm3 vaultgemma
"""
_RECURRENT = ("mamba", "mamba2", "falcon_mamba", "rwkv")
_ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "nomic_bert", "mpnet", "vit", "dinov2")
_PERIODS = {"cohere2": 4, "gpt_oss": 2, "olmo3": 4, "vaultgemma": 2}
_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def known_types() -> set[str]:
    """Those with attention."""
    return {*_UNIFORM.split(), *_LATENT.split(), *_LAYERED.split()}


def text_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config of several towers often leaves out what is at its default."""
    text = config_settings.text_part(config)
    return {**text, **(config_defaults.completed(text) or {})}


def layers(config: Mapping[str, Any], context: int) -> list[Layer]:
    text = text_settings(config)
    model_type = text.get("model_type")
    if not isinstance(model_type, str):
        raise UnknownCacheError("it has no config.json with a model_type")
    if config.get("is_encoder_decoder") or text.get("add_cross_attention"):
        raise UnknownCacheError("an encoder-decoder's cache depends on the lengths of both its input and its output")
    if model_type in _ENCODERS and not text.get("is_decoder"):
        return []
    if text.get("use_bidirectional_attention") in (True, "all"):
        raise UnknownCacheError("it attends both ways, so whether it keeps one depends on how it is called")
    if model_type in _RECURRENT:
        return [Layer("recurrent")] * depth(text, *_LAYERS)
    if model_type not in known_types():
        raise UnknownCacheError(f"transformers' cache for `{model_type[:40]}` is not known here")
    kinds = _kinds(model_type, text)
    shared = size(text, "num_kv_shared_layers") if text.get("num_kv_shared_layers") else 0
    return [
        _layer(model_type, _of_layer(text, number, kind), kind, context)
        if number < len(kinds) - shared
        else Layer("no cache of its own")
        for number, kind in enumerate(kinds)
    ]


def _kinds(model_type: str, text: Mapping[str, Any]) -> list[str]:
    """Older configs have no `layer_types`, and each family has its own way to say the same."""
    listed = text.get("layer_types") or text.get("layers_block_type")
    if not listed and isinstance(letters := text.get("hybrid_override_pattern"), str):
        listed = [_NEMOTRON_LETTERS.get(letter, letter) for letter in letters]
    if isinstance(listed, list):
        count = depth({"num_hidden_layers": len(listed), **text}, *_LAYERS)
        if len(listed) != count:
            raise UnknownCacheError(f"its config lists the types of {len(listed):,} layers, and has {count}")
        return list(map(str, listed))
    numbers = range(depth(text, *_LAYERS))
    if model_type == "jamba":
        period, offset = size(text, "attn_layer_period"), text.get("attn_layer_offset", 4)
        return ["attention" if number % period == offset else "mamba" for number in numbers]
    if model_type.startswith(("qwen3_next", "qwen3_5")):
        period = size(text, "full_attention_interval", default=4)
        return ["linear_attention" if (number + 1) % period else "attention" for number in numbers]
    if model_type == "lfm2" and isinstance(full := text.get("full_attn_idxs"), list):
        return ["attention" if number in full else "conv" for number in numbers]
    if model_type == "llama4_text" and "attention_chunk_size" in text:
        rotates = text.get("no_rope_layers") or [(number + 1) % 4 for number in numbers]
        if isinstance(rotates, list) and len(rotates) == len(numbers):
            return ["chunked_attention" if each else "attention" for each in rotates]
    if model_type in _PERIODS:
        period = size(text, "sliding_window_pattern", default=_PERIODS[model_type])
        return config_defaults.alternating(len(numbers), period)
    if text.get("use_sliding_window") is False or (model_type == "exaone4" and text.get("sliding_window", 1) is None):
        return ["attention"] * len(numbers)
    if model_type in _LAYERED.split():
        raise UnknownCacheError("its config has no layer_types")
    return ["sliding_attention" if text.get("sliding_window") else "attention"] * len(numbers)


def _of_layer(text: Mapping[str, Any], number: int, kind: str) -> Mapping[str, Any]:
    if isinstance(special := text.get("per_layer_config"), dict):
        own = (each for key, each in special.items() if str(key).lstrip("0") == str(number).lstrip("0"))
        return {**text, **next((each for each in own if isinstance(each, dict)), {})}
    if text["model_type"] == "gemma4_text" and kind == "full_attention":
        heads = text.get("attention_k_eq_v") and text.get("num_global_key_value_heads")
        wider = {"head_dim": size(text, "global_head_dim", default=512)}
        return {**text, **wider, **({"num_key_value_heads": heads} if heads else {})}
    return text


def _layer(model_type: str, text: Mapping[str, Any], kind: str, context: int) -> Layer:
    if kind in ("linear_attention", "mamba", "conv"):
        return Layer("recurrent")
    if kind in ("mlp", "moe"):
        return Layer("no cache of its own")
    if kind not in ("attention", "full_attention", *_WINDOWS):
        raise UnknownCacheError(f"the cache of a `{kind[:40]}` layer is not known here")
    if model_type in _LATENT.split():
        return Layer("latent attention", size(text, "kv_lora_rank") + size(text, "qk_rope_head_dim"), context)
    heads = size(text, "num_attention_heads", "n_head", "n_heads", "attention_heads")
    length = size(text, "head_dim", default=size(text, "hidden_size", "n_embd", "n_embed", "d_model") // heads)
    width = 2 * length * _shared_heads(model_type, text, heads)
    if kind in _WINDOWS:
        return Layer("sliding window", width, min(context, size(text, _WINDOWS[kind])))
    return Layer("full attention", width, context)


def _shared_heads(model_type: str, text: Mapping[str, Any], heads: int) -> int:
    if model_type == "falcon" and text.get("new_decoder_architecture"):
        return size(text, "num_kv_heads", default=heads)
    if model_type in ("falcon", "gpt_bigcode"):
        return 1 if text.get("multi_query", True) else heads
    return size(text, "num_key_value_heads", default=heads)
