"""Buffers that no `state_dict` holds. Loading does not fill them, so a model built on the meta device may lack them."""

from collections.abc import Iterator
from typing import Any

from inspector.models.live import arrays

_FASTEST_ROTATION = (1e-4, 1e4)
"""It is 1, divided by any factor that stretches the context."""
_LARGEST = 1 << 24


def unfilled(module: Any) -> Iterator[tuple[str, str]]:
    """The name of each that cannot be right, and why."""
    saved = module.state_dict(keep_vars=True)
    for name, buffer in module.named_buffers(remove_duplicate=False):
        if name not in saved and (fault := _fault(name, buffer)):
            yield name, fault


def _fault(name: str, buffer: Any) -> str | None:
    if buffer.is_meta:
        return "is on the meta device"
    if arrays.described(buffer).problem or not buffer.is_floating_point() or not 0 < buffer.numel() <= _LARGEST:
        return None
    if buffer.isnan().any():
        return "holds NaN"
    if name.rpartition(".")[2] == "inv_freq":
        low, high = buffer.min().item(), buffer.max().item()
        if low < 0 or not _FASTEST_ROTATION[0] < high < _FASTEST_ROTATION[1]:
            return f"runs from {low:.3g} to {high:.3g}, as no rotary frequencies do"
    return None
