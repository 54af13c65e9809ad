"""BERT and its kin, and T5."""

from inspector.models.families import in_llama_cpp
from inspector.models.family import Family
from inspector.models.llama_cpp.transforms import Drop, Pick, Sizes, Transform


def _after_padding(length: int, sizes: Sizes) -> list[range]:
    """RoBERTa counts positions from the one after its padding token's id."""
    return [range(sizes.get("pad_token_id", 1) + 1, length)]


_CLASSIFIER = ((r"^classifier\.(weight|bias)$", r"cls.output.\1"),)
_NOMIC = (
    (r"^layers\.(\d+)\.self_attn\.([qkv])_proj\.", r"blk.\1.attn_\2."),
    (r"^layers\.(\d+)\.post_attention_layernorm\.", r"blk.\1.attn_output_norm."),
    (r"^layers\.(\d+)\.post_mlp_layernorm\.", r"blk.\1.layer_output_norm."),
)
_POOLER = Drop("the pooler", r"(^|\.)pooler\.dense\.(weight|bias)$", used_by=r"^classifier\.(weight|bias)$")
_PRETRAINING = Drop("the pretraining heads", r"^cls\.(predictions|seq_relationship)\.")
_POSITIONS = Transform("unused positions cut", r"^position_embd\.", (Pick(_after_padding),))

FAMILIES = (
    Family("bert", ("bert",), gguf_needs=in_llama_cpp.BERT, renames=_CLASSIFIER, drops=(_POOLER, _PRETRAINING)),
    Family("bert", ("roberta", "xlm-roberta"), transforms=(_POSITIONS,), drops=(_POOLER,)),
    Family(
        "bert",
        ("distilbert",),
        renames=_CLASSIFIER,
        drops=(Drop("the masked-word head", r"^vocab_(transform|layer_norm|projector)\."),),
    ),
    Family("nomic-bert", ("nomic_bert",), renames=_NOMIC, drops=(_POOLER, _PRETRAINING)),
    Family("modern-bert", ("modernbert",), renames=_CLASSIFIER),
    Family("t5", ("t5",)),
    Family("t5encoder", ("t5",)),
)
