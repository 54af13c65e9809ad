"""Small real training runs, sound and failing: a byte-level transformer that learns Python's own manual."""

import copy
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from torch import nn

_CONTEXT, _BATCH, _HEADS = 24, 8, 2


@dataclass(frozen=True)
class Setting:
    """What varies between one set of runs and another."""

    seed: int = 0
    width: int = 32
    layers: int = 3
    steps: int = 240
    every: int = 20
    rate: float = 2e-3
    onset: int = 130


@dataclass(frozen=True)
class Run:
    name: str
    schedule: str = "cosine"
    fault: str | None = None
    saves: str = "even"
    sgd: bool = False
    batch_norm: bool = False
    tuning: str | None = None
    dtype: torch.dtype = torch.float32
    has_log: bool = True


RUNS = (
    Run("warm-up, cosine to zero, zero biases"),
    Run("SGD, step decay, BatchNorm, uneven intervals", "steps", saves="uneven", sgd=True, batch_norm=True),
    Run("warm restarts", "restarts"),
    Run("pure BF16, layers unfrozen later", tuning="unfreeze", dtype=torch.bfloat16),
    Run("LoRA from zero, doubling intervals", "long warm-up", saves="doubling", tuning="lora"),
    Run("SGD diverges", "constant", "diverge", sgd=True),
    Run("the learning rate leaps", fault="rate"),
    Run("a layer is cut from the gradient", "constant", "cut"),
    Run("resumed from an old checkpoint", fault="rollback"),
    Run("a layer is initialised again", fault="reset"),
)
FURTHER_RUNS = (
    Run("pure BF16, cosine to zero", dtype=torch.bfloat16),
    Run("pure BF16, step decay", "steps", dtype=torch.bfloat16),
    Run("SGD, cosine to zero", sgd=True),
    Run("LoRA, cosine to zero", tuning="lora"),
    Run("step decay", "steps"),
    Run("a long warm-up", "long warm-up"),
    Run("a layer's gradient is zero, under momentum", fault="zero"),
    Run("resumed without its weights", fault="fresh"),
    Run("one of four ranks loads an old shard", fault="stale"),
    Run("one of eight ranks is no longer updated", fault="stuck"),
    Run("every gradient is zero, and there is no log", "constant", "all zero", has_log=False),
)


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.lora_A = nn.Linear(base.in_features, 4, bias=False)
        self.lora_B = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + 2 * self.lora_B(self.lora_A(x))


class Block(nn.Module):
    def __init__(self, width: int, batch_norm: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.BatchNorm1d(width) if batch_norm else nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).view(*x.shape[:2], 3, _HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.mlp_norm(x.flatten(0, 1))))).view_as(x)


class Model(nn.Module):
    def __init__(self, setting: Setting, batch_norm: bool) -> None:
        super().__init__()
        self.embed_tokens, self.positions = nn.Embedding(128, setting.width), nn.Embedding(_CONTEXT, setting.width)
        self.layers = nn.Sequential(*(Block(setting.width, batch_norm) for _ in range(setting.layers)))
        self.norm, self.lm_head = nn.LayerNorm(setting.width), nn.Linear(setting.width, 128, bias=False)
        self.apply(_initialise)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.lm_head(self.norm(self.layers(self.embed_tokens(tokens) + self.positions.weight)))


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=0.05)
    if isinstance(module, nn.Linear) and module.bias is not None:
        nn.init.zeros_(module.bias)


def _schedule(name: str, steps: int) -> Callable[[int], float]:
    warm, cycle = steps // 5, steps // 3
    return {
        "constant": lambda step: 1.0,
        "cosine": lambda step: min(step / warm, (1 + math.cos(math.pi * max(step - warm, 0) / (steps - warm))) / 2),
        "steps": lambda step: 0.1 ** (step // cycle),
        "restarts": lambda step: (1 + math.cos(math.pi * (step % cycle) / cycle)) / 2,
        "long warm-up": lambda step: min(2 * step / steps, 1),
    }[name]


def _saves(kind: str, setting: Setting) -> Sequence[int]:
    if kind == "doubling":
        return [0, *(2**power for power in range(setting.steps.bit_length())), setting.steps]
    if kind == "uneven":
        return [*(1 + torch.randperm(setting.steps)[:11]).tolist(), setting.steps]
    return range(setting.every, setting.steps + 1, setting.every)


def _prepare(run: Run, model: Model) -> None:
    if run.tuning == "unfreeze":
        model.layers[:-1].requires_grad_(False)
        model.embed_tokens.requires_grad_(False)
    if run.tuning == "lora":
        model.requires_grad_(False)
        for block in model.layers:
            block.qkv, block.up = Adapted(block.qkv), Adapted(block.up)


def _replace_weights(fault: str | None, model: Model, old: dict[str, torch.Tensor]) -> None:
    if fault == "rollback":
        model.load_state_dict(old)
    if fault in ("reset", "fresh"):
        (model if fault == "fresh" else model.layers[1]).apply(_initialise)
    if fault == "stale":
        _set_share(model, old, ranks=4)


def _set_share(model: Model, source: dict[str, torch.Tensor], ranks: int) -> None:
    for name, values in model.named_parameters():
        values.data.tensor_split(ranks)[1].copy_(source[name].tensor_split(ranks)[1])


def _lose_gradients(fault: str | None, model: Model) -> None:
    if fault in ("cut", "zero", "all zero"):
        (model if fault == "all zero" else model.layers[1]).zero_grad(set_to_none=fault == "cut")


def train(run: Run, setting: Setting, folder: Path) -> Path:
    """Writes `checkpoint-N/` as transformers' Trainer does. A fault strikes at the step `setting.onset`."""
    torch.manual_seed(setting.seed)
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")[:200_000]))
    model = Model(setting, run.batch_norm)
    _prepare(run, model)
    parameters = list(model.to(run.dtype).parameters())
    rate, schedule = setting.rate * (25 if run.sgd else 1), _schedule(run.schedule, setting.steps)
    optimiser = (
        torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=1e-4, foreach=True)
        if run.sgd
        else torch.optim.AdamW(parameters, rate, weight_decay=0.1, fused=True)
    )
    saves, log, old = _saves(run.saves, setting), [], {}
    for step in range(setting.steps + 1):
        fault = run.fault if step >= setting.onset else None
        if step == 2 * setting.every:
            old = copy.deepcopy(model.state_dict())
        if step == setting.onset:
            last = copy.deepcopy(model.state_dict())
            _replace_weights(fault, model, old)
        if step == setting.onset and run.tuning == "unfreeze":
            model.requires_grad_(True)
        if step:
            batch = text[torch.randint(len(text) - _CONTEXT - 1, (_BATCH, 1)) + torch.arange(_CONTEXT + 1)]
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())
            optimiser.zero_grad()
            # A loss that is summed where it was averaged is a common way to diverge.
            (loss * (_BATCH * _CONTEXT if fault == "diverge" else 1)).backward()
            _lose_gradients(fault, model)
            norm = nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
            now = optimiser.param_groups[0]["lr"] = rate * schedule(step - 1) * (40 if fault == "rate" else 1)
            optimiser.step()
            if fault == "stuck":
                _set_share(model, last, ranks=8)
            log.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "learning_rate": now})
        if step in saves:
            (home := folder / f"checkpoint-{step}").mkdir(parents=True)
            save_file(model.state_dict(), home / "model.safetensors")
        if step in saves and run.has_log:
            (home / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": log}))
    return folder
