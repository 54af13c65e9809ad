"""One adapter's settings against another's, with PEFT's defaults."""

from collections.abc import Iterator
from typing import Any

from inspector.models import config_settings
from inspector.models.adapting import adapters, lora_config
from inspector.operations.check.result import examined, skipped
from inspector.operations.diff.companions import values
from inspector.operations.diff.companions.side import ADAPTER_CONFIG, Side
from inspector.operations.diff.companions.values import Outcome, Settings

_OF_A_LORA = {"r": 8, "lora_alpha": 8}
_WITHOUT_EFFECT = (
    *("auto_mapping", "revision", "inference_mode", "task_type", "megatron_core", "qalora_group_size"),
    *("runtime_config", "loftq_config", "eva_config", "corda_config", "fan_in_fan_out", "layers_pattern"),
)
_SELECTORS = ("target_modules", "exclude_modules", "layers_to_transform", "modules_to_save", "target_parameters")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def has_settings(side: Side) -> bool:
    return bool(side.gguf) or side.has(ADAPTER_CONFIG)


def compare(a: Side, b: Side) -> Iterator[Outcome]:
    left, right = _settings(a), _settings(b)
    keys = left.values.keys() | right.values.keys()
    if a.gguf or b.gguf:
        keys = {"lora_alpha", "use_rslora", "alpha_pattern"}
    different = values.differing(left, right, keys)
    is_lora = {str(each.values.get("peft_type", "LORA")) for each in (left, right)} == {"LORA"}
    one_sided = [key for key in different if key not in left.values or key not in right.values]
    if selectors := [key for key in different if key in _SELECTORS]:
        verdict = _select_alike(a, b, left, right)
        if verdict is not False:
            different = [key for key in different if key not in selectors]
        if verdict is None:
            yield skipped("settings", f"whether {selectors[0]} selects the same modules is not known")
    yield from values.report(different, left, right, () if is_lora else one_sided)
    yield examined("settings", "the adapters' configs agree, defaults included")


def _settings(side: Side) -> Settings:
    if side.gguf:
        key = "adapter.lora.alpha"
        return Settings(side.label, "llama.cpp", {"lora_alpha": side.gguf.metadata.get(key)}, (), {"lora_alpha": key})
    config = side.document(ADAPTER_CONFIG)
    # Switches, lists and patterns are off by default, so one that is off says nothing.
    given: dict[str, Any] = {
        key: value
        for key, value in config_settings.without_noise(config).items()
        if key not in _WITHOUT_EFFECT and value not in (None, "none", [], {}) and value is not False
    }
    # PEFT takes the first pattern that matches, so their order counts.
    given |= {key: [list(pair) for pair in config[key].items()] for key in given if isinstance(config[key], dict)}
    given |= {key: sorted(given[key], key=str) for key in _SELECTORS if isinstance(given.get(key), list)}
    if str(config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        given["init_lora_weights"] = config["init_lora_weights"]
    defaults = _OF_A_LORA if given.get("peft_type", "LORA") == "LORA" else {}
    return Settings(side.label, "PEFT", defaults | given, defaults.keys() - given.keys())


def _select_alike(a: Side, b: Side, left: Settings, right: Settings) -> bool | None:
    """Whether two spellings, such as a list and a pattern, choose the same of the stored modules."""
    if any(not values.same(left.values.get(key), right.values.get(key)) for key in _SELECTORS[3:]):
        return False
    factors = (adapters.factor(name) for side in (a, b) for name in side.checkpoint.names)
    modules = sorted({each.module.removeprefix("base_model.model.") for each in factors if each})
    configs = [side.document(ADAPTER_CONFIG) for side in (a, b)]
    if not modules or any(map(lora_config.fault, configs)):
        return False
    first, second = (lora_config.ranks(config, modules) for config in configs)
    return first.keys() == second.keys() if isinstance(first, dict) and isinstance(second, dict) else None
