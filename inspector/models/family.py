"""All that is particular to one architecture."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from inspector.core import names
from inspector.models.blueprint import Blueprint
from inspector.models.llama_cpp.gguf_needs import GgufNeeds
from inspector.models.llama_cpp.transforms import Drop, Tower, Transform

PERMUTATION = "Q/K permutation"


@dataclass(frozen=True)
class Role:
    """A module with a weight, by its names in transformers and in GGUF. `*` stands for the layer."""

    name: str
    gguf: str
    axes: tuple[str, ...] = ()  # Keys of the config, or `queries` and `keys` for all heads together.
    transposed: bool = False  # By llama.cpp's converter.


@dataclass(frozen=True, eq=False)
class Family:
    """`gguf` is None where it is not known what llama.cpp's converter does. `model_types` may be globs."""

    gguf: str | None = None
    model_types: tuple[str, ...] = ()
    roles: tuple[Role, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)  # Its own keys in a config, and the usual ones.
    permutes_qk: bool = False  # The converter interleaves the halves of each head.
    norms_less_one: bool = False  # A norm holds its gain less one, and the converter adds that back.
    experts_transposed: bool = False  # Stacked experts are [in, out].
    gate_up_interleaved: bool = False
    blueprints: Mapping[str, Blueprint] = field(default_factory=dict)  # By model type.
    gguf_needs: GgufNeeds | None = None  # On the first record of each GGUF architecture.
    renames: tuple[tuple[str, str], ...] = ()  # A regex and its replacement, where the gguf package knows no name.
    transforms: tuple[Transform, ...] = ()  # All else that the converter does, in order.
    drops: tuple[Drop, ...] = ()
    drops_mtp: bool = False  # The converter may leave out the layers that predict further tokens.
    tower: Tower | None = None
    experts_either_way: bool = False  # transformers loads stacks that are not transposed too, and saves them so.

    def role_of(self, tensor: str) -> Role | None:
        if not self.roles or not tensor.endswith((".weight", ".bias")) or "*" in tensor:
            return None
        return self._by_name.get(names.series_of(tensor).removeprefix("model.").rpartition(".")[0])

    @cached_property
    def _by_name(self) -> dict[str, Role]:
        return {name.removeprefix("model."): role for role in self.roles for name in (role.name, role.gguf)}
