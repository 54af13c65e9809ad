"""The parameters that an optimiser may have trained, in the order of their model."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from inspector import formats
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.manifest import Entry, Shape
from inspector.errors import InspectorError, is_damage
from inspector.models import training_state
from inspector.models.authority import Transformers
from inspector.models.fit import Refusal, Undecided

_NEVER_TRAINED = re.compile(r"(^|[._])ema($|[._])|(^|\.)(running_(mean|var)|num_batches_tracked)$", re.IGNORECASE)
_ORDERED_FILES = ("pytorch_model.bin", "adapter_model.bin", "model.pt", "model.pth")


@dataclass(frozen=True)
class Owners:
    """`by_trainer` says that transformers' Trainer made the groups, and so kept biases out of the first of two."""

    shapes: Mapping[str, Shape]
    is_same_file: bool = False
    by_trainer: bool = False


def find(checkpoint: Checkpoint, file: str, entries: Iterable[Entry]) -> Owners | Undecided:
    """`entries` are those of the `file` that holds the optimiser."""
    if shapes := _parameters(entries):
        return _if_ordered(Owners(shapes, is_same_file=True))
    files, folder = checkpoint.files, posixpath.dirname(file)

    def has(name: str) -> bool:
        return files.source.has(posixpath.join(folder, name), checkpoint.job)

    # Over plain HTTP each look beside the file is a request, and beside another name a model may be any.
    if not files.source.complete or not posixpath.basename(file).startswith("optim"):
        return Undecided("the file holds no model")
    by_trainer = has("trainer_state.json")
    for name in filter(has, _ORDERED_FILES):
        try:
            beside = formats.parse(files.header(posixpath.join(folder, name)))
        except InspectorError as error:
            if not is_damage(error):
                raise
            return Undecided(f"{name} cannot be read")
        return _if_ordered(Owners(_parameters(beside.entries), by_trainer=by_trainer))
    if has("adapter_config.json"):
        return Undecided("an adapter's safetensors file does not keep the order of its parameters")
    config = files.document(posixpath.join(folder, "config.json"))
    if not isinstance(config.get("model_type"), str) or "AutoModel" in str(config.get("auto_map")):
        return Undecided("no file beside it, and no config for transformers, gives the order of the parameters")
    with Transformers() as authority:
        answer = authority.consult(
            {"parameters_of": config}, "for the order of parameters", files.cache, checkpoint.job
        )
    if isinstance(answer, Refusal):
        return Undecided(f"transformers refuses the config beside it ({answer.cause})")
    if isinstance(answer, Undecided):
        return answer
    return Owners({name: tuple(shape) for name, shape in answer["parameters"]}, by_trainer=by_trainer)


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
