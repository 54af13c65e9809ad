"""One conversion, as its real runtime and as `diff` judge it."""

from typing import NamedTuple


class Outcome(NamedTuple):
    """`spoilt` if the runtime refuses it, or its output moves further than a sound conversion's does."""

    label: str
    spoilt: bool
    failed_by_diff: bool
