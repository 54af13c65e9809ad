"""The experts of a mixture, whether each has its own tensors or all are stacked."""

import re
from collections.abc import Collection

from inspector.core import names

_SEPARATE = re.compile(r"(.*experts)\.(?:expert_)?([0-9]{1,9})\.(.+)")


def separate(name: str) -> tuple[str, int, str] | None:
    """The block, number and role of a tensor that is one expert's own."""
    match = _SEPARATE.fullmatch(name)
    return (match[1], int(match[2]), match[3]) if match else None


def block_of(stacked: str) -> str:
    return stacked.removesuffix(".weight").rpartition(".")[0] or stacked


def named(numbers: Collection[int], noun: str = "expert") -> str:
    """`experts 2, 5, 7..9`, leaving none out."""
    return f"{noun}{'s' if len(numbers) > 1 else ''} {names.spans(numbers, len(numbers)).replace(',', ', ')}"
