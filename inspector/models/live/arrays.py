"""torch's tensors and NumPy's arrays, described without copying them."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from inspector.checkpoint.tensor import Tensor
from inspector.core import dtypes, limits
from inspector.core.dtypes import Array
from inspector.errors import SourceError
from inspector.sources.in_memory import LiveArray

_BY_TORCH = {f"torch.{dtype.torch}": dtype for dtype in dtypes.DTYPES.values() if dtype.torch}
_ON_META = (
    "it is on the meta device, so it has no values. Load weights into it; an offloaded one is only in its checkpoint."
)


def is_torch(value: object) -> bool:
    """Whoever holds a tensor has imported torch already."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def flattened(content: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The arrays within, named as they would be in a `.pt` file. Plain numbers and text are passed over."""
    limits.enforce("The mapping", "or more levels of nesting", depth, limits.NESTING)
    for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
        if isinstance(value, Mapping | list | tuple):
            yield from flattened(value, f"{prefix}{key}.", depth + 1)
        elif hasattr(value, "shape") and hasattr(value, "dtype"):
            yield f"{prefix}{key}", value


def by_name(content: Mapping[Any, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in flattened(content):
        if name in found:
            raise SourceError(f"Two arrays of the mapping are both called {name}. Rename one.")
        found[name] = value
    return found


def described(value: Any, current: Callable[[], Any] | None = None) -> LiveArray:
    """`current` gives the tensor that its module holds by now."""
    if is_torch(value):
        return _of_torch(value, current or (lambda: value))
    if isinstance(value, Tensor):
        stored = value.full.dtype
        dtype = dtypes.builtin(stored) if stored.block_values > 1 else stored
        return LiveArray(dtype, value.shape, id(value), lambda key: value[key].numpy(widen=False))
    array = np.asarray(value)
    if not (known := dtypes.from_numpy(array.dtype)):
        problem = f"its type {array.dtype} holds no numbers."
        return LiveArray(dtypes.unknown(str(array.dtype)), array.shape, object(), array.__getitem__, problem=problem)
    place = (array.ctypes.data, array.shape, array.strides, array.dtype)
    return LiveArray(dtypes.builtin(known) if known.block_values > 1 else known, array.shape, place, array.__getitem__)


def _of_torch(tensor: Any, current: Callable[[], Any]) -> LiveArray:
    import torch

    dtype = _BY_TORCH.get(str(tensor.dtype)) or dtypes.unknown(str(tensor.dtype).removeprefix("torch."))
    problem = _why_unreadable(tensor) or ("its type is not known here." if dtype.kind == "unknown" else None)

    def read(key: tuple[slice, ...]) -> Array:
        part = tensor.detach().as_subclass(torch.Tensor)[key].cpu().resolve_conj().resolve_neg().contiguous()
        # A lone value counts as contiguous whatever its stride, which `view` then refuses.
        flat = part.as_strided((part.numel(),), (1,))
        return np.asarray(flat.view(torch.uint8).numpy()).view(dtype.numpy)

    def state(each: Any) -> object:
        if not is_torch(each) or _why_unreadable(each):
            return id(each)
        return _place(each), None if each.is_inference() else each._version

    opened = state(tensor)
    shape = () if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)
    place = id(tensor) if problem else _place(tensor)
    return LiveArray(dtype, shape, place, read, lambda: state(current()) == opened, problem)


def _place(tensor: Any) -> tuple[object, ...]:
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, signs


def _why_unreadable(tensor: Any) -> str | None:
    import torch

    if torch.nn.parameter.is_lazy(tensor):
        return "it is not initialised yet. Run the model once."
    if tensor.is_meta:
        return _ON_META
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return "it is sparse, nested or quantised by torch. Pass its dense values."
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"it is a {type(tensor).__name__}, which wraps other tensors. Gather it, or save the model first."
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        return "its storage has been freed, as in a sharded model. Gather it, or save the model first."
    return None
