"""LoRA adapters under the names of PEFT, diffusers, kohya and MLX."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

_FACTOR = re.compile(r"(.+)[._]lora(?:_linear_layer)?[._](embedding_)?([ABab]|down|up)(?:\.[\w-]+)?(?:\.weight)?")
_KOHYA = re.compile(r"lora_(unet|te\d?|transformer)_")


class Factor(NamedTuple):
    """One of the two matrices whose product, up @ down, is added to the weight of `module`."""

    module: str
    is_up: bool
    of_embedding: bool


def factor(name: str) -> Factor | None:
    match = _FACTOR.fullmatch(name) if "lora" in name else None
    return Factor(match[1], match[3] in ("B", "b", "up"), bool(match[2])) if match else None


def is_part(name: str) -> bool:
    return bool(factor(name) or _KOHYA.match(name))


def starts_at_zero(name: str) -> bool:
    return (found := factor(name)) is not None and found.is_up != found.of_embedding


def is_adapter(names: Collection[str]) -> bool:
    """Updates without the model that they update. PEFT may save the embedding and the head along with them."""
    wrapped = (name for name in names if ".base_layer." in name and "embed" not in name and "head" not in name)
    return any(map(is_part, names)) and not any(wrapped)


def pairs(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each module, the names of its down and up factors."""
    found = {name: each for name in names if (each := factor(name))}
    ups = {each.module: name for name, each in found.items() if each.is_up}
    downs = {each.module: name for name, each in found.items() if not each.is_up}
    return {module: (down, ups[module]) for module, down in downs.items() if module in ups}


def scaling(config: Mapping[str, Any], module: str, rank: int) -> float | None:
    alpha, overrides = config.get("lora_alpha"), config.get("alpha_pattern")
    for pattern, value in overrides.items() if isinstance(overrides, dict) else ():
        alpha = value if f".{module}".endswith("." + pattern.replace("\\", "").lstrip("^")) else alpha
    if not isinstance(alpha, int | float) or not rank:
        return None
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
