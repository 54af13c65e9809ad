"""The class and attributes of a tensor subclass, which torchao and our reader of pickles leave in a file's metadata."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple


class Described(NamedTuple):
    """`parts` names the attributes that are tensors, where the file lists them."""

    kind: str
    attributes: Mapping[str, Any]
    parts: tuple[str, ...]

    def dtype(self, attribute: str) -> str:
        """torch's name for it, such as `int4`."""
        value = self.attributes.get(attribute)
        return str(value.get("_data") if isinstance(value, dict) else value)


def find(metadata: Mapping[str, Any], name: str) -> Described | None:
    try:
        said = json.loads(metadata[name])
        return Described(str(said["_type"])[:100], dict(said["_data"]), tuple(said.get("_tensor_data_names", ())))
    except (KeyError, ValueError, TypeError, RecursionError):
        return None


def holder(metadata: Mapping[str, Any], part: str) -> Described | None:
    """The subclass that a stored tensor is an attribute of."""
    return find(metadata, part.rpartition(".")[0]) if metadata else None
