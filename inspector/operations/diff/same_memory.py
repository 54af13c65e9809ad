"""Two live sides that are the very same tensors, which agree whatever has happened to them."""

from collections.abc import Iterator

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.sources.in_memory import MemorySource

SAME_MEMORY = Rule(
    "same-memory",
    "warning",
    "values",
    "Tensors of two live models or mappings are the same memory.",
    "They cannot differ. A `state_dict()` is no copy, so it follows its model through training and loading.",
    "Keep `copy.deepcopy(model.state_dict())` to compare with later.",
)


def findings(a: Checkpoint, b: Checkpoint) -> Iterator[Finding]:
    ours, theirs = a.files.source, b.files.source
    if isinstance(ours, MemorySource) and isinstance(theirs, MemorySource) and (shared := ours.shared_with(theirs)):
        yield SAME_MEMORY.found(
            f"A and B share the memory of {words.plural(len(shared), 'tensor')}, which therefore cannot differ: "
            f"{words.some(shared)}. To see what changes, keep copy.deepcopy(model.state_dict()) beforehand."
        )
