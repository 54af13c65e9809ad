"""Which settings two sides can be compared by."""

import posixpath
from collections.abc import Iterator
from typing import Any

from inspector.models.fit import Undecided
from inspector.operations.check.result import absent, skipped
from inspector.operations.diff.companions import across_formats, adapter_configs, configs
from inspector.operations.diff.companions.configs import Completer
from inspector.operations.diff.companions.side import ADAPTER_CONFIG, CONFIG, PARAMS, Side, only_in
from inspector.operations.diff.companions.values import Outcome


def compare(a: Side, b: Side, complete: Completer) -> Iterator[Outcome]:
    if a.is_adapter != b.is_adapter:
        yield absent("settings", "an adapter runs with the settings of its base")
        return
    holders = [side for side in (a, b) if _has_settings(side)]
    if not holders:
        yield absent("settings", "neither side has a config")
    elif len(holders) == 1:
        yield from _one_sided(holders[0], b if holders[0] is a else a)
    elif a.is_adapter:
        yield from adapter_configs.compare(a, b)
    elif a.gguf and b.gguf:
        yield from across_formats.between_ggufs(a, b)
    elif a.is_projector or b.is_projector or bool(a.parts) != bool(b.parts):
        yield skipped("settings", "one side is only a part of the other")
    elif a.gguf or b.gguf:
        yield from across_formats.with_gguf(a, b, complete)
    elif a.parts:
        nobody = Undecided("only diffusers knows the defaults")
        yield from configs.compare(a, b, _of_pipeline(a), _of_pipeline(b), lambda _: nobody)
    elif PARAMS in (a.config_file, b.config_file) and a.document(a.config_file) != b.document(b.config_file):
        yield from across_formats.with_params(a, b, complete)
    else:
        yield from configs.compare(a, b, a.document(a.config_file), b.document(b.config_file), complete)


def _has_settings(side: Side) -> bool:
    if side.is_adapter:
        return adapter_configs.has_settings(side)
    if side.gguf:
        # Some tools use GGUF as a mere container of tensors.
        return (
            side.is_projector or f"{side.gguf.metadata.get('general.architecture')}.block_count" in side.gguf.metadata
        )
    return bool(side.parts or side.config_file)


def _one_sided(holder: Side, other: Side) -> Iterator[Outcome]:
    if reason := other.why_unknown:
        yield skipped("settings", reason)
        return
    if not other.gguf:
        name = ADAPTER_CONFIG if holder.is_adapter else holder.config_file
        yield only_in(holder, name or "a model's settings")
    yield skipped("settings", f"{other.label} has none")


def _of_pipeline(side: Side) -> dict[str, Any]:
    files = {part: posixpath.join(part, CONFIG) for part in side.parts} | {
        "scheduler": "scheduler/scheduler_config.json"
    }
    found = {part: dict(side.document(file)) for part, file in files.items()}
    return {part: config | {"class": config.get("_class_name")} for part, config in found.items()}
