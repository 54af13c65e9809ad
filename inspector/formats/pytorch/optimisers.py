"""What an optimiser's `state_dict()` says besides its tensors."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from inspector.core.manifest import ParameterGroup
from inspector.formats.pytorch.tree import describe
from inspector.formats.pytorch.unpickle import Call

_DEEPEST, _WIDEST, _MOST_GROUPS, _MOST_MEMBERS = 4, 256, 10_000, 200_000
_MOST_SETTINGS, _MOST_PARTS = 32, 4


def parameter_groups(root: Any) -> Iterator[ParameterGroup]:
    """Of the optimisers near the top of an unpickled object, whose paths are spelt as their tensors' names are."""
    level, seen, room = [("", root)], set(), _MOST_MEMBERS
    for _ in range(_DEEPEST):
        below = []
        for owner, value in level:
            value = value.items if isinstance(value, Call) else value
            if not isinstance(value, dict | list | tuple) or len(value) > _WIDEST or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, dict) and "state" in value and isinstance(listed := value.get("param_groups"), list):
                # A pickle can refer to one long list any number of times.
                room -= len(listed) + sum(map(_size, listed[:_MOST_GROUPS]))
                if room < 0:
                    return
                yield from _groups(owner, listed) if len(listed) <= _MOST_GROUPS else ()
            else:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                below += [(f"{owner}{key}.", item) for key, item in items if _is_label(key)]
        level = below


def _is_label(key: Any) -> bool:
    return (isinstance(key, str) and len(key) < _WIDEST) or (type(key) is int and 0 <= key < _WIDEST)


def _size(group: Any) -> int:
    if not isinstance(group, dict):
        return 0
    parts = [group.get(key) for key in ("params", "param_names", "betas")]
    return min(len(group), _MOST_SETTINGS) + sum(len(part) for part in parts if isinstance(part, list | tuple))


def _groups(owner: str, listed: list[Any]) -> list[ParameterGroup]:
    """Empty unless all have numbers for their parameters."""
    groups = []
    for group in listed:
        numbers = group.get("params") if isinstance(group, dict) else None
        if not isinstance(numbers, list) or not all(type(each) is int and 0 <= each < 2**64 for each in numbers):
            return []
        names, betas = _all_of(str, group.get("param_names")), _all_of(float | int, group.get("betas"))
        groups.append(
            ParameterGroup(
                owner=owner,
                numbers=tuple(numbers),
                names=names if len(names) == len(numbers) else (),
                betas=betas if len(betas) == 2 and all(0 <= beta < 1 for beta in betas) else (),
                is_torchs_own="amsgrad" in group or "foreach" in group,
                is_adam="amsgrad" in group and "foreach" in group,
                settings=settings_of(group),
            )
        )
    return groups


def settings_of(group: dict[Any, Any]) -> tuple[tuple[str, str], ...]:
    """Those that are a plain value, or a few of them."""

    def is_plain(value: Any) -> bool:
        is_numpys = isinstance(value, Call) and value.path.endswith("multiarray.scalar")
        return is_numpys or value is None or isinstance(value, float | int)

    def is_short(value: Any) -> bool:
        return isinstance(value, list | tuple) and len(value) <= _MOST_PARTS and all(map(is_plain, value))

    named = ((key, value) for key, value in islice(group.items(), _MOST_SETTINGS) if isinstance(key, str))
    plain = ((key, value) for key, value in named if is_plain(value) or is_short(value))
    return tuple((key[:_WIDEST], describe(value)) for key, value in plain if key != "params")


def _all_of(kind: Any, items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, list | tuple) and all(isinstance(each, kind) for each in items) else ()
