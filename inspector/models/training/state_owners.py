"""The parameters that an optimiser may have trained, in the order of their model."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from inspector import formats
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.manifest import Entry, Shape
from inspector.errors import FormatError, InspectorError, SourceError, is_damage
from inspector.models.adapting import base_source
from inspector.models.authority import Transformers
from inspector.models.fit import Refusal, Undecided
from inspector.models.training import training_state
from inspector.sources.documents import parse_object, read_document

_NEVER_TRAINED = re.compile(r"(^|[._])ema($|[._])|(^|\.)(running_(mean|var)|num_batches_tracked)$", re.IGNORECASE)
_ORDERED_FILES = ("pytorch_model.bin", "adapter_model.bin", "model.pt", "model.pth")
_ADAPTER = "adapter_model.safetensors"
_PARTS = (
    *("weight", "bias", "base_layer.weight", "base_layer.bias", "lora_A.weight", "lora_B.weight", "lora_B.bias"),
    *("lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"),
)
"""In the order of PEFT's layers."""
_ADAPTED = re.compile(rf"base_model\.model\.(?P<module>.+?)\.(?P<part>{'|'.join(map(re.escape, _PARTS))})")


@dataclass(frozen=True)
class Owners:
    """`by_trainer` says that transformers' Trainer saved the folder."""

    shapes: Mapping[str, Shape]
    is_same_file: bool = False
    by_trainer: bool = False


def find(checkpoint: Checkpoint, file: str, entries: Sequence[Entry]) -> Owners | Undecided:
    """`entries` are those of the `file` that holds the optimiser."""
    if shapes := _parameters(entries):
        # verl's ranks have a file for the model and one for the optimiser.
        of_model = {part.file for entry in entries if entry.name in shapes for part in entry.ranges}
        of_state = (part.file for entry in entries if training_state.is_state(entry.name) for part in entry.ranges)
        return _if_ordered(Owners(shapes, is_same_file=not of_model.isdisjoint(of_state)))
    files, folder = checkpoint.files, posixpath.dirname(file)

    def has(name: str) -> bool:
        return files.source.has(posixpath.join(folder, name), checkpoint.job)

    # Over plain HTTP each look beside the file is a request, and beside another name a model may be any.
    if not files.source.complete or not posixpath.basename(file).startswith("optim"):
        return Undecided("the file holds no model")
    by_trainer = has("trainer_state.json")
    for name in filter(has, _ORDERED_FILES):
        beside = _entries(checkpoint, posixpath.join(folder, name))
        if isinstance(beside, Undecided):
            return beside
        return _if_ordered(Owners(_parameters(beside), by_trainer=by_trainer))
    if has(_ADAPTER):
        ordered = _of_adapter(checkpoint, folder)
    else:
        ordered = _of_config(checkpoint, files.document(posixpath.join(folder, "config.json")))
    return ordered if isinstance(ordered, Undecided) else Owners(ordered, by_trainer=by_trainer)


def _entries(checkpoint: Checkpoint, path: str) -> Sequence[Entry] | Undecided:
    try:
        return formats.parse(checkpoint.files.header(path)).entries
    except InspectorError as error:
        if not is_damage(error):
            raise
        return Undecided(f"{posixpath.basename(path)} cannot be read")


def _of_config(checkpoint: Checkpoint, config: Mapping[str, Any]) -> dict[str, Shape] | Undecided:
    """safetensors sorts its tensors, so only the model's code knows their order."""
    if not isinstance(config.get("model_type"), str) or "AutoModel" in str(config.get("auto_map")):
        return Undecided("no file beside it, and no config for transformers, gives the order of the parameters")
    with Transformers() as authority:
        question, cache = {"parameters_of": config}, checkpoint.files.cache
        answer = authority.consult(question, "for the order of parameters", cache, checkpoint.job)
    if isinstance(answer, Refusal):
        return Undecided(f"transformers refuses the model's config ({answer.cause})")
    return answer if isinstance(answer, Undecided) else {name: tuple(shape) for name, shape in answer["parameters"]}


def _of_adapter(checkpoint: Checkpoint, folder: str) -> dict[str, Shape] | Undecided:
    """LoRA's parts follow the order of the base's modules."""
    entries = _entries(checkpoint, posixpath.join(folder, _ADAPTER))
    if isinstance(entries, Undecided):
        return entries
    config = _base_config(checkpoint, checkpoint.files.document(posixpath.join(folder, "adapter_config.json")))
    if not config:
        return Undecided("the order is that of the adapter's base, whose config cannot be read")
    if isinstance(base := _of_config(checkpoint, {**config, "tie_word_embeddings": False}), Undecided):
        return base
    modules = {name.rpartition(".")[0]: place for place, name in enumerate(base)}
    places = {}
    for entry in entries:
        match = _ADAPTED.fullmatch(entry.name)
        if not match or match["module"] not in modules:
            return Undecided(f"it is not known where {entry.name} stands in the order of the adapter's base")
        places[entry.name] = modules[match["module"]], _PARTS.index(match["part"])
    return {entry.name: entry.shape for entry in sorted(entries, key=lambda entry: places[entry.name])}


def _base_config(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Empty if the base is out of reach: the state is still worth opening."""
    name = settings.get("base_model_name_or_path")
    with suppress(SourceError, FormatError):
        if isinstance(name, str) and name and (source := base_source.find(checkpoint, name, settings.get("revision"))):
            with closing(source):
                if source.has("config.json", checkpoint.job):
                    content = read_document(source.file("config.json"), checkpoint.files.cache, checkpoint.job)
                    return parse_object("config.json", content)
    return {}


def _parameters(entries: Iterable[Entry]) -> dict[str, Shape]:
    """Tied weights count once, under their first name. Buffers that cannot be told from parameters stay in."""
    places: dict[object, Entry] = {}
    for entry in entries:
        may_be_trained = entry.dtype.kind not in ("int", "bool") and not _NEVER_TRAINED.search(entry.name)
        if may_be_trained and not training_state.is_state(entry.name):
            is_placed = entry.nbytes and not entry.problem
            places.setdefault(entry._replace(name="") if is_placed else entry.name, entry)
    return {entry.name: entry.shape for entry in places.values()}


def _if_ordered(owners: Owners) -> Owners | Undecided:
    listed = list(owners.shapes)
    if listed == sorted(listed) and len({re.sub(r"\d+", "", name) for name in listed}) > 2:
        return Undecided("the model's tensors were sorted by name, so their own order is lost")
    return owners
