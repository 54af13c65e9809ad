"""A LoRA adapter, seen as the base model with its update applied."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from inspector.checkpoint.tensor import Tensor
from inspector.core.dtypes import DTYPES, Array
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.views import Remembered
from inspector.core.windows import Window, whole
from inspector.models import adapters, naming
from inspector.operations.diff.operand import Computed, Match, Operand, as_float64
from inspector.operations.diff.side import Side

ADAPTER_SCALE = Rule(
    "adapter-scale",
    "warning",
    "values",
    "An adapter's config gives no alpha, or asks for DoRA.",
    "The size of its update is not the real one.",
)


def updated(base: Operand, module: str, down: Tensor, up: Tensor, config: Mapping[str, Any]) -> Operand | None:
    """None if the factors do not fit the base's weight."""
    if not down.ndim == up.ndim == 2 or down.shape[0] != up.shape[1]:
        return None
    update = (up.shape[0], down.shape[1])
    of_embedding = (factor := adapters.factor(down.name)) is not None and factor.of_embedding
    flipped = of_embedding or update != base.shape or (update[0] == update[1] and config.get("fan_in_fan_out"))
    if base.shape != (update[::-1] if flipped else update):
        return None
    scale = adapters.scaling(config, module, down.shape[0])
    scale = 1.0 if scale is None else scale
    kept_down, kept_up = Remembered(down.values), Remembered(up.values)

    def add(values: Array, window: Window, job: Job) -> Array:
        outputs, inputs = (slice(axis.start, axis.stop, axis.step) for axis in (window[::-1] if flipped else window))
        left, right = kept_up.read(whole(up.shape), job)[outputs], kept_down.read(whole(down.shape), job)[:, inputs]
        delta = scale * (left.astype(float) @ right.astype(float))
        total: Array = as_float64(values) + (delta.T if flipped else delta)
        return total

    transform = f"LoRA update of rank {down.shape[0]}, × {scale:g}"
    return Operand(up, Computed(base.values, add, DTYPES["F64"]), transforms=(transform,), source=base.tensor)


def caveats(adapter: Side) -> Iterator[Finding]:
    if adapters.scaling(adapter.config, "", 1) is None or adapter.config.get("use_dora"):
        message = (
            "The update is shown as plain B·A: "
            "adapter_config.json gives no lora_alpha, or asks for DoRA, which is not applied."
        )
        yield ADAPTER_SCALE.found(message)


def apply(sides: Sequence[Side]) -> tuple[list[Match], list[Finding]]:
    """Where one side is an adapter, takes the pairs of the base's tensors and what it makes of them."""
    is_adapter = [adapters.is_adapter(side.left) for side in sides]
    if is_adapter[0] == is_adapter[1]:
        return [], []
    which = is_adapter.index(True)
    matches = [Match(*(pair if which else pair[::-1])) for pair in take_pairs(sides[1 - which], sides[which])]
    return matches, list(caveats(sides[which])) if matches else []


def take_pairs(base: Side, adapter: Side) -> list[tuple[Operand, Operand]]:
    """Each tensor of the base, and what the adapter makes of it. Nothing if no part of it fits the base."""
    targets = {naming.plain(key): key for key in base.left}
    updates = adapters.pairs(adapter.left)
    bare_updates = [naming.plain(f"{module}.weight") for module in updates]
    _, prefix = naming.extra_prefix(bare_updates, targets)
    _, base_prefix = naming.extra_prefix(targets, set(bare_updates))

    def target_of(key: str) -> str | None:
        bare = naming.plain(key.replace(".modules_to_save.default", "").replace(".modules_to_save", ""))
        return targets.get(bare) or targets.get(bare.removeprefix(prefix)) or targets.get(base_prefix + bare)

    applied = {}
    for module, (down, up) in updates.items():
        target, factors = target_of(f"{module}.weight"), (adapter.left[down].tensor, adapter.left[up].tensor)
        if target and (operand := updated(base.left[target], module, *factors, adapter.config)):
            applied[target] = operand
            del adapter.left[down], adapter.left[up]
    changed = {target: adapter.left.pop(key) for key in list(adapter.left) if (target := target_of(key))} | applied
    if not changed:
        return []
    originals, base.left = base.left, {}
    unchanged = ("not in the adapter",)
    return [(each, changed.get(key) or replace(each, transforms=unchanged)) for key, each in originals.items()]
