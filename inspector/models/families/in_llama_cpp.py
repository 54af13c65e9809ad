"""What llama.cpp needs of the Llama-like families. benchmarks/truth_gguf.py holds each record against the program."""

from dataclasses import replace

from inspector.models.llama_cpp.gguf_needs import GgufNeeds

_ATTENTION = "attn_q attn_k attn_v attn_output"
_BASE = f"token_embd output_norm attn_norm {_ATTENTION} ffn_norm"
_MLP = "ffn_gate ffn_up ffn_down"
_EXPERTS = "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps"
_SHARED = "ffn_gate_shexp ffn_up_shexp ffn_down_shexp"
_QK_NORMS = "attn_q_norm attn_k_norm"
_POST_NORMS = "post_attention_norm post_ffw_norm"
_NORM_BIASES = "output_norm.bias attn_norm.bias"
_BIASES = "attn_output.bias ffn_up.bias ffn_down.bias"
_ANY_BIASES = "attn_output.bias? ffn_up.bias? ffn_down.bias?"
_LONG_ROPE = "rope_factors_long? rope_factors_short?"
_LAYER_NORM = ("attention.layer_norm_epsilon",)
_EXPERT_SIZE = {"expert_feed_forward_length": "u32"}
_SHARED_SIZE = {"expert_shared_feed_forward_length": "u32"}
_WINDOW = {"attention.sliding_window": "u32"}
_SOFTCAP = {"final_logit_softcapping": "f32"}

LLAMA = GgufNeeds(
    f"{_BASE} output? attn_output.bias? rope_freqs? {_LONG_ROPE}",
    dense=f"{_MLP} ffn_gate.bias? ffn_up.bias? ffn_down.bias?",
    sparse="ffn_gate_inp ffn_gate_exps? ffn_up_exps ffn_down_exps",
)
MISTRAL3 = replace(LLAMA, optional_keys={"attention.temperature_scale": "f32"})
GRANITE = replace(
    LLAMA,
    keys=(*LLAMA.keys, "logit_scale"),
    optional_keys=dict.fromkeys(("attention.scale", "embedding_scale", "residual_scale"), "f32") | _SHARED_SIZE,
    shared=_SHARED,
)
SMOLLM3 = GgufNeeds(f"{_BASE} {_MLP} output?")
ARCEE = GgufNeeds(f"{_BASE} ffn_up ffn_down output? rope_freqs?")
ERNIE4_5 = GgufNeeds(f"{_BASE} {_MLP} output? attn_output.bias?")
SEED_OSS = GgufNeeds(f"token_embd output_norm attn_norm {_ATTENTION} post_attention_norm {_MLP} output?")

QWEN2 = GgufNeeds(f"{_BASE} {_MLP} output? output.bias?", heads_fill_hidden=True)
QWEN3 = GgufNeeds(f"{_BASE} {_QK_NORMS} {_MLP} output? cls.output?")
QWEN2_MOE = GgufNeeds(
    f"{_BASE} {_EXPERTS} {_SHARED} ffn_gate_inp_shexp output",
    optional_keys=_EXPERT_SIZE | _SHARED_SIZE,
    heads_fill_hidden=True,
)
QWEN3_MOE = GgufNeeds(f"{_BASE} {_QK_NORMS} {_EXPERTS} output?", optional_keys=_EXPERT_SIZE)

GEMMA = GgufNeeds(f"{_BASE} {_MLP}", rotates_whole_heads=False)
GEMMA2 = GgufNeeds(
    f"{_BASE} {_POST_NORMS} {_MLP}",
    optional_keys={"attn_logit_softcapping": "f32", "rope.freq_base_swa": "f32"} | _SOFTCAP | _WINDOW,
    rotates_whole_heads=False,
)
GEMMA3 = GgufNeeds(
    f"{_BASE} {_POST_NORMS} {_QK_NORMS} {_MLP} output?", optional_keys=_SOFTCAP | _WINDOW, rotates_whole_heads=False
)

OLMO = GgufNeeds(
    f"token_embd {_ATTENTION} {_MLP} output?", _LAYER_NORM, {"attention.clamp_kqv": "f32"}, heads_fill_hidden=True
)
OLMO2 = GgufNeeds(
    f"token_embd output_norm output {_ATTENTION} {_QK_NORMS} {_POST_NORMS} {_MLP}",
    optional_keys=_WINDOW,
    axes={"attn_q_norm": ("hidden",), "attn_k_norm": ("keys",)},
    heads_fill_hidden=True,
)
OLMOE = GgufNeeds(
    f"{_BASE} {_QK_NORMS} {_EXPERTS} output",
    axes=dict.fromkeys(_QK_NORMS.split(), ("hidden",)),
    heads_fill_hidden=True,
)

PHI2 = GgufNeeds(
    f"token_embd output_norm attn_norm {_ATTENTION} ffn_up ffn_down {_NORM_BIASES} {_BIASES} output output.bias",
    _LAYER_NORM,
    heads_fill_hidden=True,
    rotates_whole_heads=False,
)
PHI3 = GgufNeeds(
    f"{_BASE} ffn_up ffn_down output? {_LONG_ROPE}",
    optional_keys=_WINDOW,
    axes={"ffn_up": ("twice_inner", "hidden")},
    heads_fill_hidden=True,
    rotates_whole_heads=False,
)
NEMOTRON = GgufNeeds(
    f"{_BASE} ffn_up ffn_down {_NORM_BIASES} ffn_norm.bias {_ANY_BIASES} output",
    _LAYER_NORM,
    heads_fill_hidden=True,
    rotates_whole_heads=False,
)
STARCODER2 = GgufNeeds(
    f"{_BASE} ffn_up ffn_down {_NORM_BIASES} ffn_norm.bias {_BIASES} output?", _LAYER_NORM, heads_fill_hidden=True
)
BERT = GgufNeeds(
    f"token_embd position_embd token_types? token_embd_norm token_embd_norm.bias {_ATTENTION} ffn_up ffn_down "
    f"attn_output_norm attn_output_norm.bias layer_output_norm layer_output_norm.bias {_ANY_BIASES} "
    "cls? cls.bias? cls.output? cls.output.bias?",
    _LAYER_NORM,
    heads_fill_hidden=True,
    rotates_whole_heads=False,
)
