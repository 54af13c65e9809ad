"""A checkpoint's names, held against the model that transformers builds from its config."""

from dataclasses import dataclass

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import names, optional
from inspector.core.manifest import Shape
from inspector.errors import SourceError
from inspector.models.authority import Transformers, installed_version
from inspector.models.fit import Fit, Refusal
from inspector.operations.check import transformers_loading
from inspector.operations.check.subject import Subject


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


def check(checkpoint: Checkpoint) -> Expectation:
    if not installed_version():
        optional.require("transformers", None, "Checking names against transformers")
    if "model_type" not in checkpoint.config:
        raise SourceError(f"transformers cannot build {checkpoint.title}: it has no config.json with a model_type.")
    with Transformers() as transformers:
        subject = Subject(checkpoint, checkpoint.listing(), transformers)
        fit, _ = transformers_loading.ask(subject, checkpoint.config, quickly=False)
    if not isinstance(fit, Fit):
        cause = fit.cause if isinstance(fit, Refusal) else fit.reason
        raise SourceError(f"transformers cannot build {checkpoint.title}: {cause}")
    return Expectation(
        model=fit.model,
        missing=tuple(names.natural_sorted([*fit.missing, *fit.unconvertible])),
        unexpected=tuple(names.natural_sorted(fit.unexpected)),
        mismatched=tuple(Mismatch(name, *fit.mismatched[name]) for name in names.natural_sorted(fit.mismatched)),
        stored_as=dict(fit.stored_as),
    )
