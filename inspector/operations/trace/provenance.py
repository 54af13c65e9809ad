"""Whose weights a recording ran with. It is kept in the recording's metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from inspector.errors import FormatError

_KEY = "weights"


@dataclass(frozen=True)
class Borrowing:
    """`faults` are the tensors in which `diff` finds more than rounding. `kept` are left with the model's values."""

    source: str
    quantised: bool
    faults: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()

    def metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))}


def borrowing_in(metadata: Mapping[str, Any], trace: str) -> Borrowing | None:
    if _KEY not in metadata:
        return None
    try:
        said = json.loads(metadata[_KEY])
        faults, kept = (tuple(map(str, said[key])) for key in ("faults", "kept"))
        return Borrowing(str(said["source"]), bool(said["quantised"]), faults, kept)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise FormatError(f"{trace} has a damaged note on the weights that it ran with. Record it again.") from None
