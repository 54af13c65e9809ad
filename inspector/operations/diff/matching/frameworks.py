"""Brings Keras' and Flax's names and layouts to torch's. What their names leave open is then paired by values."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.views import View
from inspector.core.windows import Pace, Window
from inspector.models.training import training_state
from inspector.operations.diff.matching.kernel_axes import Reordered
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Operand

TURNED = "kernel transposed"
_FORMATS = ("hdf5", "keras", "flax-msgpack", "orbax")
_COLLECTION = re.compile(r"^((params|batch_stats|target|model_weights)\.)+|\.value$")
_TF_SCOPE = re.compile(r"^.*?\btf(_\w+|\w+_model(_\d+)?)\.")
_NUMBERED = re.compile(r"(.+)\.vars\.(\d+)")
_LEAVES = {
    **dict.fromkeys(("scale", "gamma", "embedding", "embeddings"), "weight"),
    **dict.fromkeys(("mean", "moving_mean"), "running_mean"),
    **dict.fromkeys(("var", "moving_variance"), "running_var"),
    "beta": "bias",
}
_NORM_PARTS = {1: ("gamma",), 2: ("gamma", "beta"), 4: ("gamma", "beta", "moving_mean", "moving_variance")}
_INTO_HEADS = re.compile(r"(^|[._])(query|key|value|w?[qkv])(_dense|_proj)?$")
_FROM_HEADS = re.compile(r"(^|[._])(out|output|w?o)(_dense|_proj)?$")


@dataclass(frozen=True)
class Merged(View):
    """`axis` and the next as one, as the heads of attention are in torch."""

    axis: int

    @property
    def shape(self) -> Shape:
        shape, axis = self.base.shape, self.axis
        return (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])

    def pace(self) -> Pace:
        pace = self.base.pace()
        return Pace(pace.workers, pace.chunk_values, tuple(range(len(self.shape))))

    def read(self, window: Window, job: Job) -> Array:
        axis, inner, wanted = self.axis, self.base.shape[self.axis + 1], window[self.axis]
        outer = range(wanted.start // inner, wanted[-1] // inner + 1) if wanted else range(0)
        values = self.base.read((*window[:axis], outer, range(inner), *window[axis + 1 :]), job)
        merged = values.reshape(*values.shape[:axis], len(outer) * inner, *values.shape[axis + 2 :])
        return merged.take(np.array(wanted, np.intp) - outer.start * inner, axis)


def to_torch(sides: Sequence[Side]) -> None:
    foreign = [side for side in sides if side.checkpoint.files.manifests[0].format in _FORMATS]
    shared = sides[0].left.keys() & sides[1].left.keys()
    if any(side.format.holds_graph for side in sides) or 2 * len(shared) > min(len(side.left) for side in sides):
        return
    for side in foreign:
        spelt = _spelt_out({key: each.shape for key, each in side.left.items() if not training_state.is_state(key)})
        keys = {}
        for key, name in spelt.items():
            module, dot, leaf = name.rpartition(".")
            side.left[key] = _laid_out(side.left[key], module, leaf)
            keys[key] = module + dot + ("weight" if leaf.endswith("kernel") else _LEAVES.get(leaf, leaf))
        side.rekey(keys.get)


def _spelt_out(shapes: Mapping[str, Shape]) -> dict[str, str]:
    """Keras 3 only numbers a layer's variables, but their ranks tell what they are in its common layers."""
    layers: dict[str, dict[int, str]] = defaultdict(dict)
    spelt = {}
    for key in shapes:
        spelt[key] = _COLLECTION.sub("", _TF_SCOPE.sub("", key))
        if match := _NUMBERED.fullmatch(key):
            layers[match[1]][int(match[2])] = key
    for layer, variables in layers.items():
        keys = [variables[number] for number in sorted(variables)]
        spelt |= {
            key: f"{layer}.{leaf}" for key, leaf in zip(keys, _roles(layer, [shapes[k] for k in keys]), strict=False)
        }
    # Keras calls its layers `dense`, `dense_1`, `dense_2`.
    firsts = {part.removesuffix("_1") for name in spelt.values() for part in name.split(".") if part.endswith("_1")}
    return {
        key: ".".join(f"{part}_0" if part in firsts else part for part in name.split("."))
        for key, name in spelt.items()
    }


def _roles(layer: str, shapes: Sequence[Shape]) -> tuple[str, ...]:
    ranks = list(map(len, shapes))
    if set(ranks) == {1}:
        return _NORM_PARTS.get(len(ranks), ())
    if ranks == [2] and "emb" in layer.rpartition(".")[2]:
        return ("embeddings",)
    is_linear = ranks[0] >= 2 and (len(ranks) == 1 or (len(ranks) == 2 and ranks[1] < ranks[0]))
    return ("kernel", "bias") if is_linear else ()


def _laid_out(operand: Operand, module: str, leaf: str) -> Operand:
    rank, layer = len(operand.shape), re.sub(r"_\d+$", "", module)
    if leaf == "bias" and rank == 2 and _INTO_HEADS.search(layer):
        return operand.through(Merged(operand.values, 0), "heads joined")
    if not leaf.endswith("kernel") or rank < 2:
        return operand
    if rank == 3 and (_INTO_HEADS.search(layer) or _FROM_HEADS.search(layer)):
        operand, rank = operand.through(Merged(operand.values, int(bool(_INTO_HEADS.search(layer)))), "heads joined"), 2
    if rank == 2:
        return operand.transposed(TURNED)
    # Keras keeps a depthwise kernel's channels where others keep their inputs.
    is_depthwise = "depthwise" in f"{module}.{leaf}".lower() and operand.shape[-1] == 1
    axes = (*((rank - 2, rank - 1) if is_depthwise else (rank - 1, rank - 2)), *range(rank - 2))
    return operand.through(Reordered(operand.values, axes), f"axes in the order {axes}")
