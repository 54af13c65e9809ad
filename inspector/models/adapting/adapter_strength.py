"""The factor by which a loader multiplies a LoRA's up @ down."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.models.adapting import adapters, lora_config
from inspector.models.fit import Refusal, Undecided


def config_of(adapter: Checkpoint) -> Mapping[str, Any]:
    """Where a model lies beside the adapter, `adapter.config` may be that model's."""
    files = adapter.files
    if files.settings is None:
        return files.document(files.beside("adapter_config.json")) or adapter.config
    alpha = files.manifests[0].metadata.get("adapter.lora.alpha")
    return {"lora_alpha": alpha} if alpha else {}


@dataclass(frozen=True)
class Strengths:
    """By module: the `alphas` that are divided by the rank. MLX gives one `fixed` factor instead."""

    alphas: Mapping[str, float]
    by_root: bool = False
    fixed: float | None = None

    def knows(self, module: str) -> bool:
        return self.fixed is not None or module in self.alphas

    def of(self, module: str, rank: int) -> float:
        """With no alpha, kohya's scripts, diffusers and ComfyUI all take the rank for it."""
        if module in self.alphas and rank:
            return self.alphas[module] / (math.sqrt(rank) if self.by_root else rank)
        return 1.0 if self.fixed is None else self.fixed


def read(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], modules: Sequence[str]
) -> Strengths | Refusal | Undecided:
    """`modules` are named as in the adapter's tensors."""
    mlx = config.get("lora_parameters")
    if isinstance(mlx, dict) and isinstance(mlx.get("scale"), int | float):
        return Strengths({}, fixed=mlx["scale"])
    if "peft_type" not in config and "lora_alpha" not in config:
        stored = {module: tensors.get(f"{module}.alpha") for module in modules}
        found = {module: alpha for module, alpha in stored.items() if alpha is not None and alpha.count == 1}
        return Strengths({module: float(alpha.first(1)[0].real) for module, alpha in found.items()})
    if fault := lora_config.fault(config):
        return Refusal(fault)
    bare = {module: module.removeprefix(adapters.PEFT_PREFIX) for module in modules}
    alphas = lora_config.alphas(config, list(bare.values()))
    if not isinstance(alphas, dict):
        return alphas
    return Strengths({module: alphas[bare[module]] for module in modules}, bool(config.get("use_rslora")))
