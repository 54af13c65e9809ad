"""How a checkpoint's names and shapes fit the model that its config describes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from inspector.core.manifest import Shape


@dataclass(frozen=True)
class Fit:
    """Names are those of the loaded `model`, which has `wanted` tensors; `stored_as` gives the checkpoint's own.

    `mismatched` has the stored shape, then the expected one. An `unconvertible` tensor is made from several stored
    ones that do not go together. `tied` pairs, under their stored names, are one tensor in the model.
    """

    model: str
    wanted: int
    missing: Mapping[str, Shape]
    unexpected: tuple[str, ...]
    mismatched: Mapping[str, tuple[Shape, Shape]]
    unconvertible: tuple[str, ...] = ()
    tied: tuple[tuple[str, str], ...] = ()
    stored_as: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Refusal:
    """The loader cannot build any model from the config."""

    cause: str


@dataclass(frozen=True)
class Undecided:
    """We cannot tell, which says nothing about the checkpoint."""

    reason: str
