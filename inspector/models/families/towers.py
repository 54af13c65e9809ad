"""The vision towers whose mmproj files are understood."""

from dataclasses import replace

from inspector.models.family import PERMUTATION
from inspector.models.llama_cpp.transforms import (
    AddOne,
    Drop,
    Index,
    Pick,
    Sizes,
    Tokens,
    Tower,
    Transform,
    divided,
)


def _interleaved(length: int, sizes: Sizes) -> list[range]:
    half = divided(length, 2 * sizes["num_attention_heads"])
    pairs = (first + row for first in range(0, length, 2 * half) for row in range(half))
    return [range(row, row + half + 1, half) for row in pairs]


_FRAMES = tuple(
    Transform("patches split by frame", r"^v\.patch_embd\.weight$", (Index((slice(None), slice(None), frame)),), name)
    for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1"))
)

QWEN2 = Tower("qwen2vl_merger", transforms=_FRAMES, swapped_once=True)
QWEN2_5 = replace(QWEN2, projector="qwen2.5vl_merger")
QWEN3 = Tower(
    "qwen3vl_merger",
    (
        (r"^visual\.merger\.linear_fc1\.", "mm.0."),
        (r"^visual\.merger\.linear_fc2\.", "mm.2."),
        (r"^visual\.merger\.norm\.", "v.post_ln."),
        (r"^visual\.deepstack_merger_list\.(\d+)\.(?:linear_)?", r"v.deepstack.\1."),
    ),
    _FRAMES,
)
GEMMA3 = Tower(
    "gemma3",
    ((r"_weight$", ".weight"), (r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.")),
    (Transform("norm + 1", r"^mm\.soft_emb_norm\.weight$", (AddOne(),)),),
    (Drop("SigLIP's pooling head", r"(^|\.)vision_(model|tower)\.head\."),),
    swapped_once=True,
)
PIXTRAL = Tower(
    "pixtral",
    ((r"^vision_language_adapter\.w_in\.", "mm.1."), (r"^vision_language_adapter\.w_out\.", "mm.2.")),
    (
        Transform(PERMUTATION, r"^v\.blk\.\d+\.attn_[qk]\.", (Pick(_interleaved),)),
        Transform(
            "the row of [IMG_BREAK]",
            r"^token_embd\.weight$",
            (Tokens(("[IMG_BREAK]",)), Index(0)),
            "v.token_embd.img_break",
            kept=True,
        ),
    ),
)
IDEFICS3 = Tower("idefics3", swapped_once=True)
LLAMA4 = Tower(
    "llama4",
    ((r"^multi_modal_projector\.linear_1\.", "mm.model.fc."), (r"positional_embedding_vlm$", r"\g<0>.weight")),
)
