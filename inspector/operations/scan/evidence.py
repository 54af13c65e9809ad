"""What a check is given. A check is a pure function of this, and reads no tensor."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inspector.checkpoint.tensor import TensorInfo
from inspector.core.findings import Finding
from inspector.core.manifest import ParameterGroup
from inspector.models import anatomy
from inspector.models.text.vocabulary import Vocabulary
from inspector.models.training import training_state
from inspector.models.training.optimiser_settings import Setting
from inspector.operations.scan.profile import Profile


@dataclass(frozen=True)
class Evidence:
    """`tensors` has every readable header, `profiles` only what was scanned; `aliases` are further names of bytes."""

    tensors: Mapping[str, TensorInfo]
    profiles: Mapping[str, Profile]
    config: Mapping[str, Any]
    aliases: frozenset[str]
    vocabulary: Callable[[], Vocabulary | None]
    parameter_groups: tuple[ParameterGroup, ...] = ()
    optimiser_settings: tuple[Setting, ...] = ()

    @cached_property
    def state(self) -> Mapping[str, training_state.State]:
        return {name: state for name in self.tensors if (state := training_state.of(name))}

    def scanned(self, with_state: bool = False) -> Iterator[tuple[TensorInfo, Profile]]:
        """What holds for weights does not hold for the state of a training run."""
        left_out = {} if with_state else self.state
        return ((self.tensors[name], profile) for name, profile in self.profiles.items() if name not in left_out)

    @cached_property
    def matrices(self) -> list[tuple[TensorInfo, Profile]]:
        return [(info, profile) for info, profile in self.scanned() if anatomy.is_matrix(info) and profile.stats.finite]


Check = Callable[[Evidence], Iterable[Finding]]
