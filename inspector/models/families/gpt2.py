"""GPT-2, whose Conv1D matrices are stored [in, out]."""

from inspector.models.family import Family, Role

_ROLES = (
    Role("transformer.h.*.ln_1", "blk.*.attn_norm"),
    Role("transformer.h.*.ln_2", "blk.*.ffn_norm"),
    Role("transformer.h.*.attn.c_attn", "blk.*.attn_qkv", transposed=True),
    Role("transformer.h.*.attn.c_proj", "blk.*.attn_output", transposed=True),
    Role("transformer.h.*.mlp.c_fc", "blk.*.ffn_up", transposed=True),
    Role("transformer.h.*.mlp.c_proj", "blk.*.ffn_down", transposed=True),
)
_SETTINGS = {"n_layer": "num_hidden_layers", "n_embd": "hidden_size", "n_head": "num_attention_heads"}
FAMILY = Family("gpt2", ("gpt2",), _ROLES, _SETTINGS)
