"""Llama, and the families that differ from it only in their names and a switch or two."""

from inspector.models.families import decoders
from inspector.models.family import Family, Role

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
FAMILIES = (
    Family(
        "llama",
        ("llama", "mistral"),
        _LLAMA,
        permutes_qk=True,
        blueprints={"llama": decoders.LLAMA, "mistral": decoders.MISTRAL},
    ),
    Family("llama", ("mixtral",), (*_BASE, _MLP_NORM), permutes_qk=True, blueprints={"mixtral": decoders.MIXTRAL}),
    *(Family(name, (name,), permutes_qk=True) for name in ("mistral3", "granite", "granitemoe", "smollm3")),
    *(Family(name, (name,), permutes_qk=True) for name in ("arcee", "olmo", "deepseek")),
    Family("qwen2", ("qwen2",), _LLAMA, blueprints={"qwen2": decoders.QWEN2}),
    Family("qwen3", ("qwen3",), _LLAMA, blueprints={"qwen3": decoders.QWEN3}),
    Family("qwen2moe", ("qwen2_moe",), _LLAMA),
    Family("qwen3moe", ("qwen3_moe",), _LLAMA, blueprints={"qwen3_moe": decoders.QWEN3_MOE}),
    *(Family(name, (name,)) for name in ("phi3", "olmo2", "olmoe", "bert", "ernie4_5", "exaone4", "seed_oss")),
    *(Family(name, (name,)) for name in ("stablelm", "starcoder2")),
    Family("command-r", ("cohere",)),
    Family("phi2", ("phi",)),
    Family("gemma", ("gemma",), _LLAMA, norms_less_one=True, blueprints={"gemma": decoders.GEMMA}),
    Family("gemma2", ("gemma2",), _GEMMA2, norms_less_one=True, blueprints={"gemma2": decoders.GEMMA2}),
    Family(
        "gemma3", ("gemma3_text", "gemma3"), _GEMMA2, norms_less_one=True, blueprints={"gemma3_text": decoders.GEMMA3}
    ),
    Family("nemotron", ("nemotron",), norms_less_one=True),
    Family(None, ("*gemma*", "*nemotron*", "qwen3_next*", "qwen3_5*"), norms_less_one=True),
    Family(None, ("deepseek_v3",), blueprints={"deepseek_v3": decoders.DEEPSEEK_V3}),
    Family(None, ("gpt_oss*",), experts_transposed=True, gate_up_interleaved=True),
    Family(None, ("llama4*",), experts_transposed=True),
)
