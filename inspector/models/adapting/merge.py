"""A base with an adapter merged into it as PEFT would do it. Values stay lazy; only kohya's alphas are read."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.core import words
from inspector.core.findings import Finding
from inspector.core.manifest import Shape
from inspector.core.windows import Transposed
from inspector.models import anatomy
from inspector.models.adapting import adapter_strength, adapters, expert_updates, merge_findings
from inspector.models.adapting import merged_values as lazy
from inspector.models.adapting.adapter_names import Targets
from inspector.models.adapting.adapter_strength import Strengths
from inspector.models.adapting.expert_updates import Parameter
from inspector.models.adapting.merged_values import MergedTensor, Whole

_COPY = re.compile(r"\.(modules_to_save(\.default)?|token_adapter|base_layer)(?=\.)")
_STORES_IN_BY_OUT = ("gpt2", "openai-gpt", "imagegpt")


@dataclass(frozen=True)
class Merge:
    """`tensors` are those that the adapter changes or replaces, by the base's names; `added`, those that it lacks.

    `unused` names the adapter's tensors that fit nothing. Unless `is_exact`, PEFT would come to other values.
    """

    tensors: Mapping[str, Tensor]
    added: Mapping[str, Tensor]
    unused: tuple[str, ...]
    findings: tuple[Finding, ...]
    is_exact: bool


def merge(
    base: Checkpoint,
    weights: Mapping[str, Tensor],
    adapter: Checkpoint,
    parts: Mapping[str, Tensor],
    untie: bool = False,
) -> Merge:
    """`weights` and `parts` are the tensors of the two. With `untie`, a tied head is first made a tensor of its own."""
    return _Merger(base, weights, adapter, parts, untie).run()


def _bare(name: str) -> str:
    return name.removeprefix(adapters.PEFT_PREFIX)


class _Merger:
    def __init__(
        self,
        base: Checkpoint,
        weights: Mapping[str, Tensor],
        adapter: Checkpoint,
        parts: Mapping[str, Tensor],
        untie: bool,
    ) -> None:
        self._weights, self._parts, self._left, self._untie = weights, parts, dict(parts), untie
        self._config, self._model_type = adapter_strength.config_of(adapter), base.config.get("model_type")
        self._factors = adapters.pairs(parts)
        self._extras = {extra: name for name in parts if (extra := adapters.extra(name))}
        modules = {*self._factors, *(module for module, _ in self._extras)}
        wanted = [f"{_bare(each)}.weight" for each in modules if not each.endswith(("head", "experts", "base_layer"))]
        self._targets = Targets(base, weights, wanted)
        embedding, head = anatomy.embedding_and_head(weights)
        self._tied_to = None if head or base.config.get("tie_word_embeddings") is False else embedding
        self._made: dict[str, Tensor] = {}
        self._notes = merge_findings.Notes(self._config, base.title)

    def run(self) -> Merge:
        self._take_whole_tensors()
        parameters = {
            each: expert_updates.parameter_of(_bare(each), self._config, self._shape) for each in self._factors
        }
        # torch's MultiheadAttention is one target, with a second pair of factors inside it.
        keys = {
            module: parameter.name if parameter else module.removesuffix(".base_layer.out_proj")
            for module, parameter in parameters.items()
        }
        strengths = self._notes.usable(adapter_strength.read(self._config, self._parts, list(keys.values())))
        ignored = self._notes.untargeted(
            {each: self._parts[down] for each, (down, _) in self._factors.items() if keys[each] == each}
        )
        for module, factors in self._factors.items():
            self._notes.spelling(module, factors, strengths.knows(keys[module]))
            if module in ignored:
                self._use(*factors)
            elif (parameter := parameters[module]) and len(parameter.shape) == 3:
                self._update_experts(module, parameter, strengths)
            else:
                self._update(module, parameter.name if parameter else f"{module}.weight", keys[module], strengths)
        for (module, kind), name in self._extras.items():
            if kind == "gain":
                self._scale(module, name)
            elif kind == "tokens":
                self._replace_rows(module, name)
        tensors = {name: each for name, each in self._made.items() if name in self._weights}
        added = {name: each for name, each in self._made.items() if name not in self._weights}
        return Merge(tensors, added, tuple(self._left), tuple(self._notes.findings()), self._notes.is_exact)

    def _use(self, *names: str) -> tuple[Tensor, ...]:
        return tuple(self._left.pop(name) for name in names if name in self._left)

    def _find(self, name: str) -> str | None:
        name = _bare(name)
        if name in self._made:
            return name
        if not (target := self._targets.find(name)):
            return None
        self._notes.matched(name, target)
        return target.name

    def _shape(self, name: str) -> tuple[str, Shape] | None:
        return (found, self._now(found).shape) if (found := self._find(name)) else None

    def _now(self, name: str) -> Tensor:
        return self._made[name] if name in self._made else self._weights[name]

    def _change(self, name: str, values: lazy.Change, parts: tuple[Tensor, ...], how: str) -> None:
        self._made[name] = MergedTensor.of(self._now(name), values, parts, how)

    def _take_whole_tensors(self) -> None:
        """`modules_to_save`, trained biases, and an embedding that was saved along with its update."""
        for name in self._parts:
            if adapters.is_part(name) or name.endswith(".alpha"):
                continue
            bare = _COPY.sub("", _bare(name))
            is_tied_copy = self._tied_to and anatomy.is_head(bare) and ".base_layer." in name and not self._untie
            if ".original_module." in name or is_tied_copy:
                self._use(name)
            elif (found := self._find(bare)) or self._notes.may_add(bare):
                self._made[found or bare] = self._use(name)[0]
        if self._untie and self._tied_to and not any(map(anatomy.is_head, self._made)):
            self._made["lm_head.weight"] = self._now(self._tied_to)

    def _weight_of(self, name: str) -> str | None:
        # llama.cpp's adapters name the weight, not its module.
        found = self._find(name.replace(".weight.weight", ".weight").replace(".base_layer.", "."))
        found = found or self._find(name.removesuffix(".weight") + ".in_proj_weight")
        found = found or (self._tied_to if anatomy.is_head(name) else None)
        if found and found == self._tied_to and not any(map(anatomy.is_head, self._made)):
            self._notes.tied.add(_bare(name))
        return found

    def _is_in_by_out(self, shape: Shape, outputs: int, inputs: int) -> bool:
        if inputs != outputs:
            return shape == (inputs, outputs)
        if self._model_type and "peft_type" in self._config:
            # PEFT goes by the module's class, and corrects the setting.
            return self._model_type in _STORES_IN_BY_OUT
        return bool(self._config.get("fan_in_fan_out"))

    def _update(self, module: str, weight: str, key: str, strengths: Strengths) -> None:
        names = self._factors[module]
        if not (name := self._weight_of(weight)):
            return
        down, up = (self._parts[each].values for each in names)
        if min(len(down.shape), len(up.shape)) < 2:
            return
        if names[0].endswith(".lora_a") and not module.endswith(".weight"):
            down, up = Transposed(down), Transposed(up)  # MLX
        elif module == "token_embd.weight":
            down = Transposed(down)  # llama.cpp
        shape, rank, outputs, inputs = self._now(name).shape, down.shape[0], up.shape[0], math.prod(down.shape[1:])
        is_embedding = (factor := adapters.factor(names[0])) is not None and factor.of_embedding
        flipped = len(shape) == 2 and (is_embedding or self._is_in_by_out(shape, outputs, inputs))
        seen = shape[::-1] if flipped else (*shape[:1], math.prod(shape[1:]))
        if seen != (outputs, inputs) or math.prod(up.shape[1:]) != rank or not rank:
            self._notes.misshapen(_bare(module), [down.shape, up.shape], shape)
            return
        scale = strengths.of(key, rank)
        update = lazy.LowRank(self._now(name).values, Whole(down), Whole(up), scale, flipped)
        self._change(name, update, self._use(*names), f"LoRA update of rank {rank}, × {scale:g}")
        self._use(f"{module}.alpha")
        self._renorm(module, name, int(flipped))
        self._shift_bias(module, scale)

    def _shift_bias(self, module: str, scale: float) -> None:
        stored = self._extras.get((module, "bias"))
        if stored and (bias := self._find(f"{module}.bias")) and self._parts[stored].shape == self._now(bias).shape:
            shifted = lazy.Shifted(self._now(bias).values, Whole(self._parts[stored].values), scale)
            self._change(bias, shifted, self._use(stored), "LoRA bias")

    def _renorm(self, module: str, name: str, axis: int) -> None:
        stored, values = self._extras.get((module, "magnitude")), self._now(name).values
        if not self._notes.takes_magnitude(_bare(module), bool(stored)):
            self._use(stored or "")
        elif stored and self._parts[stored].count == values.shape[axis]:
            renormed = lazy.Renormed.of(values, Whole(self._parts[stored].values), axis)
            self._change(name, renormed, self._use(stored), "DoRA magnitudes")

    def _update_experts(self, module: str, parameter: Parameter, strengths: Strengths) -> None:
        (experts, *matrix), names = parameter.shape, self._factors[module]
        down, up = (self._parts[each] for each in names)
        is_paired = down.ndim == up.ndim == 2 and down.shape[0] == up.shape[1] and experts and not up.shape[1] % experts
        if not is_paired or sorted(matrix) != sorted((up.shape[0], down.shape[1])):
            self._notes.misshapen(parameter.name, [down.shape, up.shape], parameter.shape)
            return
        flipped = matrix[0] != up.shape[0]
        if matrix[0] == matrix[1]:
            flipped = expert_updates.square_is_flipped(self._config, self._model_type)
        rank, parts = down.shape[0] // experts, self._use(*names)
        scale, shared = (
            strengths.of(parameter.name, rank),
            [Whole(each.values, len(parameter.pieces)) for each in parts],
        )
        for piece in parameter.pieces:
            values = self._now(piece.name).values
            update = lazy.ExpertsLowRank(
                values, shared[0], shared[1], scale, flipped, experts, piece.expert, piece.first_row
            )
            self._change(piece.name, update, parts, f"LoRA update of rank {rank} for each expert, × {scale:g}")

    def _scale(self, module: str, stored: str) -> None:
        gains = self._parts[stored]
        if not (name := self._weight_of(f"{module}.weight")) or gains.ndim < 2:
            return
        shape = self._now(name).shape
        of_inputs = gains.shape[0] == 1 if gains.ndim == 2 else self._notes.is_feedforward(_bare(module))
        flipped = self._model_type in _STORES_IN_BY_OUT or (not self._model_type and self._config.get("fan_in_fan_out"))
        axis = int(of_inputs != bool(flipped and not anatomy.is_head(name)))
        if shape[axis : axis + 1] != (gains.count,):
            self._notes.misshapen(_bare(module), [gains.shape], shape)
            return
        parts = self._use(stored)
        self._change(name, lazy.Scaled(self._now(name).values, Whole(gains.values), axis), parts, "IA3 gains")
        if not of_inputs and (bias := self._find(f"{module}.bias")) and self._now(bias).shape == (gains.count,):
            self._change(bias, lazy.Scaled(self._now(bias).values, Whole(gains.values), 0), parts, "IA3 gains")

    def _replace_rows(self, module: str, stored: str) -> None:
        rows, indices = self._parts[stored], self._notes.token_indices(_bare(module))
        if not (name := self._find(f"{module}.weight")):
            # A tied head shares the embedding's rows.
            self._use(stored if self._tied_to and anatomy.is_head(f"{module}.weight") else "")
            return
        shape = self._now(name).shape
        if len(shape) != 2 or rows.shape != (len(indices), shape[1]) or max(indices, default=0) >= shape[0]:
            self._notes.misshapen(_bare(module), [rows.shape], shape)
            return
        replaced = lazy.RowsReplaced(self._now(name).values, Whole(rows.values), indices)
        self._change(name, replaced, self._use(stored), words.plural(len(indices), "trained token"))
