"""The parts of adapters, under the names of PEFT, diffusers, kohya and MLX."""

import re
from collections.abc import Collection
from typing import NamedTuple

PEFT_PREFIX = "base_model.model."
PEFT_FACTOR = re.compile(r".+\.lora_([AB](\.default)?\.weight|embedding_[AB](\.default)?)")
_FACTOR = re.compile(r"(.+)[._]lora(?:_linear_layer)?[._](embedding_)?([ABab]|down|up)(?:\.[\w-]+)?(?:\.weight)?")
KOHYA = re.compile(r"lora_(unet|te\d?|transformer)_")
_TOKEN_TABLE = re.compile(r"embed|head|\.(wte|shared)\.")
_EXTRA = re.compile(
    r"(.+?)\.(?:token_adapter\.)?(lora_magnitude_vector|ia3_l|trainable_tokens_delta|lora_B(?=(?:\.default)?\.bias$))"
    r"(?:\.default)?(?:\.weight|\.bias)?"
)
_EXTRA_KINDS = {
    "lora_magnitude_vector": "magnitude",
    "ia3_l": "gain",
    "trainable_tokens_delta": "tokens",
    "lora_B": "bias",
}


class Factor(NamedTuple):
    """One of the two matrices whose product, up @ down, is added to the weight of `module`."""

    module: str
    is_up: bool
    of_embedding: bool


def factor(name: str) -> Factor | None:
    match = _FACTOR.fullmatch(name) if "lora" in name else None
    return Factor(match[1], match[3] in ("B", "b", "up"), bool(match[2])) if match else None


def extra(name: str) -> tuple[str, str] | None:
    """The module and the kind of a part that is no factor: `magnitude`, `gain`, `tokens` or `bias`."""
    may_be = "lora_" in name or "ia3_l" in name or "trainable_tokens" in name
    match = _EXTRA.fullmatch(name) if may_be else None
    return (match[1], _EXTRA_KINDS[match[2]]) if match else None


def is_part(name: str) -> bool:
    return bool(factor(name) or KOHYA.match(name) or extra(name))


def starts_at_zero(name: str) -> bool:
    return (found := factor(name)) is not None and found.is_up != found.of_embedding


def is_adapter(names: Collection[str]) -> bool:
    """Updates without the model that they update. PEFT may save the embedding and the head along with them."""
    parts = {name for name in names if is_part(name)}
    if not parts:
        return False
    weights = [name for name in names if not (name in parts or name.endswith(".bias") or _TOKEN_TABLE.search(name))]
    # Under its prefix, PEFT saves any number of whole modules. Elsewhere, a model may merely have low-rank parts.
    unprefixed = sum(not name.startswith(PEFT_PREFIX) for name in weights)
    return unprefixed <= len(parts) and not any(".base_layer." in name for name in weights)


def pairs(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each module, the names of its down and up factors."""
    found = {name: each for name in names if (each := factor(name)) and not extra(name)}
    ups = {each.module: name for name, each in found.items() if each.is_up}
    downs = {each.module: name for name, each in found.items() if not each.is_up}
    return {module: (down, ups[module]) for module, down in downs.items() if module in ups}
