"""What transformers makes of the commonest configs, known without the seconds that importing it takes.

Each table has every key that the model reads. The tests hold them against transformers.
"""

from collections.abc import Mapping
from typing import Any

from inspector.models.text.token_lists import member

_MOST_LAYERS = 2048
_SHARED: dict[str, Any] = {"model_type": None, "sliding_window": None, "layer_types": None, "is_causal": True}
_SHARED |= {"id2label": None, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def _decoder(sizes: tuple[int, ...], shared_heads: int | None, positions: int, **own: Any) -> dict[str, Any]:
    usual = {"num_key_value_heads": shared_heads, "max_position_embeddings": positions, "head_dim": None}
    rope = {"rope_theta": 10_000.0, "rope_scaling": None, "rope_parameters": None}
    rope |= {"partial_rotary_factor": None, "original_max_position_embeddings": None}
    switches = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False}
    return _SHARED | dict(zip(_SIZES, sizes, strict=True)) | usual | rope | switches | own


_LLAMA: dict[str, Any] = {"hidden_act": "silu", "bos_token_id": 1, "eos_token_id": 2}
_QWEN: dict[str, Any] = {"hidden_act": "silu", "use_sliding_window": False, "sliding_window": 4096}
_QWEN |= {"max_window_layers": 28}
_GEMMA: dict[str, Any] = {"head_dim": 256, "tie_word_embeddings": True, "attention_bias": False}
_GEMMA |= {"use_bidirectional_attention": False, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
_GEMMA2 = _GEMMA | {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096}
_BERT = _SHARED | dict(zip(_SIZES, (30522, 768, 3072, 12, 12), strict=True))
_BERT |= {"hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12}
_BERT |= {"pad_token_id": 0, "is_decoder": False, "add_cross_attention": False, "tie_word_embeddings": True}
_GPT2 = _SHARED | {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
_GPT2 |= {"n_inner": None, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
_GPT2 |= {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
_GPT2 |= {"bos_token_id": 50256, "eos_token_id": 50256}
_GPT2 |= dict.fromkeys(("hidden_size", "max_position_embeddings", "num_attention_heads", "num_hidden_layers"))

DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "llama": _decoder((32000, 4096, 11008, 32, 32), None, 2048, **_LLAMA, attention_bias=False, mlp_bias=False),
    "mistral": _decoder((32000, 4096, 14336, 32, 32), 8, 131072, **_LLAMA, sliding_window=4096),
    "mixtral": _decoder((32000, 4096, 14336, 32, 32), 8, 131072, **_LLAMA, rms_norm_eps=1e-5, rope_theta=1e6)
    | {"num_experts_per_tok": 2, "num_local_experts": 8, "num_experts": None},
    "qwen2": _decoder((151936, 4096, 22016, 32, 32), 32, 32768, **_QWEN),
    "qwen3": _decoder((151936, 4096, 22016, 32, 32), 32, 32768, **_QWEN, head_dim=128, attention_bias=False),
    "phi3": _decoder((32064, 3072, 8192, 32, 32), None, 4096, **_LLAMA, rms_norm_eps=1e-5)
    | {"original_max_position_embeddings": 4096, "eos_token_id": 32000, "pad_token_id": 32000},
    "gemma": _decoder((256000, 3072, 24576, 28, 16), 16, 8192, **_GEMMA, hidden_act="gelu_pytorch_tanh"),
    "gemma2": _decoder((256000, 2304, 9216, 26, 8), 4, 8192, **_GEMMA2)
    | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
    "gemma3_text": _decoder((262208, 2304, 9216, 26, 8), 4, 131072, **_GEMMA2, rope_theta=1e6)
    | {"final_logit_softcapping": None, "attn_logit_softcapping": None}
    | {"rope_local_base_freq": 10_000.0, "sliding_window_pattern": 6},
    "gpt2": _GPT2,
    "bert": _BERT,
    "roberta": _BERT | {"vocab_size": 50265, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2},
}


def completed(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """With its defaults, and without the keys that its model never reads. None if only transformers can tell."""
    model_type = str(config.get("model_type"))
    if model_type not in DEFAULTS or member(config.get("auto_map"), "AutoConfig") or config.get("per_layer_config"):
        return None
    full = {key: config.get(key, default) for key, default in DEFAULTS[model_type].items()}
    layers = full["num_hidden_layers"] or full.get("n_layer")
    if type(layers) is not int or layers > _MOST_LAYERS or full.get("use_bidirectional_attention"):
        return None
    if full.pop("use_sliding_window", True) is False:
        full["sliding_window"] = None
    first, period = full.pop("max_window_layers", None), full.pop("sliding_window_pattern", None)
    if model_type == "gemma2":
        period = 2
    if not full["layer_types"] and type(first) is int:
        full["layer_types"] = layer_types([layer >= first for layer in range(layers)])
    if not full["layer_types"] and type(period) is int and period > 0:
        full["layer_types"] = alternating(layers, period)
    if model_type == "gemma" and full["hidden_act"] == "gelu":
        full["hidden_act"] = "gelu_pytorch_tanh"
    return full


def layer_types(slides: list[Any]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in slides]


def alternating(layers: int, period: int) -> list[str]:
    """The last layer of each period sees everything."""
    return layer_types([(layer + 1) % period for layer in range(min(layers, _MOST_LAYERS))])
