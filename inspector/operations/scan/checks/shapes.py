"""Shapes that contradict the config."""

import re
from collections.abc import Iterator

from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.models import anatomy
from inspector.operations.scan.evidence import Evidence

CONFIG_MISMATCH = Rule(
    "config-mismatch",
    "warning",
    "loading",
    "A shape or a number of layers that contradicts the config.",
    "The config probably belongs to another model.",
    "Loading will fail: check that the config belongs to these weights.",
)

_STANDARD = (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen2_moe",
    "qwen3_moe",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gemma3",
)
_AXES = {
    r"(self_attn\.q_proj|attn_q)": ("queries", "hidden"),
    r"(self_attn\.[kv]_proj|attn_[kv])": ("keys", "hidden"),
    r"(self_attn\.o_proj|attn_output)": ("hidden", "queries"),
    r"(mlp\.(gate|up)_proj|ffn_(gate|up))": ("inner", "hidden"),
    r"(mlp\.down_proj|ffn_down)": ("hidden", "inner"),
    r"((input|post_attention)_layernorm|attn_norm|ffn_norm)": ("hidden",),
}


def against_config(evidence: Evidence) -> Iterator[Finding]:
    config = evidence.text_config
    hidden, heads = anatomy.number(config, "hidden_size"), anatomy.number(config, "num_attention_heads")
    sizes = {"hidden": hidden, "vocabulary": anatomy.number(config, "vocab_size")}
    sizes["embedding"] = None if {"embedding_size", "word_embed_proj_dim"} & config.keys() else hidden
    patterns: dict[re.Pattern[str], tuple[str, ...]] = {
        names.EMBEDDING: ("vocabulary", "embedding"),
        names.HEAD: ("vocabulary", "embedding"),
    }
    if hidden and heads and config.get("model_type") in _STANDARD:
        width = anatomy.number(config, "head_dim") or hidden // heads
        sizes |= {"queries": heads * width, "inner": anatomy.number(config, "intermediate_size")}
        sizes["keys"] = (anatomy.number(config, "num_key_value_heads") or heads) * width
        patterns |= {
            re.compile(rf"^(model\.layers|layers|blk)\.\d+\.{role}\.weight$"): axes for role, axes in _AXES.items()
        }
    for name, info in evidence.tensors.items() if hidden else ():
        axes = next((axes for pattern, axes in patterns.items() if pattern.search(name)), None)
        if not axes or not info.numel or name in evidence.as_stored or not anatomy.is_float(info):
            continue
        expected = [sizes[axis] or length for axis, length in zip(axes, (*info.shape, 0, 0), strict=False)]
        if list(info.shape) != expected:
            message = f"{name} has shape {words.shape(info.shape)}, but the config implies {words.shape(expected)}."
            yield CONFIG_MISMATCH.found(message, name)
