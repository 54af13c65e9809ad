"""Taking a wrapper's prefix out of names."""

import re
from collections.abc import Collection

from inspector.core.mends import Mend

WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.|^module\."
)


def unwrapped(name: str, piece: str | None = None) -> str:
    """Without the first `piece`, and without any of the known wrappers, which may be nested."""
    name = f".{name}".replace(f".{piece}", ".", 1)[1:] if piece else name
    while (shorter := WRAPPERS.sub("", name)) != name:
        name = shorter
    return name


def mend(stored: Collection[str], piece: str | None = None) -> Mend | None:
    """None if two tensors would have one name, since either might be the one that was meant."""
    is_distinct = len({unwrapped(name, piece) for name in stored}) == len(stored)
    return Mend("unwrap", value=piece) if is_distinct else None
