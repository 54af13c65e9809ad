"""PEFT's `target_parameters`: one pair of factors for a whole stack of experts, however the base stores those."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

from inspector.core.manifest import Shape
from inspector.models.adapting import lora_config

_WRAPPED = ".base_layer"
_STORED_APART = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "gate_proj": (("gate_proj",),),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
"""In the order in which models define them. With each, the tensors of one expert that transformers joins into it."""
_WRAPPED_AS_IN_BY_OUT = ("gpt_oss", "aria", "aria_text")
_PEFT_WRAPS_OUT_BY_IN = (0, 19)


@dataclass(frozen=True)
class Piece:
    """A stored tensor: all of the parameter, or the rows from `first_row` of one `expert`."""

    name: str
    expert: int | None = None
    first_row: int = 0


@dataclass(frozen=True)
class Parameter:
    """`name` and `shape` are those in the loaded model."""

    name: str
    shape: Shape
    pieces: tuple[Piece, ...]


def parameter_of(
    wrapper: str, config: Mapping[str, Any], find: Callable[[str], tuple[str, Shape] | None]
) -> Parameter | None:
    """PEFT wraps a module once for each parameter, so that the factors of the last have the shortest name."""
    module, listed = wrapper.replace(_WRAPPED, ""), config.get("target_parameters")
    targets = set(listed) if isinstance(listed, list) else set()
    order = list(_STORED_APART)
    own = {target.rpartition(".")[2] for target in targets}
    ordered = sorted(own, key=lambda name: (order.index(name) if name in order else len(order), name))
    wanted = [f"{module}.{name}" for name in ordered if targets.intersection(lora_config.endings(f"{module}.{name}"))]
    found = [each for name in wanted if (each := _stored(name, find))]
    depth = wrapper.count(_WRAPPED)
    return found[-1 - depth] if depth < len(found) else None


def _stored(name: str, find: Callable[[str], tuple[str, Shape] | None]) -> Parameter | None:
    if whole := find(name):
        return Parameter(name, whole[1], (Piece(whole[0]),))
    module, _, parameter = name.rpartition(".")
    for roles in _STORED_APART.get(parameter, ()):
        each_expert = ([find(f"{module}.{expert}.{role}.weight") for role in roles] for expert in count())
        experts = [list(filter(None, found)) for found in takewhile(all, each_expert)]
        shapes = {shape for found in experts for _, shape in found}
        if len(shapes) == 1 and len(shape := shapes.pop()) == 2:
            pieces = (
                Piece(stored, expert, place * shape[0])
                for expert, found in enumerate(experts)
                for place, (stored, _) in enumerate(found)
            )
            return Parameter(name, (len(experts), len(roles) * shape[0], shape[1]), tuple(pieces))
    return None


def square_is_flipped(config: Mapping[str, Any], model_type: object) -> bool:
    """Shapes cannot tell for a square stack. PEFT once took every stack for [experts, in, out]."""
    version = tuple(int(part) for part in str(config.get("peft_version")).split(".")[:2] if part.isdecimal())
    return model_type in _WRAPPED_AS_IN_BY_OUT or version < _PEFT_WRAPS_OUT_BY_IN
