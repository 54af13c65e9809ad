"""A config.json or params.json as flat settings under transformers' usual keys, without what changes nothing."""

import re
from collections.abc import Mapping
from typing import Any

from inspector.models import rope
from inspector.models.text.token_lists import items

_NOISE = re.compile(
    r"^_|version$|dtype|dropout|drop$|drop_(path|prob|rate)|initiali[sz]|^init_|_init$|implementation|^output_"
    r"|^return_|quantization|^compression_config$|^use_cache$|^architectures$|^auto_map$|^custom_pipelines$"
    r"|js_config$|^unsloth|name_or_path$|^model_name$|^label2id$|^num_labels$|^problem_type$|^torchscript$|loss"
    r"|jitter|checkpointing|^task_specific_params$|^finetuning_task$|^tokenizer_class$|^pretraining_tp$|flash"
    r"|^chunk_size_feed_forward$|^mask_(time|feature)_|^apply_spec_augment$|^use_bfloat16$|^summary_"
    r"|^reorder_and_upcast_attn$|^is_encoder_decoder$|^processor_class$|^(image_processor|feature_extractor)_type$"
)
_SPELLINGS = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "n_inner": "intermediate_size",
    "num_experts": "num_local_experts",
    "n_routed_experts": "num_local_experts",
    "hidden_activation": "hidden_act",
}
_ACTIVATIONS = {"swish": "silu", "gelu_python": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gelu_pytorch_tanh")
_PARAMS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "head_dim": "head_dim",
    "rope_theta": "rope_theta",
    "sliding_window": "sliding_window",
}
_YARN_PARAMS = {
    "factor": "factor",
    "beta": "beta_fast",
    "alpha": "beta_slow",
    rope.ORIGINAL_LENGTH: rope.ORIGINAL_LENGTH,
}


def without_noise(config: Mapping[str, Any]) -> dict[str, Any]:
    """Versions, paths, types of storage, and what only training reads."""

    def counts(key: str) -> bool:
        if key == "router_jitter_noise":
            return config.get("model_type") == "phimoe"  # Its router reads that outside training too.
        is_a_size = key.startswith(("output_", "return_")) and not isinstance(config[key], bool | None)
        return is_a_size or not _NOISE.search(key)

    return {key: without_noise(each) if isinstance(each, dict) else each for key, each in config.items() if counts(key)}


def text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """That of the language model, where there are several towers."""
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(part := config.get(key), dict):
            return text_part(part)
    return config


def flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of other towers than that of text have their prefix, such as `vision_config.`."""
    found = without_noise(config)
    text = found.pop("text_config") if isinstance(found.get("text_config"), dict) else {}
    for own, usual in _SPELLINGS.items():
        if (value := found.pop(own, None)) is not None and found.get(usual) is None:
            found[usual] = value
    if rotary := rope.settings(found):
        found.pop(rope.ORIGINAL_LENGTH, None)
    found = {key: value for key, value in found.items() if key not in rope.CONFIG_KEYS or (value and not rotary)}
    found |= rotary
    _derive_heads(found)
    _derive_window(found)
    _name_labels(found)
    if "use_bidirectional_attention" in found:
        found["use_bidirectional_attention"] = found["use_bidirectional_attention"] or False
    for key in ("hidden_act", "activation_function"):
        if isinstance(found.get(key), str):
            found[key] = _ACTIVATIONS.get(found[key], found[key])
    for key in [key for key, value in found.items() if isinstance(value, dict)]:
        found |= {f"{key}.{inner}": value for inner, value in flat(found.pop(key)).items()}
    return found | flat(text) if text else found


def _derive_heads(found: dict[str, Any]) -> None:
    heads, hidden = found.get("num_attention_heads"), found.get("hidden_size")
    if rope.is_positive(heads) and rope.is_positive(hidden):
        found["num_key_value_heads"] = found.get("num_key_value_heads") or heads
        found["head_dim"] = found.get("head_dim") or hidden // heads
    if found.get("model_type") == "gpt2" and rope.is_positive(hidden):
        found.setdefault("intermediate_size", 4 * hidden)


def _derive_window(found: dict[str, Any]) -> None:
    """A window counts only if a layer uses it, and a text can be longer."""
    kinds, window = items(found.get("layer_types")), found.get("sliding_window")
    length = found.get("max_position_embeddings")
    is_plain = all(kind in ("full_attention", "sliding_attention") for kind in kinds)
    is_unused = found.get("use_sliding_window") is False or (kinds and all(kind == "full_attention" for kind in kinds))
    is_too_wide = rope.is_positive(window) and rope.is_positive(length) and window >= length
    if "sliding_window" in found and (not window or is_unused or is_too_wide):
        found["sliding_window"] = None
    # In some models the kind of a layer also decides how it rotates.
    rotates_by_kind = f"{rope.SLIDING}rope_theta" in found or found.get("model_type") == "cohere2"
    if not kinds or (is_plain and not found.get("sliding_window") and not rotates_by_kind):
        found.pop("layer_types", None)


def _name_labels(found: dict[str, Any]) -> None:
    labels = found.pop("id2label", None)
    if isinstance(labels, dict) and any(label != f"LABEL_{number}" for number, label in labels.items()):
        found["id2label"] = [labels[number] for number in sorted(labels, key=lambda each: (len(each), each))]


def from_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Meta's or Mistral's params.json as a config. What their code decides for itself is left out."""
    config = {usual: params[own] for own, usual in _PARAMS.items() if params.get(own) is not None}
    if "multiple_of" in params:
        config = {"rope_theta": 10_000.0, "rms_norm_eps": 1e-5} | config
    if params.get("use_scaled_rope"):
        config["rope_scaling"] = {"rope_type": "llama3"}
    if isinstance(yarn := params.get("yarn"), dict):
        config["rope_scaling"] = {"rope_type": "yarn"} | {usual: yarn.get(own) for own, usual in _YARN_PARAMS.items()}
    if isinstance(experts := params.get("moe"), dict):
        config |= {key: experts[key] for key in ("num_experts", "num_experts_per_tok") if key in experts}
    return config
