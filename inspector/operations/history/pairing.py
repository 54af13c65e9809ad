"""Which tensor of one step is which of the next, when a resumed run wraps or saves its model otherwise."""

import re
from collections import Counter
from collections.abc import Iterable

from inspector.core.manifest import Shape

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module|_forward_module)\.")
_CONTAINERS = re.compile(r"^((module|model|(model_)?state_dict)\.)+")


def keys(names: Iterable[str]) -> dict[str, str]:
    """For each name of one step, what it is known by at every step. Names that would clash stay as they are."""
    bare = {name: _CONTAINERS.sub("", _WRAPPER.sub("", name)) for name in names}
    uses = Counter(bare.values())
    return {name: key if uses[key] == 1 else name for name, key in bare.items()}


def has_grown(before: Shape, now: Shape) -> bool:
    """Along one axis, as an embedding does for new tokens. Its old values are then expected in their old places."""
    return len(before) == len(now) and [b < n for b, n in zip(before, now, strict=True) if b != n] == [True]
