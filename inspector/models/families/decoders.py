"""Blueprints of decoders that are built as Llama is. The tests hold each against transformers."""

from collections.abc import Callable
from dataclasses import dataclass

from inspector.models.blueprint import Blueprint, Config, Tensors

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_NORMS = ("input_layernorm", "post_attention_layernorm")
_MLP = ("gate_proj", "up_proj", "down_proj")


def _linear(name: str, rows: int, columns: int, bias: bool = False) -> Tensors:
    yield f"{name}.weight", (rows, columns)
    if bias:
        yield f"{name}.bias", (rows,)


def _mlp(prefix: str, hidden: int, inner: int, parts: tuple[str, ...] = _MLP, bias: bool = False) -> Tensors:
    for part, shape in zip(parts, ((inner, hidden), (inner, hidden), (hidden, inner)), strict=True):
        yield from _linear(f"{prefix}.{part}", *shape, bias)


def _experts(prefix: str, count: int, hidden: int, inner: int, parts: tuple[str, ...] = _MLP) -> Tensors:
    yield from _linear(f"{prefix}.gate", count, hidden)
    for expert in range(count):
        yield from _mlp(f"{prefix}.experts.{expert}", hidden, inner, parts)


@dataclass(frozen=True)
class _Attention:
    """With `configurable_bias` the config's `attention_bias` counts; with `qkv_bias` those three always have one."""

    configurable_bias: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False

    def __call__(self, config: Config) -> Tensors:
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        width, shared = config["head_dim"] or hidden // heads, config["num_key_value_heads"] or heads
        bias = self.configurable_bias and config.get("attention_bias", False)
        for role, count in (("q", heads), ("k", shared), ("v", shared)):
            yield from _linear(f"{role}_proj", count * width, hidden, bias or self.qkv_bias)
        yield from _linear("o_proj", hidden, heads * width, bias)
        if self.qk_norm:
            yield from (("q_norm.weight", (width,)), ("k_norm.weight", (width,)))


def _latent_attention(config: Config) -> Tensors:
    hidden, heads, bias = config["hidden_size"], config["num_attention_heads"], config.get("attention_bias", False)
    rope, plain, values = config["qk_rope_head_dim"], config["qk_nope_head_dim"], config["v_head_dim"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    yield from _linear("q_a_proj", q_rank, hidden, bias)
    yield from _linear("q_b_proj", heads * (plain + rope), q_rank)
    yield from _linear("kv_a_proj_with_mqa", kv_rank + rope, hidden, bias)
    yield from _linear("kv_b_proj", heads * (plain + values), kv_rank)
    yield from _linear("o_proj", hidden, heads * values, bias)
    yield from (("q_a_layernorm.weight", (q_rank,)), ("kv_a_layernorm.weight", (kv_rank,)))


def _dense(config: Config, layer: int, bias: bool = False) -> Tensors:
    return _mlp("mlp", config["hidden_size"], config["intermediate_size"], bias=bias)


def _llama_mlp(config: Config, layer: int) -> Tensors:
    return _dense(config, layer, config.get("mlp_bias", False))


def _mixtral_mlp(config: Config, layer: int) -> Tensors:
    count, hidden, inner = config["num_local_experts"], config["hidden_size"], config["intermediate_size"]
    return _experts("block_sparse_moe", count, hidden, inner, ("w1", "w3", "w2"))


def _qwen_mlp(config: Config, layer: int) -> Tensors:
    if layer in (config.get("mlp_only_layers") or ()) or (layer + 1) % config["decoder_sparse_step"]:
        return _dense(config, layer)
    return _experts("mlp", config["num_experts"], config["hidden_size"], config["moe_intermediate_size"])


def _deepseek_mlp(config: Config, layer: int) -> Tensors:
    if layer < config["first_k_dense_replace"]:
        yield from _dense(config, layer)
        return
    count, hidden, inner = config["n_routed_experts"], config["hidden_size"], config["moe_intermediate_size"]
    yield from _experts("mlp", count, hidden, inner)
    yield "mlp.gate.e_score_correction_bias", (count,)
    yield from _mlp("mlp.shared_experts", hidden, inner * config["n_shared_experts"])


def _decoder(
    name: str,
    attention: Callable[[Config], Tensors],
    mlp: Callable[[Config, int], Tensors] = _dense,
    norms: tuple[str, ...] = _NORMS,
    sizes: tuple[str, ...] = (),
    tied: bool = False,
    base: str = "",
    **defaults: int | None,
) -> Blueprint:
    def tensors(config: Config) -> Tensors:
        hidden = config["hidden_size"]
        yield "embed_tokens.weight", (config["vocab_size"], hidden)
        for layer in range(config["num_hidden_layers"]):
            yield from ((f"layers.{layer}.{norm}.weight", (hidden,)) for norm in norms)
            yield from ((f"layers.{layer}.self_attn.{role}", shape) for role, shape in attention(config))
            yield from ((f"layers.{layer}.{role}", shape) for role, shape in mlp(config, layer))
        yield "norm.weight", (hidden,)

    classes = (base or f"{name}Model", f"{name}ForCausalLM")
    return Blueprint(classes, "model.", tensors, (*_SIZES, *sizes, *defaults), defaults | {"tie_word_embeddings": tied})


_BIASED, _NORMED = _Attention(configurable_bias=True), _Attention(configurable_bias=True, qk_norm=True)
_SANDWICH = (*_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
_ROUTED = ("first_k_dense_replace", "n_routed_experts", "n_shared_experts", "moe_intermediate_size")

LLAMA = _decoder("Llama", _BIASED, _llama_mlp, num_key_value_heads=None, head_dim=None)
MISTRAL = _decoder("Mistral", _Attention(), num_key_value_heads=8, head_dim=None)
MIXTRAL = _decoder("Mixtral", _Attention(), _mixtral_mlp, num_key_value_heads=8, head_dim=None, num_local_experts=8)
QWEN2 = _decoder("Qwen2", _Attention(qkv_bias=True), num_key_value_heads=32, head_dim=None)
QWEN3 = _decoder("Qwen3", _NORMED, num_key_value_heads=32, head_dim=128)
QWEN3_MOE = _decoder(
    "Qwen3Moe",
    _NORMED,
    _qwen_mlp,
    sizes=("num_experts", "moe_intermediate_size"),
    num_key_value_heads=4,
    head_dim=None,
    decoder_sparse_step=1,
)
GEMMA = _decoder("Gemma", _BIASED, tied=True, num_key_value_heads=16, head_dim=256)
GEMMA2 = _decoder("Gemma2", _BIASED, norms=_SANDWICH, tied=True, num_key_value_heads=4, head_dim=256)
GEMMA3 = _decoder(
    "Gemma3", _NORMED, norms=_SANDWICH, tied=True, base="Gemma3TextModel", num_key_value_heads=4, head_dim=256
)
DEEPSEEK_V3 = _decoder("DeepseekV3", _latent_attention, _deepseek_mlp, sizes=(*_LATENT, *_ROUTED))
