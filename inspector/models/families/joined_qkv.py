"""Decoders that store Q, K and V as one matrix."""

from inspector.models.family import Family
from inspector.models.llama_cpp.transforms import Pick, Sizes, Transform, divided, from_each_group


def _queries_keys_values(length: int, sizes: Sizes) -> list[range]:
    """Each key head is stored with its queries before it and its values after it."""
    heads = sizes["num_attention_heads"]
    width = divided(sizes["hidden_size"], heads)
    groups = divided(length - heads * width, 2 * width)
    keys = divided(heads, groups) * width
    return from_each_group(length, groups, (0, keys), (keys, keys + width), (keys + width, keys + 2 * width))


_BY_HEAD = (Transform("Q, K and V gathered from each head", r"\.attn_qkv\.", (Pick(_queries_keys_values),)),)

FAMILIES = (
    Family("bloom", ("bloom",), transforms=_BY_HEAD),
    Family("gptneox", ("gpt_neox",), transforms=_BY_HEAD),
    Family("falcon", ("falcon",), transforms=_BY_HEAD),
    Family("mpt", ("mpt",)),
    Family("starcoder", ("gpt_bigcode",)),
)
