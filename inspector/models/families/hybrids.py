"""State-space models, their hybrids with attention, and the Granites that share their MLP."""

from inspector.models.families import in_llama_cpp, towers
from inspector.models.family import Family
from inspector.models.llama_cpp.transforms import (
    Group,
    NegatedExp,
    Part,
    Pick,
    Sizes,
    Transform,
    divided,
    from_each_group,
)

_MAMBA = (Transform("A = -exp(A_log)", r"\.ssm_a$", (NegatedExp(),)),)
_MAMBA2 = (*_MAMBA, Transform("norm in groups", r"\.ssm_norm\.weight$", (Group("n_groups"),)))

# Without experts, the shared MLP is the only one.
_SHARED_MLP = tuple(
    Transform("shared MLP split", rf"\.shared_mlp\.{source}_linear\.", steps, f".ffn_{target}{kind}.")
    for kind in ("_shexp", "")
    for source, target, steps in (
        ("input", "gate", (Part(0, 2),)),
        ("input", "up", (Part(1, 2),)),
        ("output", "down", ()),
    )
)
_GRANITE = ((r"^layers\.(\d+)\.shared_mlp\.", r"blk.\1.shared_mlp."),)


def _spans(length: int, sizes: Sizes) -> tuple[tuple[int, int], ...]:
    """Where Q, K, V and the gate lie among the rows of one key head."""
    key, whole = sizes["linear_key_head_dim"], divided(length, sizes["linear_num_key_heads"])
    gate = whole - divided(whole - 2 * key, 2)
    return (0, key), (key, 2 * key), (2 * key, gate), (gate, whole)


def _qkv(length: int, sizes: Sizes) -> list[range]:
    return from_each_group(length, sizes["linear_num_key_heads"], *_spans(length, sizes)[:3])


def _gate(length: int, sizes: Sizes) -> list[range]:
    return from_each_group(length, sizes["linear_num_key_heads"], _spans(length, sizes)[3])


def _tiled(length: int, sizes: Sizes) -> list[range]:
    """The first value head of every key head, then the second of each."""
    keys, values = sizes["linear_num_key_heads"], sizes["linear_num_value_heads"]
    width = divided(length, values)
    spans = ((number * width, (number + 1) * width) for number in range(divided(values, keys)))
    return from_each_group(length, keys, *spans)


def _tiled_after_keys(length: int, sizes: Sizes) -> list[range]:
    first = 2 * sizes["linear_num_key_heads"] * sizes["linear_key_head_dim"]
    return [range(first), *(range(first + run.start, first + run.stop) for run in _tiled(length - first, sizes))]


_QKVZ, _TILED = "Q, K, V and gate gathered from each head", "value heads reordered"
_QWEN3_NEXT = (
    *_MAMBA,
    Transform(_QKVZ, r"\.ssm_in\.", (Pick(_qkv),), ".attn_qkv."),
    Transform(_QKVZ, r"\.ssm_in\.", (Pick(_gate),), ".attn_gate."),
)
_QWEN3_5 = (
    Transform(_TILED, r"\.(attn_qkv|ssm_conv1d)\.", (Pick(_tiled_after_keys),)),
    Transform(_TILED, r"\.(attn_gate|ssm_alpha|ssm_beta|ssm_dt)\.|\.ssm_a$", (Pick(_tiled),)),
    Transform(_TILED, r"\.ssm_out\.weight", (Pick(_tiled, 1),)),
    *_MAMBA,
)

FAMILIES = (
    Family("mamba", ("mamba", "falcon_mamba"), transforms=_MAMBA),
    Family("mamba2", ("mamba2",), transforms=_MAMBA2),
    Family("jamba", ("jamba",), transforms=_MAMBA),
    Family("lfm2", ("lfm2",)),
    Family("lfm2moe", ("lfm2_moe",), renames=((r"\.expert_bias$", ".expert_bias.bias"),)),
    *(
        Family(gguf, types, permutes_qk=True, gguf_needs=in_llama_cpp.GRANITE, renames=_GRANITE, transforms=_SHARED_MLP)
        for gguf, types in (("granite", ("granite",)), ("granitemoe", ("granitemoe", "granitemoeshared")))
    ),
    Family(
        "granitehybrid",
        ("granitemoehybrid",),
        permutes_qk=True,
        renames=_GRANITE,
        transforms=(*_MAMBA2, *_SHARED_MLP),
    ),
    Family(
        "nemotron_h_moe",
        ("nemotron_h",),
        permutes_qk=True,
        renames=((r"^layers\.(?=\d+\.(mixer|norm)\.)", "backbone.layers."),),
        transforms=_MAMBA2,
        drops_mtp=True,
    ),
    Family("qwen3next", ("qwen3_next",), norms_less_one=True, transforms=_QWEN3_NEXT, drops_mtp=True),
    *(
        Family(
            gguf, (name, f"{name}_text"), norms_less_one=True, transforms=_QWEN3_5, drops_mtp=True, tower=towers.QWEN3
        )
        for gguf, name in (("qwen35", "qwen3_5"), ("qwen35moe", "qwen3_5_moe"))
    ),
)
