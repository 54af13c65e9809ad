"""A vision tower, which llama.cpp's converter moves to an mmproj file beside the language model."""

import difflib
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from inspector.checkpoint.binding import Binder
from inspector.checkpoint.catalog import Catalog
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.discovery import weight_sets
from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.errors import FormatError, InspectorError, MissingFileError, is_damage
from inspector.models import anatomy, families, naming
from inspector.models.family import PERMUTATION
from inspector.models.llama_cpp.transforms import Tower
from inspector.operations.diff.matching import converted
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Operand

TOWER_NOT_COMPARED = Rule(
    "tower-not-compared",
    "warning",
    "values",
    "One tower of a multimodal model was not compared, since the converter puts it in another file or in none.",
    "The verdict says nothing about that tower. A GGUF's is compared if its mmproj file lies beside it.",
    gap="partial",
)
MMPROJ_COMPARED = Rule(
    "mmproj-compared",
    "note",
    "values",
    "The vision tower was compared with an mmproj file beside the GGUF.",
    "That file was chosen by its name and header. To compare another, name it in place of the GGUF.",
)

ARCHITECTURE = "clip"
_IN_TOWER = re.compile(
    r"(^|\.)(visual|(vision|audio)_(tower|model|encoder)|multi_?modal_projector|connector|embed_(vision|audio))\."
    r"|(^|\.)(vision_language_adapter|patch_merger|pre_mm_projector_norm)\.|(^|\.)image_newline$"
)
_DEEPSTACK = re.compile(r"v\.deepstack\.(\d+)\.(.+)")
_MOST_OPENED = 8


def take_tower(original: Side) -> dict[str, Operand]:
    """Out of the way of the language model's names, which some of its own resemble."""
    return {key: original.left.pop(key) for key in list(original.left) if _IN_TOWER.search(key)}


def pair_beside(tower: dict[str, Operand], repeater: converted.Repeater) -> Iterator[Finding]:
    """Add the tower to both sides, if its file is found and understood."""
    original, model = repeater.original, repeater.converted
    found, why = find(original.checkpoint, model.checkpoint)
    if not found or not (record := _record(found)):
        yield _not_compared(original, tower, why)
        return
    path = found.files.chosen[0]
    for name in found.names:
        with suppress(FormatError, MissingFileError):
            if name not in model.all:
                model.left[name] = model.all[name] = Operand.of(found[name])
    yield from (replace(each, message=f"In {path}: {each.message}") for each in found.findings)
    yield MMPROJ_COMPARED.found(f"The vision tower was compared with {path}.")
    yield from _pair(record, tower, _metadata(found), repeater)


def pair_alone(tower: dict[str, Operand], repeater: converted.Repeater) -> Iterator[Finding]:
    """The user named the mmproj file itself."""
    original, mmproj = repeater.original, repeater.converted
    record = _record(mmproj.checkpoint)
    assert record
    original.rekey(naming.gguf_namer("llama", original.left))
    language = list(original.left)
    yield from _pair(record, tower, _metadata(mmproj.checkpoint), repeater)
    if aside := original.set_aside(language):
        count = words.plural(len(aside), "tensor")
        yield _about(aside, f"The language model ({count}) was not compared. Name its GGUF to compare both.")


def dropped_by_mlx(original: Side, other: Side) -> Iterator[Finding]:
    """mlx-lm converts only the language model. A conversion that has any of the tower must have all of it."""
    is_mlx = other.checkpoint.files.manifests[0].metadata.get("format") == "mlx" and other.checkpoint.has_all_files
    if is_mlx and not any(map(_IN_TOWER.search, other.left)) and (tower := take_tower(original)):
        yield _not_compared(original, tower, "mlx-lm leaves it out")


def is_understood(mmproj: Side) -> bool:
    return bool(_record(mmproj.checkpoint))


def _not_compared(original: Side, tower: Mapping[str, Operand], why: str) -> Finding:
    stored = [each.name for each in tower.values()]
    original.expected += stored
    kinds = " and ".join(sorted({"audio" if "audio" in key else "vision" for key in tower}, reverse=True))
    return _about(stored, f"The {kinds} tower ({words.plural(len(stored), 'tensor')}) was not compared: {why}.")


def _about(stored: list[str], message: str) -> Finding:
    """It names its tensors, so that a pattern which leaves them out leaves it out too."""
    return TOWER_NOT_COMPARED.found(message, stored[0], others=stored[1:])


