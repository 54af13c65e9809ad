"""GPT-2, whose Conv1D matrices are stored [in, out]."""

from inspector.models.blueprint import Blueprint, Config, Tensors
from inspector.models.family import Family, Role
from inspector.models.llama_cpp.gguf_needs import GgufNeeds

_ROLES = (
    Role("transformer.h.*.ln_1", "blk.*.attn_norm"),
    Role("transformer.h.*.ln_2", "blk.*.ffn_norm"),
    Role("transformer.h.*.attn.c_attn", "blk.*.attn_qkv", transposed=True),
    Role("transformer.h.*.attn.c_proj", "blk.*.attn_output", transposed=True),
    Role("transformer.h.*.mlp.c_fc", "blk.*.ffn_up", transposed=True),
    Role("transformer.h.*.mlp.c_proj", "blk.*.ffn_down", transposed=True),
)
_SETTINGS = {"n_layer": "num_hidden_layers", "n_embd": "hidden_size", "n_head": "num_attention_heads"}


def _tensors(config: Config) -> Tensors:
    hidden = config["n_embd"]
    inner = config["n_inner"] or 4 * hidden
    modules = {
        "ln_1": (hidden,),
        "ln_2": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
    }
    modules |= {"mlp.c_fc": (hidden, inner), "mlp.c_proj": (inner, hidden)}
    layers = {f"h.{layer}.{name}": shape for layer in range(config["n_layer"]) for name, shape in modules.items()}
    yield from (("wte.weight", (config["vocab_size"], hidden)), ("wpe.weight", (config["n_positions"], hidden)))
    for name, shape in (layers | {"ln_f": (hidden,)}).items():
        yield from ((f"{name}.weight", shape), (f"{name}.bias", shape[-1:]))


_BLUEPRINT = Blueprint(
    ("GPT2Model", "GPT2LMHeadModel"),
    "transformer.",
    _tensors,
    ("vocab_size", "n_embd", "n_layer", "n_head", "n_positions", "n_inner"),
    {"n_inner": None, "tie_word_embeddings": True},
)
_GGUF_NEEDS = GgufNeeds(
    "token_embd position_embd output_norm output_norm.bias output? attn_norm attn_norm.bias attn_qkv attn_qkv.bias "
    "attn_output attn_output.bias ffn_norm ffn_norm.bias ffn_up ffn_up.bias ffn_down ffn_down.bias",
    ("attention.layer_norm_epsilon",),
    heads_fill_hidden=True,
    rotates_whole_heads=False,
)
FAMILY = Family("gpt2", ("gpt2",), _ROLES, _SETTINGS, blueprints={"gpt2": _BLUEPRINT}, gguf_needs=_GGUF_NEEDS)
