"""The known families. What one of them calls a tensor is also recognised in models that have no record."""

from fnmatch import fnmatchcase

from inspector.models.families import encoders, gpt2, hybrids, joined_qkv, llama_like, mixtures
from inspector.models.family import Family

# The first that fits is taken.
FAMILIES = (
    gpt2.FAMILY,
    *llama_like.FAMILIES,
    *joined_qkv.FAMILIES,
    *mixtures.FAMILIES,
    *hybrids.FAMILIES,
    *encoders.FAMILIES,
    Family(None, ("*gemma*", "*nemotron*", "qwen3_next*", "qwen3_5*"), norms_less_one=True),
    Family(None, ("gpt_oss*",), experts_transposed=True, gate_up_interleaved=True),
    Family(None, ("llama4*",), experts_transposed=True),
)


def of(model_type: object) -> Family:
    """By transformers' name for it, or by GGUF's. An empty record if there is none."""
    name = str(model_type)
    for family in FAMILIES:
        if name == family.gguf or any(fnmatchcase(name, pattern) for pattern in family.model_types):
            return family
    return Family()
