"""The metadata of a GGUF as llama.cpp reads it: the keys, their types, and the sizes that follow from them."""

from collections.abc import Mapping
from typing import Any

from inspector.formats.gguf.fields import FoldedArray, Metadata
from inspector.models.llama_cpp.gguf_needs import GgufNeeds

MOST_LAYERS = 512
TOKENS, MERGES, TOKENIZER = "tokenizer.ggml.tokens", "tokenizer.ggml.merges", "tokenizer.ggml.model"
TOKEN_TYPE_COUNT = "tokenizer.ggml.token_type_count"
PER_LAYER = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")
"""Each is one number, or one for each layer."""
ROPE_SCALINGS = ("none", "linear", "yarn", "longrope")
TOKENIZERS = ("none", "no_vocab", "llama", "bert", "gpt2", "t5", "rwkv", "plamo2", "gemma4")
_PRE_TOKENIZERS = """
    a.x-4.0 afmoe bailingmoe bailingmoe2 bloom chameleon chatglm-bpe codeshell command-r dbrx deepseek-coder
    deepseek-llm deepseek-r1-qwen deepseek-v3 default exaone exaone-moe exaone4 f2llmv2 falcon falcon-h1 falcon3 gemma4
    gigachat glm4 gpt-2 gpt-4o gpt3-finnish granite-docling grok-2 hunyuan hunyuan-dense jais jais-2 jina-de jina-es
    jina-v1-en jina-v2-code jina-v2-de jina-v2-es jina-v5-nano joyai-llm kanana2 kimi-k2 kormo lfm2 llada-moe llama-bpe
    llama-v3 llama3 llama4 megrez mellum midm-2.0 minerva-7b minimax-m2 modern-bert mpt olmo phi-2 pixtral poro-chat
    qwen2 qwen35 refact roberta-bpe sarvam-moe seed-coder smaug-bpe smollm solar-open stablelm2 starcoder superbpe
    tekken tiny_aya trillion viking youtu
"""
PRE_TOKENIZERS = tuple(_PRE_TOKENIZERS.split())

_REQUIRED = ("context_length", "embedding_length", "block_count")
_OF_ANY_ARCHITECTURE = {
    **dict.fromkeys((*_REQUIRED, *PER_LAYER, "vocab_size", "pooling_type", "embedding_length_out"), "u32"),
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_group_count", "expert_group_used_count"), "u32"),
    **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), "u32"),
    **dict.fromkeys(("rope.freq_base", "rope.scaling.factor", "rope.scaling.attn_factor", "rope.scaling.alpha"), "f32"),
    **dict.fromkeys(("attention.causal", "rope.scaling.finetuned"), "bool"),
    "rope.scaling.original_context_length": "u32",
    "rope.scaling.type": "string",
}
_SPECIAL = ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "mask")
_GENERAL = {
    **dict.fromkeys(("general.name", TOKENIZER, "tokenizer.ggml.pre"), "string"),
    **dict.fromkeys(("general.file_type", "general.alignment", TOKEN_TYPE_COUNT), "u32"),
    **{f"tokenizer.ggml.{kind}_token_id": "u32" for kind in _SPECIAL},
    **{f"tokenizer.ggml.add_{what}": "bool" for what in ("bos_token", "eos_token", "sep_token", "space_prefix")},
    "tokenizer.ggml.remove_extra_whitespaces": "bool",
    TOKENS: "array of string",
    "split.count": "u16",
}


def required(architecture: str, needs: GgufNeeds | None) -> list[str]:
    own = (*needs.keys, "attention.head_count") if needs else ()
    return [f"{architecture}.{key}" for key in (*_REQUIRED, *own)]


def types(architecture: str, needs: GgufNeeds | None) -> dict[str, str]:
    """Of the keys that it reads. It converts nothing, not even from i32 to u32."""
    own = {**dict.fromkeys(needs.keys, "f32"), **needs.optional_keys} if needs else {}
    return _GENERAL | {f"{architecture}.{key}": kind for key, kind in (_OF_ANY_ARCHITECTURE | own).items()}


def length(value: object) -> int | None:
    """Of an array."""
    return value.length if isinstance(value, FoldedArray) else len(value) if isinstance(value, list) else None


def own_keys(metadata: Mapping[str, Any], architecture: str) -> dict[str, Any]:
    prefix = f"{architecture}."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def sizes(metadata: Metadata, architecture: str, needs: GgufNeeds) -> dict[str, int]:
    """The length of each axis, with llama.cpp's defaults. The keys must have their types."""
    own = own_keys(metadata, architecture)

    def number(key: str, default: int = 0) -> int:
        value = own.get(key, default)
        listed = value.first if isinstance(value, FoldedArray) else value if isinstance(value, list) else [value]
        return int(listed[0]) if listed else default

    hidden, inner, heads = number("embedding_length"), number("feed_forward_length"), number("attention.head_count")
    shared_heads, usual_head = number("attention.head_count_kv", heads), hidden // max(heads, 1)
    head, value_head = number("attention.key_length", usual_head), number("attention.value_length", usual_head)
    queries = hidden if needs.heads_fill_hidden else heads * head
    expert_inner, shared_inner = inner, 0 if needs.shared else inner
    if "expert_feed_forward_length" in needs.optional_keys:
        expert_inner = number("expert_feed_forward_length") or inner // max(number("expert_used_count"), 1)
    if "expert_shared_feed_forward_length" in needs.optional_keys:
        shared_inner = number("expert_shared_feed_forward_length") or shared_inner
    return {
        "layers": number("block_count"),
        "positions": number("context_length"),
        "vocabulary": length(metadata.get(TOKENS)) or number("vocab_size"),
        "hidden": hidden,
        "inner": inner,
        "twice_inner": 2 * inner,
        "heads": heads,
        "head": head,
        "rotated": number("rope.dimension_count", head),
        "rotations": number("rope.dimension_count", head) // 2,
        "queries": queries,
        "keys": shared_heads * head,
        "values": shared_heads * value_head,
        "fused": queries + shared_heads * (head + value_head),
        "experts": number("expert_count"),
        "expert_inner": expert_inner,
        "shared_inner": shared_inner,
        "token_types": metadata.get(TOKEN_TYPE_COUNT, 0),
        "labels": length(own.get("classifier.output_labels")) or 1,
    }
