"""A, B and the base in one layout, from A's pairs with each of the other two."""

from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

from inspector.checkpoint.tensor import Tensor
from inspector.core.windows import Values
from inspector.operations.diff.operand import Match, Operand


@dataclass(frozen=True)
class Triple:
    """Each operand's tensor is the stored one, and all three have the same shape."""

    base: Operand
    a: Operand
    b: Operand

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.base, self.a, self.b

    @property
    def name(self) -> str:
        return self.a.name

    @property
    def count(self) -> int:
        return self.a.count

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.a.tensor, self.b.tensor, self.base.tensor

    @property
    def nbytes(self) -> int:
        return sum(operand.nbytes for operand in self.operands)

    @property
    def recipe(self) -> tuple[object, ...]:
        return tuple(operand.recipe for operand in self.operands)


def align(with_b: Match, with_base: Sequence[Match]) -> list[Triple]:
    """`with_base` are the pairs of the same tensor of A. There are several triples if only the base cuts it up."""
    triples = []
    for match in (each for each in with_base if each.a.shape == each.b.shape):
        if match.a.recipe == with_b.a.recipe:
            return [Triple(match.b, with_b.a, with_b.b)]
        if _is_as_stored(match.a) and (base := _seen_as(with_b.a, match.b)):
            return [Triple(base, with_b.a, with_b.b)]
        if _is_as_stored(with_b.a) and (b := _seen_as(match.a, with_b.b)):
            triples.append(Triple(match.b, match.a, b))
    # A head that the base ties pairs with A's embedding a second time.
    return list({repr(triple.a.recipe): triple for triple in reversed(triples)}.values())


def _is_as_stored(operand: Operand) -> bool:
    return operand.values is operand.tensor.full


def _seen_as(model: Operand, other: Operand) -> Operand | None:
    """`other`, which is laid out as `model`'s tensor is, through the views that `model` has of that."""

    def rebuilt(view: Any) -> Values | None:
        if view is model.tensor.full:
            return other.values
        inner = rebuilt(view.base) if is_dataclass(view) and hasattr(view, "base") else None
        return None if inner is None else replace(view, base=inner)

    values = rebuilt(model.values)
    return None if values is None else replace(other, values=values, transforms=other.transforms + model.transforms)
