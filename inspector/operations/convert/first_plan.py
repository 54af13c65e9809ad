"""The source as a plan: every tensor as it is stored, and the companions as they are."""

import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.core import words
from inspector.core.torch_types import torch_form
from inspector.models import naming
from inspector.operations.convert import companions
from inspector.operations.convert.plan import Component, Plan, Planned

_SAFETENSORS = "safetensors"


def planned(tensor: Tensor, part_of: str | None = None) -> Planned:
    return Planned(tensor, torch_form(tensor.full.dtype, tensor.shape).stored, part_of)


def of(checkpoint: Checkpoint) -> Plan:
    source = checkpoint.as_stored(False)
    source.files.read_headers()
    components = tuple(_components(source))
    files, left = companions.of(source, is_pipeline=bool(components[0].folder))
    metadata = {each.prefix: _metadata(source, each) for each in components}
    plan = Plan(source, dict(_tensors(source)), files, (), components, metadata)
    if formats := sorted({each.format for each in source.files.manifests if each.parser != _SAFETENSORS}):
        graph = ", without the graph" if source.files.format.holds_graph else ""
        plan = plan.noting("format", f"Changed the format from {words.listed(formats)} to safetensors{graph}.")
    if left := [path for path in left if not path.endswith(".index.json")]:
        plan = plan.noting("files", f"Left behind {words.some(left)}.", left)
    return plan


def _tensors(source: Checkpoint) -> Iterator[tuple[str, Planned]]:
    stored = source.as_stored()
    for info in source.listing().tensors:
        if info.parts and not source.files.format.holds_graph and all(part in stored for part in info.parts):
            yield from ((part, planned(stored[part], info.name)) for part in info.parts)
        else:
            yield info.name, planned(source[info.name])


def is_pipeline(source: Checkpoint) -> bool:
    return bool(next(_components(source)).folder)


def _components(source: Checkpoint) -> Iterator[Component]:
    target = source.files.source.target
    if target not in source.files.chosen and source.files.document(posixpath.join(target, "model_index.json")):
        inner = {posixpath.basename(posixpath.dirname(path)): path for path in source.files.chosen}
        if "" not in inner:
            yield from (Component(_stem(path), folder, f"{folder}.") for folder, path in inner.items())
            return
    yield Component("consolidated" if naming.is_native(source.names) else _stem(source.files.chosen[0]))


def _stem(path: str) -> str:
    """PEFT and diffusers look for names of their own."""
    name = posixpath.basename(path)
    return next((stem for stem in ("adapter_model", "diffusion_pytorch_model") if name.startswith(stem)), "model")


def _metadata(source: Checkpoint, component: Component) -> dict[str, str]:
    """What the shards agree on. A pickle's own fields are no text, and a distributed save's describe its pieces."""
    said: list[Mapping[str, Any]] = [
        each.metadata
        for each in source.files.manifests
        if each.parser == _SAFETENSORS
        and (not component.folder or posixpath.basename(posixpath.dirname(each.file)) == component.folder)
    ]
    merged = {key: value for each in said for key, value in each.items() if isinstance(value, str)}
    kept = {key: value for key, value in merged.items() if all(each.get(key, value) == value for each in said)}
    kept.pop("DCP_SHARDING_INFO", None)
    return kept | {"format": "mlx" if kept.get("format") == "mlx" else "pt"}
