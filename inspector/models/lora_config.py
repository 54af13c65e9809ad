"""What PEFT makes of a LoRA's adapter_config.json: which modules it adapts, and at what rank."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from inspector.models import patterns
from inspector.models.fit import Refusal, Undecided

_DEFAULT_RANK = 8
_DEPTH = 24
"""No real name has more parts."""
_LAYER = re.compile(r"\.(\d{1,9})\.")


def _is_rank(value: object) -> bool:
    return type(value) is int and value > 0


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _are_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def fault(config: Mapping[str, Any]) -> str | None:
    """Why PEFT cannot build an adapter from it. The other functions rely on there being none."""
    for key, by_module, is_sound, kind in (
        ("r", "rank_pattern", _is_rank, "whole number above zero"),
        ("lora_alpha", "alpha_pattern", _is_number, "number"),
    ):
        if key in config and not is_sound(config[key]):
            return f"{key} is no {kind}"
        overrides = config.get(by_module) or {}
        if not isinstance(overrides, dict) or not all(map(is_sound, overrides.values())):
            return f"{by_module} does not give each pattern a {kind}"
    for key in ("target_modules", "exclude_modules", "modules_to_save"):
        value = config.get(key) or []
        if not _are_names(value) and not isinstance(value, str):
            return f"{key} is neither a pattern nor a list of names"
    return None


def names_targets(config: Mapping[str, Any]) -> bool:
    """Otherwise PEFT chooses them by the base's architecture."""
    return bool(config.get("target_modules")) and str(config["target_modules"]).lower() != "all-linear"


def saved_whole(config: Mapping[str, Any]) -> list[str]:
    listed = config.get("modules_to_save")
    return listed if isinstance(listed, list) else []


def ranks(config: Mapping[str, Any], modules: Sequence[str]) -> dict[str, int] | Refusal | Undecided:
    """Of those `modules` that PEFT would adapt. If the config names no targets, any may be one."""
    targets = config["target_modules"] if names_targets(config) else None
    excluded, saved = config.get("exclude_modules") or [], frozenset(saved_whole(config))
    overrides = {rf"(.*\.)?({key})": rank for key, rank in (config.get("rank_pattern") or {}).items()}
    expressions = [each for each in (targets, excluded) if isinstance(each, str)]
    matched = patterns.matches([*expressions, *overrides], modules)
    if not isinstance(matched, dict):
        return matched

    def selected(selector: str | list[str]) -> frozenset[str]:
        if isinstance(selector, str):
            return matched[selector]
        listed = frozenset(selector)
        return frozenset(module for module in modules if listed.intersection(endings(module)))

    chosen = frozenset(modules) if targets is None else selected(targets)
    if isinstance(targets, list):
        in_full = chosen.intersection(targets)
        chosen = in_full | {module for module in chosen if _is_in_layers(module, config.get("layers_to_transform"))}
    chosen -= selected(excluded)
    rank_of = {module: rank for pattern, rank in reversed(overrides.items()) for module in matched[pattern]}
    usual = config.get("r", _DEFAULT_RANK)
    return {
        module: rank_of.get(module, usual) for module in modules if module in chosen and not _is_within(module, saved)
    }


def endings(module: str) -> list[str]:
    """`a.b.c`, `b.c` and `c`: any of them names the module in a config."""
    parts = module.split(".")[-_DEPTH:]
    return [".".join(parts[start:]) for start in range(len(parts))]


def _is_within(module: str, named: frozenset[str]) -> bool:
    """It is one of the `named` modules, or lies inside one."""
    parts = module.split(".")[:_DEPTH]
    return any(named.intersection(endings(".".join(parts[: stop + 1]))) for stop in range(len(parts) if named else 0))


def _is_in_layers(module: str, layers: object) -> bool:
    wanted = [layers] if isinstance(layers, int) else layers
    if not wanted or not isinstance(wanted, list):
        return True
    layer = _LAYER.search(module)
    return layer is not None and int(layer[1]) in wanted
