"""The model that an adapter's config names, from its headers alone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.manifest import Shape
from inspector.errors import ChangedError, InspectorError, SourceError, is_damage
from inspector.models import families
from inspector.models.adapting import base_source
from inspector.models.fit import Fit, Undecided
from inspector.operations.check.subject import Subject


@dataclass(frozen=True)
class BaseModel:
    """`weights` has the shape of each module's weight, under the module's stored name."""

    name: str
    config: Mapping[str, Any]
    weights: Mapping[str, Shape]

    @property
    def has_head(self) -> bool:
        return bool(re.search("For[A-Z]|Head", str(self.config.get("architectures"))))


def read(subject: Subject, config: Mapping[str, Any]) -> BaseModel | Undecided:
    name, adapter = config.get("base_model_name_or_path"), subject.checkpoint
    if not isinstance(name, str) or not name.strip():
        return Undecided("its config names no base")
    try:
        if not (source := base_source.find(adapter, name, config.get("revision"))):
            return Undecided(f"its base, {name[:200]}, is neither a Hub repo nor a folder that may be opened from here")
        try:
            base = Checkpoint.open(source, adapter.access, adapter.job)
            whole = Subject(base, base.listing(), subject.transformers)
            base_config = whole.document("config.json")
            source.confirm_unchanged()
        finally:
            source.close()
    except InspectorError as error:
        if isinstance(error, ChangedError) or not (isinstance(error, SourceError) or is_damage(error)):
            raise
        return Undecided(f"its base cannot be opened: {str(error).splitlines()[0].rstrip('.:')}")
    if not base_config or not whole.is_whole_model or whole.undecoded:
        return Undecided(f"its base, {name}, is not a whole transformers model whose shapes are known")
    return BaseModel(name, base_config, _weights({name: info.shape for name, info in whole.tensors.items()}))


def as_loaded(base: BaseModel, subject: Subject) -> Mapping[str, Shape] | Undecided:
    """The weights under their names in the loaded model, since transformers renames some."""
    if base.config.get("auto_map"):
        return Undecided("the base's own code is never run here")
    model_type = str(base.config.get("model_type"))
    blueprint = families.of(model_type).blueprints.get(model_type)
    # Of a checkpoint with none of its tensors, all are missing. A blueprint answers in the prefix that it is shown.
    known = blueprint.fit(base.config, {blueprint.prefix: ()}) if blueprint else None
    answer = known or subject.transformers.ask(base.config, {}, False, subject.files.cache, subject.checkpoint.job)
    if isinstance(answer, Fit):
        return _weights(answer.missing)
    return answer if isinstance(answer, Undecided) else Undecided("transformers refuses the base's config")


def _weights(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    return {name.removesuffix(".weight"): shape for name, shape in shapes.items() if name.endswith(".weight")}
