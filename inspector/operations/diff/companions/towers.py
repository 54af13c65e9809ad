"""The settings of a vision tower, in the original's files and in an mmproj file."""

from collections.abc import Iterator, Mapping
from typing import Any

from inspector.models import rope
from inspector.models.text.token_lists import items
from inspector.operations.check.result import examined
from inspector.operations.diff.companions import processing, values
from inspector.operations.diff.companions.side import CONFIG, Side
from inspector.operations.diff.companions.values import Outcome, Settings
from inspector.operations.diff.matching import mmproj

_PREFIX = "clip.vision."
_IN_VISION_CONFIG = {
    "attention.head_count": ("num_attention_heads", "num_heads"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "norm_eps"),
    "block_count": ("num_hidden_layers", "depth"),
    "patch_size": ("patch_size",),
    "image_size": ("image_size",),
    "spatial_merge_size": ("spatial_merge_size",),
}
_IN_CONFIG = {"spatial_merge_size": "spatial_merge_size", "projector.scale_factor": "scale_factor"}


def compare(a: Side, b: Side) -> Iterator[Outcome]:
    """Pairing says which file it took, or that there is none."""
    if bool(a.gguf) == bool(b.gguf):
        return
    converted, original = (a, b) if a.gguf else (b, a)
    config = original.document(CONFIG)
    if not isinstance(config.get("vision_config"), dict):
        return
    found = (
        converted.checkpoint if converted.is_projector else mmproj.find(original.checkpoint, converted.checkpoint)[0]
    )
    if not found:
        return
    metadata = found.files.manifests[0].metadata
    wanted = {_PREFIX + key: value for key, value in _wanted(config, processing.preprocessor(original)).items()}
    ours, theirs = Settings(original.label, "", wanted), Settings(converted.label, "", metadata)
    left, right = (theirs, ours) if a.gguf else (ours, theirs)
    shared = wanted.keys() & metadata.keys()
    yield from values.report(values.differing(left, right, shared), left, right)
    if shared and converted.is_projector:
        yield examined("settings", f"the {len(shared)} of the vision tower that both formats know agree")


def _wanted(config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> dict[str, Any]:
    vision = config["vision_config"]
    given = [(key, config.get(name)) for key, name in _IN_CONFIG.items()]
    given += [(key, vision.get(name)) for key, spellings in _IN_VISION_CONFIG.items() for name in spellings]
    found: dict[str, Any] = {key: value for key, value in given if rope.is_positive(value)}
    return found | {key: preprocessor[key] for key in ("image_mean", "image_std") if items(preprocessor.get(key))}
