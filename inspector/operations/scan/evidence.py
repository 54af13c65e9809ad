"""What a check is given. A check is a pure function of this, and reads no tensor."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inspector.checkpoint.tensor import TensorInfo
from inspector.core.findings import Finding
from inspector.models import adapters, anatomy
from inspector.models.vocabulary import Vocabulary
from inspector.operations.scan.profile import Profile

_SIZES_OF_A_TOWER = {"model_type", "hidden_size", "num_hidden_layers"}


@dataclass(frozen=True)
class Evidence:
    """`tensors` has every readable header, `profiles` only what was scanned.

    `whole` is false where tensors may be absent by no fault of the model: one shard of many, a lost file.
    `as_stored` names quantised weights whose real values are unknown; `aliases`, further names of the same bytes.
    """

    tensors: Mapping[str, TensorInfo]
    profiles: Mapping[str, Profile]
    config: Mapping[str, Any]
    whole: bool
    as_stored: frozenset[str]
    aliases: frozenset[str]
    vocabulary: Callable[[], Vocabulary | None]

    @property
    def text_config(self) -> Mapping[str, Any]:
        """The config, unless it describes several towers, of which a number could mean any."""
        towers = (value for value in self.config.values() if isinstance(value, dict))
        several = self.config.get("is_encoder_decoder") or any(tower.keys() & _SIZES_OF_A_TOWER for tower in towers)
        return {} if several else self.config

    @cached_property
    def is_whole_model(self) -> bool:
        return self.whole and not adapters.is_adapter(self.tensors)

    def scanned(self) -> Iterator[tuple[TensorInfo, Profile]]:
        return ((self.tensors[name], profile) for name, profile in self.profiles.items())

    @cached_property
    def matrices(self) -> list[tuple[TensorInfo, Profile]]:
        return [(info, profile) for info, profile in self.scanned() if anatomy.is_matrix(info) and profile.stats.finite]


Check = Callable[[Evidence], Iterable[Finding]]
