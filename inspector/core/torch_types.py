"""How our values look to torch. Only `to_torch` imports it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from inspector.core import dtypes, optional
from inspector.core.dtypes import Array, DType
from inspector.core.manifest import Shape

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class TorchForm:
    """`stored` is the type of the bytes; `name` and `shape` are what torch calls them."""

    stored: DType
    name: str
    shape: Shape


def torch_form(dtype: DType, shape: Shape) -> TorchForm:
    """FP4 is packed in pairs, as safetensors loads it. Types that torch lacks are widened, which loses nothing."""
    if dtype.name == "F4" and shape and shape[-1] % 2 == 0:
        return TorchForm(dtype, "float4_e2m1fn_x2", (*shape[:-1], shape[-1] // 2))
    stored = dtype if dtype.torch else dtypes.builtin(dtype)
    return TorchForm(stored, str(stored.torch), shape)


def stored_bytes(values: Array, stored: DType) -> Array:
    """`values` as the row-major bytes of the type `stored`. FP4 needs an even count."""
    with np.errstate(invalid="ignore"):
        data = np.ascontiguousarray(values, stored.numpy).reshape(-1).view(np.uint8)
    return data[0::2] | (data[1::2] << 4) if stored.name == "F4" else data


def to_torch(values: Array) -> "torch.Tensor":
    optional.require("torch", None, "Unlike .numpy(), .torch()")
    import torch

    dtype = dtypes.from_numpy(values.dtype)
    assert dtype
    form = torch_form(dtype, values.shape)
    if not values.size:
        return torch.empty(form.shape, dtype=getattr(torch, form.name))
    return torch.from_numpy(stored_bytes(values, form.stored)).view(getattr(torch, form.name)).reshape(form.shape)