def _metadata(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return checkpoint.files.manifests[0].metadata


def _projector(checkpoint: Checkpoint) -> str:
    metadata = _metadata(checkpoint)
    return str(metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type") or "unnamed")


def _record(checkpoint: Checkpoint) -> Tower | None:
    towers = (family.tower for family in families.FAMILIES if family.tower)
    return next((tower for tower in towers if tower.projector == _projector(checkpoint)), None)


def find(original: Checkpoint, checkpoint: Checkpoint) -> tuple[Checkpoint | None, str]:
    """The best mmproj file that fits, or why there is none. A folder may hold those of several models."""
    files = checkpoint.files
    own = files.chosen[0]
    listing = {path for folder in {posixpath.dirname(own), ""} for path in files.source.listing(folder)}
    named = [each for each in weight_sets(listing) if re.search(r"(?i)mmproj.*\.gguf$", each.plain_name)]

    def likeness(path: str) -> tuple[bool, float]:
        ratio = difflib.SequenceMatcher(None, own.lower(), path.lower().replace("mmproj", "")).ratio()
        return posixpath.dirname(path) == posixpath.dirname(own), ratio

    fitting, reasons = [], []
    for weights in sorted(named, key=lambda each: likeness(each.path), reverse=True)[:_MOST_OPENED]:
        try:
            catalog = Catalog(files.source, (weights,), files.cache, checkpoint.job)
        except InspectorError as error:
            if not is_damage(error):
                raise
            reasons.append(f"{weights.path} cannot be read")
            continue
        candidate = replace(checkpoint, catalog=catalog, binder=Binder(catalog))
        if misfit := _misfit(candidate, original, checkpoint):
            reasons.append(f"{weights.path} {misfit}")
        else:
            fitting.append(candidate)
    title = _metadata(checkpoint).get("general.name")
    best = max(fitting, key=lambda each: _metadata(each).get("general.name") == title, default=None)
    return best, "; ".join(reasons) or "no mmproj file lies beside the GGUF. Put it there to check it"


def _misfit(candidate: Checkpoint, original: Checkpoint, model: Checkpoint) -> str:
    if not (record := _record(candidate)):
        return f"has a projector of a kind ({_projector(candidate)}) whose conversion is not known"
    if (own := families.of(anatomy.settings(original).get("model_type")).tower) and own is not record:
        return f"has another model's projector ({record.projector})"
    width, hidden = _metadata(candidate).get("clip.vision.projection_dim"), anatomy.settings(model).get("hidden_size")
    return f"is for a model {width} wide, not {hidden}" if width and hidden and width != hidden else ""


def _pair(
    record: Tower, tower: dict[str, Operand], metadata: Mapping[str, Any], repeater: converted.Repeater
) -> Iterator[Finding]:
    original, model = repeater.original, repeater.converted
    vision = original.config.get("vision_config")
    vision = vision if isinstance(vision, dict) else {}
    namer, tapped = naming.mmproj_namer(record, [*tower, *model.left]), _tapped_layers(vision, model)

    def gguf_name(key: str) -> str | None:
        name = namer(key) if key in tower else None
        if (found := _DEEPSTACK.fullmatch(name or "")) and int(found[1]) < len(tapped):
            return f"v.deepstack.{tapped[int(found[1])]}.{found[2]}"
        return name

    original.left |= tower
    original.rekey(gguf_name)
    if record.swapped_once:
        _unswap(model, metadata.get("clip.vision.embedding_length"))
    yield from converted.drop(record.drops, original, model)
    # Mistral's own files have Q and K in GGUF's order.
    needed = [each for each in record.transforms if each.label != PERMUTATION or original.dialect != "native"]
    yield from replace(repeater, sizes=converted.sizes_of(vision, metadata, "clip.vision")).repeat(needed)


def _tapped_layers(vision: Mapping[str, Any], model: Side) -> list[Any]:
    """Qwen3-VL numbers its extra mergers from zero, and an mmproj file by the layers that feed them."""
    if isinstance(listed := vision.get("deepstack_visual_indexes"), list):
        return listed
    return sorted({names.counters(key)[0] for key in model.left if _DEEPSTACK.fullmatch(key) and names.counters(key)})


def _unswap(model: Side, width: object) -> None:
    """As llama.cpp does: where `ffn_down` reads the tower's own width, it is really `ffn_up`."""
    for key in [key for key in model.left if re.fullmatch(r"v\.blk\.\d+\.ffn_down\.weight", key)]:
        if model.left[key].shape[-1:] != (width,) or model.left[key].shape[0] == width:
            continue
        for down in (key, key.replace(".weight", ".bias")):
            up = down.replace("ffn_down", "ffn_up")
            moved = {new: model.left.pop(old) for old, new in ((down, up), (up, down)) if old in model.left}
            model.left |= {new: each.through(each.values, "early names of up and down") for new, each in moved.items()}
