"""What a check is given. A check is a pure function of this, and reads no tensor."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inspector.checkpoint.tensor import TensorInfo
from inspector.core.findings import Finding
from inspector.models import anatomy
from inspector.models.vocabulary import Vocabulary
from inspector.operations.scan.profile import Profile


@dataclass(frozen=True)
class Evidence:
    """`tensors` has every readable header, `profiles` only what was scanned; `aliases` are further names of bytes."""

    tensors: Mapping[str, TensorInfo]
    profiles: Mapping[str, Profile]
    config: Mapping[str, Any]
    aliases: frozenset[str]
    vocabulary: Callable[[], Vocabulary | None]

    def scanned(self) -> Iterator[tuple[TensorInfo, Profile]]:
        return ((self.tensors[name], profile) for name, profile in self.profiles.items())

    @cached_property
    def matrices(self) -> list[tuple[TensorInfo, Profile]]:
        return [(info, profile) for info, profile in self.scanned() if anatomy.is_matrix(info) and profile.stats.finite]


Check = Callable[[Evidence], Iterable[Finding]]
