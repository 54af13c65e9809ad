"""One checkpoint while its tensors are being paired."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.errors import BudgetError, FormatError
from inspector.models import anatomy, families, naming
from inspector.models.family import Family
from inspector.operations.diff.matching import fused
from inspector.operations.diff.operand import Operand


@dataclass
class Side:
    """`left` holds the operands still unpaired, under the name that the next step should see.

    `expected` names those that need no partner, and `all` has every one by its stored name.
    `ran_out` says that the budget refused a look at values that might have found one.
    """

    checkpoint: Checkpoint
    left: dict[str, Operand]

    def __post_init__(self) -> None:
        self.expected: list[str] = []
        self.ran_out = False
        self.all = {operand.name: operand for operand in self.left.values()}
        self.config = anatomy.settings(self.checkpoint)
        self.adopt(families.of(self.config.get("model_type")))
        self.format = self.checkpoint.files.format
        self.dialect = self.format.dialect
        if self.dialect == "transformers" and naming.is_native(self.left):
            self.dialect = "native"

    def adopt(self, family: Family) -> None:
        """Take it for this side's family, as far as the shapes agree."""
        is_plain = family.experts_either_way and fused.has_plain_stacks(self.all)
        self.family = replace(family, experts_transposed=False) if is_plain else family

    @contextmanager
    def looking(self) -> Iterator[None]:
        """For a look at values that pairing can go on without."""
        try:
            yield
        except BudgetError:
            self.ran_out = True
        except FormatError:
            pass

    def set_aside(self, keys: Iterable[str]) -> list[str]:
        """These need no partner. Returns their stored names."""
        stored = [self.left.pop(key).name for key in list(keys)]
        self.expected += stored
        return stored

    def rekey(self, change: Callable[[str], str | None]) -> None:
        """A name keeps its key where the new one would clash."""
        rekeyed: dict[str, Operand] = {}
        for key, operand in self.left.items():
            new = change(key) or key
            rekeyed[key if new in rekeyed or (new != key and new in self.left) else new] = operand
        self.left = rekeyed
