"""The settings that only some architectures have: their keys in a GGUF and in a config, or what llama.cpp fixes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from inspector.models import rope
from inspector.models.llama_cpp import gguf_keys
from inspector.models.text.token_lists import items

_KEYS = {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    "attention.temperature_scale": "rope_scaling.llama_4_scaling_beta",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "interleave_moe_layer_step": "interleave_moe_layer_step moe_layer_interval",
    "full_attention_interval": "full_attention_interval",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel mamba_d_conv linear_conv_kernel_dim",
    "ssm.state_size": "state_size mamba_d_state ssm_state_size linear_key_head_dim",
    "ssm.group_count": "n_groups mamba_n_groups linear_num_key_heads",
    "decoder_start_token_id": "decoder_start_token_id",
}
"""Each is compared where both sides give it."""
_SWITCHES: Mapping[str, tuple[str, str, Any]] = {
    "gptneox": ("use_parallel_residual", "use_parallel_residual", None),
    "mpt": ("attention.max_alibi_bias", "attn_config.alibi_bias_max", 0),
    "modern-bert": ("attention.sliding_window_pattern", "global_attn_every_n_layers", 3),
}
"""The key in the GGUF, that in the config, and llama.cpp's default."""

_OF_GPT2 = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_FIXED: Mapping[str, Mapping[str, Any]] = {
    **{name: {"norm_topk_prob": False} for name in ("olmoe", "qwen2moe", "deepseek")},
    **{name: {"norm_topk_prob": True} for name in ("qwen3moe", "qwen3vlmoe", "qwen3next", "lfm2moe")},
    **dict.fromkeys(("gpt2", "starcoder"), _OF_GPT2),
    "bloom": {"apply_residual_connection_post_layernorm": False},
    "deepseek2": {"rope_interleave": True},
    "falcon": {"alibi": False},
    "gpt-oss": {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    "llama4": {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1},
    "t5": {"relative_attention_max_distance": 128},
    "t5encoder": {"relative_attention_max_distance": 128},
}
_ACTIVATIONS = {
    "gelu": "bert falcon gemma-embedding gemma4 gpt2 gptneox phi2 starcoder starcoder2",
    "relu2": "arcee nemotron",
    "silu": "chatglm cohere2 command-r deepseek deepseek2 dots1 ernie4_5 ernie4_5-moe exaone4 glm4 glm4moe "
    "granitehybrid hunyuan-dense hunyuan-moe jamba llama4 mamba mamba2 minimax-m2 mistral3 olmo2 phimoe qwen2vl "
    "qwen35 qwen35moe qwen3next qwen3vl qwen3vlmoe seed_oss stablelm",
}
_SOFTMAX, _SIGMOID = 1, 2
_GATES = {_SOFTMAX: "softmax", _SIGMOID: "sigmoid"}
_GATED_BY_SIGMOID = ("deepseek_v3", "dots1", "glm4_moe", "glm4_moe_lite", "lfm2_moe", "minimax_m2")
_ROPE_FREE_PERIOD = 4


@dataclass(frozen=True)
class Particular:
    """`key` is the GGUF's. Without one, no GGUF could give another value than that which is `used`."""

    name: str
    wanted: Any
    used: Any
    key: str | None = None


def listed(metadata: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[Particular]:
    """`config` is flat, as `config_settings` makes it."""
    architecture = str(metadata.get("general.architecture"))
    own = gguf_keys.own_keys(metadata, architecture)
    for key, spellings in _KEYS.items():
        name = next((each for each in spellings.split() if type(config.get(each)) in (int, float)), None)
        if name and key in own:
            yield Particular(name, config[name], own[key], key)
    if architecture in _SWITCHES:
        key, name, default = _SWITCHES[architecture]
        if name in config and config.get("attn_config.alibi") is not False:
            yield Particular(name, config[name], own.get(key, default), key)
    yield from _implied(architecture, own, config)
    for name, used in _FIXED.get(architecture, {}).items():
        if config.get(name) is not None:
            yield Particular(name, config[name], used)
    if architecture in ("smollm3", "llama4") and (rotates := items(config.get("no_rope_layers"))):
        # Despite its name, a 1 is a layer with RoPE. A Llama 4 without a window has it in every layer.
        everywhere = own.get("attention.sliding_window") == 0
        used = [int(everywhere or (layer + 1) % _ROPE_FREE_PERIOD > 0) for layer in range(len(rotates))]
        yield Particular("no_rope_layers", rotates, used)


def activation(architecture: str) -> str | None:
    """Where it is fixed. `gelu` stands for each of its approximations."""
    return next((name for name, users in _ACTIVATIONS.items() if architecture in users.split()), None)


def _implied(architecture: str, own: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[Particular]:
    """Those that a config has in another form, or leaves to its model's code."""
    model_type = config.get("model_type")
    gate = "sigmoid" if model_type in _GATED_BY_SIGMOID else config.get("scoring_func")
    if gate in _GATES.values() and type(used := own.get("expert_gating_func", _usual_gate(architecture, own))) is int:
        yield Particular("scoring_func", gate, _GATES.get(used, used), "expert_gating_func")
    if model_type in ("mamba", "falcon_mamba"):
        key = "ssm.dt_b_c_rms"
        yield Particular("The norm of dt, B and C", model_type == "falcon_mamba", own.get(key, False), key)
    if architecture == "granitehybrid" and model_type == "granitemoehybrid" and "position_embedding_type" in config:
        key = "rope.scaling.finetuned"
        yield Particular("The use of RoPE", config["position_embedding_type"] == "rope", own.get(key, True), key)
    if isinstance(labels := own.get("classifier.output_labels"), list) and "id2label" in config:
        yield Particular("id2label", config["id2label"], labels, "classifier.output_labels")
    width = own.get("attention.key_length")
    if rope.is_positive(width) and width == config.get("head_dim") and not {"v_head_dim", "kv_lora_rank"} & {*config}:
        key = "attention.value_length"
        yield Particular("The width of a head's values", width, own.get(key, width), key)


def _usual_gate(architecture: str, own: Mapping[str, Any]) -> int | None:
    if architecture == "glm4moe":
        return _SIGMOID
    # llama.cpp knows GLM-4.7-Flash by its number of layers.
    return _SOFTMAX if architecture == "deepseek2" and own.get("block_count") not in (47, 48) else None
