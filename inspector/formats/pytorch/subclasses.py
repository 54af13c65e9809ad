"""What a pickle says of a quantiser's tensor subclass, in the form that torchao gives it in safetensors' metadata."""

import json
from typing import Any

from inspector.formats import checks
from inspector.formats.pytorch.unpickle import Call, Global

_QUANTISERS = ("torchao.", "optimum.quanto.")
_MOST_ATTRIBUTES = 64


def description(value: Any) -> str | None:
    """JSON with its class as `_type`, and its shape and plain attributes as `_data`. None for any other object."""
    is_subclass = isinstance(value, Call) and value.path == "torch._tensor._rebuild_from_type_v2"
    match value.arguments if is_subclass else None:
        case [_, Global(path), [_, _, shape, *_], state] if path.startswith(_QUANTISERS):
            items = list(state.items())[:_MOST_ATTRIBUTES] if isinstance(state, dict) else []
            attributes = {key[:100]: _plain(item) for key, item in [*items, ("shape", shape)] if isinstance(key, str)}
            kept = {key: item for key, item in attributes.items() if item is not None}
            return json.dumps({"_type": path.rpartition(".")[2], "_data": kept})
    return None


def _plain(value: Any) -> Any:
    """A size or a member of an enum is pickled as a call with one argument."""
    if isinstance(value, Call) and isinstance(value.arguments, tuple) and len(value.arguments) == 1:
        value = value.arguments[0]
    if isinstance(value, Global) and value.path.startswith("torch."):
        return {"_type": "torch.dtype", "_data": value.path.removeprefix("torch.")}
    if isinstance(value, str):
        return value[:100]
    is_number = isinstance(value, int) and value.bit_length() < 64
    return value if is_number or checks.is_shape(value) else None
