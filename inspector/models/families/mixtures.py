"""Mixtures of experts that need more than Llama's names."""

from inspector.models.families import decoders, towers
from inspector.models.family import Family
from inspector.models.llama_cpp.transforms import Drop, Group, Pick, Sizes, Transform, Transpose


def _before_values(length: int, sizes: Sizes) -> list[range]:
    return [range(length - sizes["v_head_dim"])]


def _values(length: int, sizes: Sizes) -> list[range]:
    return [range(length - sizes["v_head_dim"], length)]


_HEADS, _KV_B = Group("num_attention_heads"), "kv_b split into K and V"
_LATENT = (
    Transform(_KV_B, r"\.attn_kv_b\.", (_HEADS, Pick(_before_values, 1), Transpose()), ".attn_k_b."),
    Transform(_KV_B, r"\.attn_kv_b\.", (_HEADS, Pick(_values, 1)), ".attn_v_b."),
)
_GEMMA4 = (
    (r"\.layer_scalar$", ".layer_scalar.weight"),
    (r"^layers\.(\d+)\.router\.scale$", r"blk.\1.ffn_gate_inp.scale"),
    (r"^layers\.(\d+)\.\w+\.per_expert_scale$", r"blk.\1.ffn_down_exps.scale"),
)

FAMILIES = (
    Family(
        "deepseek2",
        ("deepseek_v2", "deepseek_v3", "glm4_moe_lite"),
        blueprints={"deepseek_v3": decoders.DEEPSEEK_V3},
        transforms=_LATENT,
        drops_mtp=True,
    ),
    Family("dots1", ("dots1",)),
    Family("glm4moe", ("glm4_moe",)),
    Family("minimax-m2", ("minimax_m2",)),
    Family(
        "ernie4_5-moe",
        ("ernie4_5_moe",),
        renames=((r"\.gate\.moe_statics\.", ".moe_statics."),),
        drops=(Drop("the MTP layers", r"^model\.mtp_\w+\.\d+\."),),
    ),
    Family("hunyuan-moe", ("hunyuan_v1_moe",)),
    Family("gemma4", ("gemma4", "gemma4_text"), renames=_GEMMA4),
    Family("phimoe", ("phimoe",)),
    Family(
        "gpt-oss",
        ("gpt_oss",),
        experts_transposed=True,
        gate_up_interleaved=True,
        renames=((r"\.sinks$", ".sinks.weight"),),
    ),
    Family("llama4", ("llama4", "llama4_text"), experts_transposed=True, tower=towers.LLAMA4),
    Family(
        "qwen3vlmoe",
        ("qwen3_vl_moe", "qwen3_vl_moe_text"),
        experts_transposed=True,
        experts_either_way=True,
        tower=towers.QWEN3,
    ),
)
