"""The settings that llama.cpp runs a GGUF with, its defaults included, under transformers' keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from inspector.models import config_defaults, rope
from inspector.models.llama_cpp import gguf_keys, gguf_particulars

_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "clip_qkv": "attention.clamp_kqv",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logit_scale": "logit_scale",
    "is_causal": "attention.causal",
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "rotated_dimensions": "rope.dimension_count",
    f"{rope.SLIDING}rope_theta": "rope.freq_base_swa",
    "rope_scaling.mrope_section": "rope.dimension_sections",
}
_YARN_KEYS = {
    "factor": "rope.scaling.factor",
    rope.ORIGINAL_LENGTH: "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}
_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_TYPE, _OLD_FACTOR, _GAIN = "rope.scaling.type", "rope.scale_linear", "rope.scaling.attn_factor"
_PATTERN, _INNER, _AHEAD = "attention.sliding_window_pattern", "feed_forward_length", "nextn_predict_layers"
_INTERPRETED = {*_KEYS.values(), *_ROPE_KEYS.values(), *_YARN_KEYS.values()}
_INTERPRETED |= {_RMS_EPSILON, _EPSILON, _TYPE, _OLD_FACTOR, _GAIN, _PATTERN, "vocab_size"}

_GRANITE = {"attention_multiplier": None, "embedding_multiplier": 1.0, "residual_multiplier": 1.0}
_ROUTED = {"routed_scaling_factor": 1.0, "norm_topk_prob": False, "n_group": 1, "topk_group": 1}
_LOCAL_BASE = {f"{rope.SLIDING}rope_theta": 10_000.0}
_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "gemma2": {"sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3": {"final_logit_softcapping": None} | _LOCAL_BASE,
    "gemma3n": _LOCAL_BASE,
    "olmo": {"clip_qkv": None},
    "command-r": {"logit_scale": 1.0},
    "bert": {"is_causal": True},
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _GRANITE),
    **dict.fromkeys(("deepseek2", "glm4moe", "dots1", "bailingmoe2"), _ROUTED),
}
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "exaone4": 4}
"""One layer in so many sees everything, unless the file has a pattern of its own."""
_PLAIN = (
    "llama",
    "qwen2",
    "qwen3",
    "qwen2moe",
    "qwen3moe",
    "phi3",
    "granite",
    "granitemoe",
    "olmo",
    "olmoe",
    "smollm3",
)
"""They use SiLU, and ignore a window or a soft cap."""
_WITH_LAYER_NORM = (
    *("bert", "nomic-bert", "modern-bert", "bloom", "cohere2", "command-r", "falcon", "gpt2", "gptneox", "mpt"),
    *("nemotron", "olmo", "phi2", "stablelm", "starcoder", "starcoder2"),
)
"""The converter may write an RMS epsilon for them too, which is not read."""
_LAYERS_AT_27B = {"gemma2": 46, "gemma3": 62}
_ONE_INNER_SIZE = (
    *("llama", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "gemma3", "bert", "arcee", "cohere2", "command-r"),
    *("deepseek2", "ernie4_5", "exaone4", "glm4", "glm4moe", "gptneox", "hunyuan-dense", "mistral3", "nemotron"),
    *("olmo", "olmo2", "qwen2vl", "qwen35", "qwen3vl", "seed_oss", "smollm3", "stablelm", "starcoder2"),
    *("chatglm", "gemma-embedding", "gpt2", "modern-bert", "phi2", "starcoder"),
)
_WITHOUT_ROPE = (
    *("bert", "jina-bert-v2", "gpt2", "starcoder", "bloom", "mpt", "refact", "jais", "t5", "t5encoder", "mamba"),
    *("mamba2", "jamba", "nemotron_h", "nemotron_h_moe", "rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7", "kimi-linear"),
)

Vector = Callable[[str], list[float] | None]
"""The values of a small tensor, or None if there is no such tensor."""


@dataclass(frozen=True)
class GgufSettings:
    """`defaulted` are the keys that the file does not give. No key of a GGUF could change those that are `built_in`.

    `others` have no meaning that is known here, and go by their own names.
    """

    architecture: str
    values: dict[str, Any]
    defaulted: frozenset[str]
    built_in: frozenset[str]
    others: dict[str, Any]

    @property
    def origins(self) -> dict[str, str]:
        """The key in the file for each of the `values` that has one."""
        keys = _KEYS | _ROPE_KEYS | {f"rope_scaling.{usual}": key for usual, key in _YARN_KEYS.items()}
        keys["norm_eps"] = _EPSILON if self.architecture in _WITH_LAYER_NORM else _RMS_EPSILON
        own = {usual: f"{self.architecture[:40]}.{key}" for usual, key in keys.items() if usual not in self.built_in}
        if self.architecture not in (*_WITH_LAYER_NORM, *_PLAIN):
            del own["norm_eps"]
        return own | {"rope_freqs": "rope_freqs.weight"}


def read(metadata: Mapping[str, Any], vector: Vector) -> GgufSettings:
    architecture = str(metadata.get("general.architecture"))
    own = gguf_keys.own_keys(metadata, architecture)
    given = _given(architecture, own)
    defaults = _defaults(architecture, given)
    if architecture not in _WITHOUT_ROPE:
        defaults |= {"rope_theta": 10_000.0, "rope_type": "default", "rope_freqs": None}
        defaults["rotated_dimensions"] = (defaults | given).get("head_dim")
        given |= {usual: own[key] for usual, key in _ROPE_KEYS.items() if key in own}
        given |= _scaling(architecture, own, vector)
    values = defaults | given
    values |= {key: None for key in ("sliding_window", "final_logit_softcapping", "clip_qkv") if values.get(key) == 0}
    built_in = {"query_pre_attn_scalar"}
    if architecture not in _WINDOW_PERIODS and "sliding_window" not in given:
        built_in.add("sliding_window")
    window, length = values["sliding_window"], values.get("max_position_embeddings")
    if rope.is_positive(window) and rope.is_positive(length) and window >= length:
        values["sliding_window"] = None
    if values["sliding_window"] and (kinds := _layer_types(architecture, own)):
        values["layer_types"] = kinds
        if _PATTERN not in own:
            built_in.add("layer_types")
    interpreted = {*_INTERPRETED, _INNER} if "intermediate_size" in given else _INTERPRETED
    others = {key: value for key, value in own.items() if key not in interpreted}
    return GgufSettings(architecture, values, frozenset(values.keys() - given.keys()), frozenset(built_in), others)


def _given(architecture: str, own: Mapping[str, Any]) -> dict[str, Any]:
    given = {usual: own[key] for usual, key in _KEYS.items() if key in own}
    if epsilons := [own[key] for key in (_RMS_EPSILON, _EPSILON) if key in own]:
        given["norm_eps"] = epsilons[-1] if architecture in _WITH_LAYER_NORM else epsilons[0]
    # A config does not count the layers that predict further ahead.
    if type(layers := given.get("num_hidden_layers")) is int and type(ahead := own.get(_AHEAD)) is int:
        given["num_hidden_layers"] = layers - ahead
    if architecture in _ONE_INNER_SIZE and _INNER in own:
        given["intermediate_size"] = own[_INNER]
    if architecture in _PLAIN:
        return {key: value for key, value in given.items() if not key.endswith(("window", "softcapping"))}
    return given


def _defaults(architecture: str, given: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"sliding_window": None, "norm_eps": None, **_DEFAULTS.get(architecture, {})}
    if given.get("num_local_experts"):
        defaults["num_experts_per_tok"] = 0
    if architecture in _PLAIN:
        defaults |= {"hidden_act": "silu", "is_causal": True}
    if architecture in ("gemma", "gemma2", "gemma3"):
        defaults |= {"hidden_act": "gelu_pytorch_tanh", "is_causal": True}
    if activation := gguf_particulars.activation(architecture):
        defaults["hidden_act"] = activation
    heads, hidden = given.get("num_attention_heads"), given.get("hidden_size")
    if rope.is_positive(heads) and rope.is_positive(hidden):
        defaults |= {"num_key_value_heads": heads, "head_dim": hidden // heads}
        if architecture in _LAYERS_AT_27B:
            is_27b = given.get("num_hidden_layers") == _LAYERS_AT_27B[architecture]
            defaults["query_pre_attn_scalar"] = hidden // heads if is_27b else given.get("head_dim", hidden // heads)
    return defaults


def _layer_types(architecture: str, own: Mapping[str, Any]) -> list[str] | None:
    pattern, layers = own.get(_PATTERN, _WINDOW_PERIODS.get(architecture)), own.get("block_count")
    if isinstance(pattern, list):
        return config_defaults.layer_types(pattern)
    is_periodic = architecture in _WINDOW_PERIODS and type(pattern) is int and pattern > 0
    return config_defaults.alternating(layers, pattern) if is_periodic and type(layers) is int else None


def _scaling(architecture: str, own: Mapping[str, Any], vector: Vector) -> dict[str, Any]:
    """A factor scales the positions under any type but `none`, and the tensors of factors count under any type."""
    kind, factor = own.get(_TYPE, "linear"), own.get(_YARN_KEYS["factor"], own.get(_OLD_FACTOR))
    original = own.get(_YARN_KEYS[rope.ORIGINAL_LENGTH], own.get("context_length"))
    gain = own[_GAIN] if rope.is_positive(own.get(_GAIN)) else 1.0
    scaling: dict[str, Any] = {} if gain == 1 else {"attention_factor": gain}
    found: dict[str, Any] = {}
    # Gemma 2's sliding layers take the factor even under `none`.
    if (kind != "none" or architecture == "gemma2") and rope.is_positive(factor) and factor != 1:
        found["rope_type"], scaling["factor"] = "yarn" if kind == "yarn" else "linear", factor
    if found.get("rope_type") == "yarn" and rope.is_positive(factor):
        scaling |= {"beta_fast": 32, "beta_slow": 1, "mscale_all_dim": 0, rope.ORIGINAL_LENGTH: original}
        written = {usual: own[key] for usual, key in _YARN_KEYS.items() if rope.is_positive(own.get(key))}
        if architecture in ("deepseek2", "mistral4") and "mscale_all_dim" in written:
            written["mscale_all_dim"] *= 10
        usual_gain = 1.0 if "mscale_all_dim" in written else rope.yarn_attention(factor)
        scaling |= written | {"attention_factor": gain * written.get("attention_factor", usual_gain)}
    long, short = vector("rope_factors_long.weight"), vector("rope_factors_short.weight")
    if long or short:
        found["rope_type"] = f"longrope and {found['rope_type']}" if found else "longrope"
        scaling |= {
            "long_factor": long,
            "short_factor": short,
            "attention_factor": gain,
            rope.ORIGINAL_LENGTH: original,
        }
    if (divisors := vector("rope_freqs.weight")) and set(divisors) != {1}:
        found["rope_freqs"] = divisors
    return found | {f"rope_scaling.{key}": value for key, value in scaling.items()}
