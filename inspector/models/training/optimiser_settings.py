"""The learning rate and the other settings that torch's optimisers save beside their state."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from inspector.checkpoint.checkpoint import Checkpoint

# A distributed checkpoint names a group by its number, or in flattened form by one of its parameters.
_ITEM = re.compile(r"(?P<group>(?:.+\.)?param_groups\..+)\.(?P<key>\w+)")
_PLAIN = re.compile(r"[(\[]?(?:(?:None|True|False|nan|-?inf|-?\d[\d.e+-]*)(?:, |(?=[)\]]|$)))+[)\]]?")
_MEMBERS = ("params", "param_names")


class Setting(NamedTuple):
    """`text` is the value as Python writes it, such as `0.001` or `(0.9, 0.999)`."""

    group: str
    key: str
    text: str

    @property
    def name(self) -> str:
        return f"{self.group}.{self.key}"

    @property
    def values(self) -> tuple[float | str, ...]:
        return tuple(map(_value, self.text.strip("()[]").split(", ")))


def of(checkpoint: Checkpoint) -> tuple[Setting, ...]:
    """Those that are numbers, flags or None. One that is saved as a tensor is listed with the tensors instead."""
    return tuple(each for each in _saved(checkpoint) if each.key not in _MEMBERS and _PLAIN.fullmatch(each.text))


def go_unread(checkpoint: Checkpoint) -> bool:
    """A distributed checkpoint keeps them outside its header, and a budget is not spent on that."""
    manifests = checkpoint.files.manifests
    return checkpoint.job.is_limited and any(each.stored_metadata and not each.parameter_groups for each in manifests)


def _saved(checkpoint: Checkpoint) -> Iterator[Setting]:
    counts: dict[str, int] = {}
    for manifest in checkpoint.files.manifests:
        for group in manifest.parameter_groups:
            number = counts[group.owner] = counts.get(group.owner, -1) + 1
            yield from (Setting(f"{group.owner}param_groups.{number}", *each) for each in group.settings)
        if manifest.stored_metadata and not manifest.parameter_groups and not checkpoint.job.is_limited:
            for name, value in manifest.stored_metadata(checkpoint.job, "param_groups").items():
                if match := _ITEM.fullmatch(name):
                    yield Setting(match["group"], match["key"], str(value))


def _value(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text
