"""A LoRA adapter, seen as the base model with its update applied."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from inspector.checkpoint.tensor import Tensor
from inspector.core.dtypes import DTYPES, Array
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.views import Remembered
from inspector.core.windows import Window, whole
from inspector.models import naming
from inspector.operations.diff.operand import Computed, Operand, as_float64
from inspector.operations.diff.side import Side

ADAPTER_SCALE = Rule(
    "adapter-scale",
    "warning",
    "values",
    "An adapter's config gives no alpha, or asks for DoRA.",
    "The size of its update is not the real one.",
)

_DOWN = re.compile(r"(.+)\.lora_(embedding_)?A(?:\.default)?(?:\.weight)?$")


def is_adapter(names: Collection[str]) -> bool:
    return any(map(_DOWN.match, names)) and not any(
        ".base_layer." in name and "embed" not in name and "head" not in name for name in names
    )


def factors(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each weight that the adapter updates, the names of its A and B."""
    found = {}
    for name in names:
        if (match := _DOWN.match(name)) and (up := re.sub(r"(lora_(?:embedding_)?)A", r"\1B", name)) in names:
            found[f"{match[1]}.weight"] = (name, up)
    return found


def scaling(config: Mapping[str, Any], module: str, rank: int) -> float | None:
    alpha, overrides = config.get("lora_alpha"), config.get("alpha_pattern")
    for pattern, value in overrides.items() if isinstance(overrides, dict) else ():
        alpha = value if f".{module}".endswith("." + pattern.replace("\\", "").lstrip("^")) else alpha
    if not isinstance(alpha, int | float) or not rank:
        return None
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def updated(base: Operand, down: Tensor, up: Tensor, config: Mapping[str, Any]) -> Operand | None:
    """None if the factors do not fit the base's weight."""
    if not down.ndim == up.ndim == 2 or down.shape[0] != up.shape[1]:
        return None
    update = (up.shape[0], down.shape[1])
    flipped = (
        "lora_embedding" in down.name
        or update != base.shape
        or (update[0] == update[1] and bool(config.get("fan_in_fan_out")))
    )
    if base.shape != (update[::-1] if flipped else update):
        return None
    scale = scaling(config, down.name.rpartition(".lora_")[0], down.shape[0])
    scale = 1.0 if scale is None else scale
    kept_down, kept_up = Remembered(down.values), Remembered(up.values)

    def add(values: Array, window: Window, job: Job) -> Array:
        outputs, inputs = (slice(axis.start, axis.stop, axis.step) for axis in (window[::-1] if flipped else window))
        left, right = kept_up.read(whole(up.shape), job)[outputs], kept_down.read(whole(down.shape), job)[:, inputs]
        delta = scale * (left.astype(float) @ right.astype(float))
        total: Array = as_float64(values) + (delta.T if flipped else delta)
        return total

    return Operand(
        up,
        Computed(base.values, add, DTYPES["F64"]),
        transforms=(f"LoRA update of rank {down.shape[0]}, × {scale:g}",),
        source=base.tensor,
    )


def caveats(adapter: Side) -> Iterator[Finding]:
    if scaling(adapter.config, "", 1) is None or adapter.config.get("use_dora"):
        message = (
            "The update is shown as plain B·A: "
            "adapter_config.json gives no lora_alpha, or asks for DoRA, which is not applied."
        )
        yield ADAPTER_SCALE.found(message)


def take_pairs(base: Side, adapter: Side) -> list[tuple[Operand, Operand]]:
    """Each tensor of the base, and what the adapter makes of it."""
    targets = {naming.plain(key): key for key in base.left}
    updates = factors(adapter.left)
    bare_updates = [naming.plain(key) for key in updates]
    _, prefix = naming.extra_prefix(bare_updates, targets)
    _, base_prefix = naming.extra_prefix(targets, set(bare_updates))

    def target_of(key: str) -> str | None:
        bare = naming.plain(key.replace(".modules_to_save.default", "").replace(".modules_to_save", ""))
        return targets.get(bare) or targets.get(bare.removeprefix(prefix)) or targets.get(base_prefix + bare)

    applied, matches = {}, []
    for weight, (down, up) in updates.items():
        target = target_of(weight)
        if target and (
            operand := updated(base.left[target], adapter.left[down].tensor, adapter.left[up].tensor, adapter.config)
        ):
            applied[target] = operand
            del adapter.left[down], adapter.left[up]
    replaced = {target: adapter.left.pop(key) for key in list(adapter.left) if (target := target_of(key))}
    for key in list(base.left):
        operand = base.left.pop(key)
        other = applied.get(key) or replaced.get(key) or replace(operand, transforms=("not in the adapter",))
        matches.append((operand, other))
    return matches
