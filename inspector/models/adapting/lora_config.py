"""What PEFT makes of a LoRA's adapter_config.json: which modules it adapts, at what rank and how strongly."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from inspector.models import patterns
from inspector.models.fit import Refusal, Undecided

_DEFAULT_RANK = DEFAULT_ALPHA = 8
_METHODS = ("LORA", "IA3", "TRAINABLE_TOKENS")
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_NOT_APPLIED = (
    "layer_replication",
    "megatron_config",
    "use_bdlora",
    "use_qalora",
    "arrow_config",
    "kasa_config",
    "alora_invocation_tokens",
)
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
    for key in ("target_modules", "exclude_modules", "modules_to_save", "target_parameters"):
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
    overrides = _overrides(config, "rank_pattern")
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
    rank_of = _by_first_match(overrides, matched)
    usual = config.get("r", _DEFAULT_RANK)
    return {
        module: rank_of.get(module, usual) for module in modules if module in chosen and not _is_within(module, saved)
    }


def alphas(config: Mapping[str, Any], modules: Sequence[str]) -> dict[str, float] | Refusal | Undecided:
    overrides = _overrides(config, "alpha_pattern")
    matched = patterns.matches(list(overrides), modules)
    if not isinstance(matched, dict):
        return matched
    alpha_of = _by_first_match(overrides, matched)
    return {module: alpha_of.get(module, config.get("lora_alpha", DEFAULT_ALPHA)) for module in modules}


def _overrides(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Under the whole expression that PEFT matches a module's name against."""
    return {rf"(.*\.)?({pattern})": value for pattern, value in (config.get(key) or {}).items()}


def _by_first_match(overrides: Mapping[str, Any], matched: Mapping[str, frozenset[str]]) -> dict[str, Any]:
    return {module: value for pattern, value in reversed(list(overrides.items())) for module in matched[pattern]}


def not_reproduced(config: Mapping[str, Any]) -> str | None:
    """Why the weights that PEFT ends up with are not the base's plus the stored update."""
    method, start = config.get("peft_type", "LORA"), str(config.get("init_lora_weights")).lower()
    if method not in _METHODS:
        return f"its method is {str(method)[:40]}, and only LoRA, DoRA, IA3 and trainable tokens are applied"
    if start.startswith(_STARTS_THAT_CHANGE_THE_BASE):
        return (
            f"it began with init_lora_weights={start[:40]}, which changes the base, so it belongs on that changed "
            "base; save it with path_initial_model_for_weight_conversion to get a plain LoRA"
        )
    return next((f"its config uses {key}, which is not applied" for key in _NOT_APPLIED if config.get(key)), None)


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
