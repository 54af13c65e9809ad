"""A remedy that the evidence settles. A rule attaches it to its finding, and `convert --fix` carries it out."""

from dataclasses import dataclass
from typing import Any, Literal

Action = Literal["set", "remove", "reparse", "reindex", "repack", "unwrap", "round"]
_OF_SMALL_FILES = ("set", "remove", "reparse", "reindex")


@dataclass(frozen=True)
class Mend:
    """`file` is a JSON file beside the weights; without one, `keys` are a GGUF's. Each key is a path of names.

    | Action | Does |
    |---|---|
    | set, remove | Gives the keys that `value`, or takes them out |
    | reparse | Saves the file as strict JSON in plain UTF-8 |
    | reindex | Writes the index from the shards' headers |
    | repack | Writes the tensors to new files |
    | unwrap | Takes the known wrappers, and the piece `value` if there is one, out of the names |
    | round | Stores the finding's tensor as integers |
    """

    action: Action
    file: str = ""
    keys: tuple[tuple[str, ...], ...] = ()
    value: Any = None

    @property
    def is_small(self) -> bool:
        """It leaves the weights' files as they are."""
        return self.action in _OF_SMALL_FILES and (bool(self.file) or not self.keys)


REINDEX, REPACK, ROUND = Mend("reindex"), Mend("repack"), Mend("round")
