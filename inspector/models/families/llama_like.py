"""Llama, and the families that differ from it only in their names and a switch or two."""

from inspector.models.families import decoders, in_llama_cpp, towers
from inspector.models.family import Family, Role
from inspector.models.llama_cpp.transforms import Pick, Sizes, Tokens, Transform, divided

_BASE = (
    Role("model.embed_tokens", "token_embd", ("vocab_size", "hidden_size")),
    Role("lm_head", "output", ("vocab_size", "hidden_size")),
    Role("model.layers.*.input_layernorm", "blk.*.attn_norm", ("hidden_size",)),
    Role("model.layers.*.self_attn.q_proj", "blk.*.attn_q", ("queries", "hidden_size")),
    Role("model.layers.*.self_attn.k_proj", "blk.*.attn_k", ("keys", "hidden_size")),
    Role("model.layers.*.self_attn.v_proj", "blk.*.attn_v", ("keys", "hidden_size")),
    Role("model.layers.*.self_attn.o_proj", "blk.*.attn_output", ("hidden_size", "queries")),
)
_MLP = (
    Role("model.layers.*.mlp.gate_proj", "blk.*.ffn_gate", ("intermediate_size", "hidden_size")),
    Role("model.layers.*.mlp.up_proj", "blk.*.ffn_up", ("intermediate_size", "hidden_size")),
    Role("model.layers.*.mlp.down_proj", "blk.*.ffn_down", ("hidden_size", "intermediate_size")),
)
_MLP_NORM = Role("model.layers.*.post_attention_layernorm", "blk.*.ffn_norm", ("hidden_size",))
_LLAMA = (*_BASE, _MLP_NORM, *_MLP)
_GEMMA2 = (
    *_BASE,
    Role("model.layers.*.post_attention_layernorm", "blk.*.post_attention_norm", ("hidden_size",)),
    Role("model.layers.*.pre_feedforward_layernorm", "blk.*.ffn_norm", ("hidden_size",)),
    *_MLP,
)
_RERANKER = tuple(
    Transform("a reranker's rows for yes and no", rf"^{table}\.", (Tokens(("yes", "no")),), "cls.output.", kept)
    for table, kept in (("output", False), ("token_embd", True))
)


def _pairs_apart(length: int, sizes: Sizes) -> list[range]:
    """In each head, the first of every rotated pair, then the second, then the rest."""
    width, rotated = (
        sizes.get("head_dim") or divided(sizes["hidden_size"], sizes["num_attention_heads"]),
        sizes["rotary_dim"],
    )
    starts = range(0, divided(length, width) * width, width)
    spans = ((0, rotated, 2), (1, rotated, 2), (rotated, width, 1))
    return [range(first + start, first + stop, step) for first in starts for start, stop, step in spans if start < stop]


_ROTATED_APART = Transform("rotated pairs of Q and K parted", r"\.attn_[qk]\.", (Pick(_pairs_apart),))

FAMILIES = (
    Family(
        "llama",
        ("llama", "mistral"),
        _LLAMA,
        permutes_qk=True,
        blueprints={"llama": decoders.LLAMA, "mistral": decoders.MISTRAL},
        gguf_needs=in_llama_cpp.LLAMA,
    ),
    Family("llama", ("mixtral",), (*_BASE, _MLP_NORM), permutes_qk=True, blueprints={"mixtral": decoders.MIXTRAL}),
    Family(
        "mistral3", ("mistral3", "ministral3"), permutes_qk=True, gguf_needs=in_llama_cpp.MISTRAL3, tower=towers.PIXTRAL
    ),
    Family("smollm3", ("smollm3",), permutes_qk=True, gguf_needs=in_llama_cpp.SMOLLM3),
    Family("arcee", ("arcee",), permutes_qk=True, gguf_needs=in_llama_cpp.ARCEE),
    Family("olmo", ("olmo",), permutes_qk=True, gguf_needs=in_llama_cpp.OLMO),
    Family("deepseek", ("deepseek",), permutes_qk=True),
    Family("qwen2", ("qwen2",), _LLAMA, blueprints={"qwen2": decoders.QWEN2}, gguf_needs=in_llama_cpp.QWEN2),
    Family(
        "qwen3",
        ("qwen3",),
        _LLAMA,
        blueprints={"qwen3": decoders.QWEN3},
        gguf_needs=in_llama_cpp.QWEN3,
        transforms=_RERANKER,
    ),
    Family("qwen2moe", ("qwen2_moe",), _LLAMA, gguf_needs=in_llama_cpp.QWEN2_MOE),
    Family(
        "qwen3moe",
        ("qwen3_moe",),
        _LLAMA,
        blueprints={"qwen3_moe": decoders.QWEN3_MOE},
        gguf_needs=in_llama_cpp.QWEN3_MOE,
    ),
    Family("phi3", ("phi3",), gguf_needs=in_llama_cpp.PHI3),
    Family("olmo2", ("olmo2", "olmo3"), gguf_needs=in_llama_cpp.OLMO2),
    Family("olmoe", ("olmoe",), gguf_needs=in_llama_cpp.OLMOE),
    Family("ernie4_5", ("ernie4_5",), gguf_needs=in_llama_cpp.ERNIE4_5),
    Family("seed_oss", ("seed_oss",), gguf_needs=in_llama_cpp.SEED_OSS),
    Family("starcoder2", ("starcoder2",), gguf_needs=in_llama_cpp.STARCODER2),
    *(Family(name, (name,)) for name in ("exaone4", "stablelm")),
    Family("command-r", ("cohere",)),
    Family("cohere2", ("cohere2",)),
    Family("chatglm", ("glm",)),
    Family("glm4", ("glm4",)),
    Family("glm4", ("glm4v", "glm4v_text"), transforms=(_ROTATED_APART,)),
    Family("hunyuan-dense", ("hunyuan_v1_dense",)),
    Family("qwen2vl", ("qwen2_vl", "qwen2_vl_text"), tower=towers.QWEN2),
    Family("qwen2vl", ("qwen2_5_vl", "qwen2_5_vl_text"), tower=towers.QWEN2_5),
    Family("qwen3vl", ("qwen3_vl", "qwen3_vl_text"), transforms=_RERANKER, tower=towers.QWEN3),
    Family("phi2", ("phi",), gguf_needs=in_llama_cpp.PHI2),
    Family(
        "gemma",
        ("gemma",),
        _LLAMA,
        norms_less_one=True,
        blueprints={"gemma": decoders.GEMMA},
        gguf_needs=in_llama_cpp.GEMMA,
    ),
    Family(
        "gemma2",
        ("gemma2",),
        _GEMMA2,
        norms_less_one=True,
        blueprints={"gemma2": decoders.GEMMA2},
        gguf_needs=in_llama_cpp.GEMMA2,
    ),
    Family(
        "gemma3",
        ("gemma3_text", "gemma3"),
        _GEMMA2,
        norms_less_one=True,
        blueprints={"gemma3_text": decoders.GEMMA3},
        gguf_needs=in_llama_cpp.GEMMA3,
        tower=towers.GEMMA3,
    ),
    Family("gemma-embedding", ("gemma3_text",), norms_less_one=True),
    Family("nemotron", ("nemotron",), norms_less_one=True, gguf_needs=in_llama_cpp.NEMOTRON),
    # These wrap any language model, which is converted as its own family is.
    Family(None, ("llava",), tower=towers.PIXTRAL),
    Family(None, ("idefics3", "smolvlm"), tower=towers.IDEFICS3),
)
