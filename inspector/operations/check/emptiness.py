"""Checkpoints and tensors with nothing in them, which no loader can use."""

import re
from collections.abc import Iterator

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.operations.check.subject import Subject

NO_TENSORS = Rule(
    "no-tensors",
    "error",
    "loading",
    "The checkpoint holds no tensors.",
    "There is nothing to load. An adapter like that changes nothing, without a word.",
    "A save that filtered out every name leaves that. Check what was saved.",
)
EMPTY_TENSOR = Rule(
    "empty-tensor",
    "error",
    "loading",
    "A weight or bias with no values.",
    "The real values were never saved.",
    "DeepSpeed ZeRO-3 saves that when the weights are not gathered. Save with "
    "stage3_gather_16bit_weights_on_model_save, or run zero_to_fp32.py.",
)


def examine(subject: Subject) -> Iterator[Finding]:
    # A file with settings of its own may be a vocabulary, and nothing else.
    if not subject.tensors and not subject.file_findings and subject.files.settings is None:
        yield NO_TENSORS.found(f"{subject.file_name} holds no tensors.")
    for name, info in subject.tensors.items():
        if 0 in info.shape and not info.problem and re.search(r"(weight|bias|_proj)$", name):
            yield EMPTY_TENSOR.found(f"{name} is empty, of shape {words.shape(info.shape)}.", name)
