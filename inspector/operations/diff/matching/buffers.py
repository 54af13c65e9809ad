"""Tensors that need no partner, because code computes them or a format adds them."""

import re
from contextlib import suppress

import numpy as np

from inspector.core import names
from inspector.errors import BudgetError, FormatError
from inspector.models import anatomy
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Operand
from inspector.sources.in_memory import MemorySource

_COMPUTED = re.compile(
    r"(inv_freq\w*|freqs_cis|_cached|position_ids|token_type_ids|num_batches_tracked|masked_bias|causal_mask"
    r"|_extra_state|weight_format|rope[._]f(reqs|actors)\w*(\.weight)?)$"
)
_MASK = re.compile(r"(^|\.)(mask|(attn|attention|crossattention)\.bias)$")
_MOST_IN_A_SHAPE = 1 << 14


def set_aside(side: Side, other: Side) -> None:
    # A scale of activations needs a partner only if the other side has such scales in other layers.
    their_scales = {names.series_of(name) for name in other.all if names.is_auxiliary(name)}
    for key, operand in list(side.left.items()):
        name = operand.name
        is_scale = names.is_auxiliary(name) and "weight_scale" not in name
        is_idle = is_scale and (side.format.holds_graph or names.series_of(name) not in their_scales)
        is_plumbing = side.format.holds_graph and not other.format.holds_graph and _is_shape(operand)
        if _COMPUTED.search(name) or _is_mask(operand, side) or is_idle or is_plumbing:
            del side.left[key]
            side.expected.append(name)


def set_aside_never_loaded(side: Side, other: Side) -> None:
    """What the other side, a live model, does not load by design: layers that predict further tokens, for one."""
    if isinstance(source := other.checkpoint.files.source, MemorySource):
        left = side.left.items()
        side.set_aside([key for key, each in left if any(re.search(rule, each.name) for rule in source.never_loaded)])


def _is_shape(operand: Operand) -> bool:
    info = operand.tensor.info
    if operand.name.endswith((".weight", ".bias")):
        return False
    return len(info.shape) < 3 and (not anatomy.is_float(info) or info.numel <= 1) and info.numel <= _MOST_IN_A_SHAPE


def _is_mask(operand: Operand, side: Side) -> bool:
    """A learned bias may have a mask's name, but not just two values."""
    if not _MASK.search(operand.name) or (operand.name.endswith(".bias") and len(operand.shape) == 1):
        return False
    with suppress(BudgetError, FormatError):
        if anatomy.is_float(operand.tensor.info):
            return len(np.unique(operand.corner(side.checkpoint.job, 8))) <= 2
    return True
