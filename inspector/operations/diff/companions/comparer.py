"""What two models hold besides their tensors: settings, tokenizer and chat template."""

from dataclasses import dataclass

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.findings import Aspect, Finding
from inspector.operations.check.result import Checked, absent
from inspector.operations.diff import lineage
from inspector.operations.diff.result import ConfigChange

ASPECTS: tuple[Aspect, ...] = ("settings", "tokenizer", "template")


@dataclass(frozen=True)
class Companions:
    """`template_diff` is a unified diff of the two chat templates, or empty."""

    statements: tuple[Checked, ...]
    findings: tuple[Finding, ...] = ()
    changes: tuple[ConfigChange, ...] = ()
    template_diff: str = ""


def compare(a: Checkpoint, b: Checkpoint, weights_only: bool, pattern: str | None) -> Companions:
    changes = tuple(lineage.config_changes(a, b))
    return Companions(tuple(absent(aspect, "not compared") for aspect in ASPECTS), changes=changes)
