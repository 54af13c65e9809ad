"""A checkpoint's names, held against the model that transformers builds from its config."""

import re
from dataclasses import dataclass
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import names, optional
from inspector.core.manifest import Shape
from inspector.errors import SourceError
from inspector.models import anatomy, naming
from inspector.models.transformers_version import outdated
from inspector.operations.diff import fused


@dataclass(frozen=True)
class Mismatch:
    name: str
    stored: Shape
    expected: Shape


@dataclass(frozen=True)
class Expectation:
    """`stored_as` maps a parameter's name in transformers to the stored tensor's, where they differ."""

    model: str
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    mismatched: tuple[Mismatch, ...]
    stored_as: dict[str, str]


def _build(checkpoint: Checkpoint) -> Any:
    """On the meta device, from transformers' own classes only: no weights are read and no remote code is run."""
    transformers = optional.require("transformers", None, "Checking names against transformers")
    import torch

    settings = {
        key: value
        for key, value in checkpoint.config.items()
        if key not in ("quantization_config", "auto_map") and not key.startswith("_") and "implementation" not in key
    }
    try:
        config = transformers.AutoConfig.for_model(**settings)
        kind = getattr(transformers, str((settings.get("architectures") or [""])[0]), None)
        with torch.device("meta"):
            if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
                return kind(config)
            return transformers.AutoModel.from_config(config, trust_remote_code=False)
    except Exception as error:  # A config can be wrong in any way at all.
        said = " ".join(str(error).split())[:200]
        cause = said if "model_type" in settings else "it has no config.json with a model_type"
        hint = outdated(settings.get("transformers_version"), transformers.__version__)
        raise SourceError(f"transformers cannot build {checkpoint.title}: {cause}. {hint}".strip()) from error


def check(checkpoint: Checkpoint) -> Expectation:
    model = _build(checkpoint)
    wanted = model.state_dict(keep_vars=True)
    stored = {info.name: info.shape for info in checkpoint.listing().tensors}

    def key(name: str) -> str:
        bare = naming.plain(name).removeprefix(f"{model.base_model_prefix}.")
        return naming.plain(bare.replace("language_model.model.", "language_model."))

    def expert_layers(listed: Any) -> set[tuple[int, ...]]:
        return {names.counters(name)[:1] for name in listed if fused.is_expert(name)}

    by_key = {key(name): name for name in stored}
    found = {
        name: name if name in stored else by_key[key(name)] for name in wanted if name in stored or key(name) in by_key
    }
    tied = {id(wanted[name]): source for name, source in found.items()}
    found |= {name: tied[id(value)] for name, value in wanted.items() if name not in found and id(value) in tied}
    missing, unexpected = [name for name in wanted if name not in found], stored.keys() - set(found.values())
    # transformers stacks the experts of a layer as it loads them.
    restacked = expert_layers(missing) & expert_layers(unexpected)
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()

    def counts(name: str) -> bool:
        return not (fused.is_expert(name) and names.counters(name)[:1] in restacked)

    def is_harmless(name: str) -> bool:
        return anatomy.is_buffer(name) or names.is_auxiliary(name) or any(re.search(each, name) for each in ignored)

    return Expectation(
        model=type(model).__name__,
        missing=tuple(filter(counts, missing)),
        unexpected=tuple(names.natural_sorted(name for name in unexpected if counts(name) and not is_harmless(name))),
        mismatched=tuple(
            Mismatch(name, stored[source], tuple(wanted[name].shape))
            for name, source in found.items()
            if stored[source] != tuple(wanted[name].shape)
        ),
        stored_as={name: source for name, source in found.items() if name != source},
    )
