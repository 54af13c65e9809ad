"""A GGUF whose metadata llama.cpp refuses is not the same as a model that runs."""

from collections.abc import Iterator
from dataclasses import replace

from inspector.core.findings import Finding
from inspector.formats.gguf.fields import Metadata
from inspector.models import families
from inspector.models.authority import Transformers
from inspector.models.llama_cpp import gguf_keys
from inspector.operations.diff.companions.side import Side


def compare(a: Side, b: Side, transformers: Transformers) -> Iterator[Finding]:
    """A fault that both have is no difference."""
    first, second = _faults(a, transformers), _faults(b, transformers)
    for side, own, other in ((a, first, second), (b, second, first)):
        for fault in own:
            if fault not in other:
                yield replace(fault, message=f"llama.cpp would refuse {side.label}: {fault.message}")


def _faults(side: Side, transformers: Transformers) -> list[Finding]:
    if not (side.gguf and isinstance(side.gguf.metadata, Metadata) and _is_suspect(side.gguf.metadata)):
        return []
    if not any(name.startswith("blk.") for name in side.checkpoint.names):
        return []
    from inspector.operations.check import gguf_loading
    from inspector.operations.check.subject import Subject

    codes = (gguf_loading.MISSING_KEY.code, gguf_loading.BAD_KEY.code)
    outcomes = gguf_loading.examine(Subject(side.checkpoint, side.checkpoint.listing(), transformers))
    return [each for each in outcomes if isinstance(each, Finding) and each.check in codes]


def _is_suspect(metadata: Metadata) -> bool:
    """The whole examination reads the vocabulary again, so it is spared where the keys look sound."""
    if gguf_keys.TOKENS not in metadata:
        return False  # It is for another runtime.
    architecture = str(metadata.get("general.architecture"))
    family = families.of(architecture)
    needs = family.gguf_needs if family.gguf == architecture else None
    types = gguf_keys.types(architecture, needs)
    return (
        any(key not in metadata for key in gguf_keys.required(architecture, needs))
        or any(metadata.types.get(key, wanted) != wanted for key, wanted in types.items())
        or metadata.get(f"{architecture}.rope.scaling.type", "none") not in gguf_keys.ROPE_SCALINGS
    )
