"""Sound and spoilt LoRAs of a Llama. With PEFT installed, `python -m tests.operations.adapter_cases` tries each."""

import tempfile
import warnings
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save

import inspector
from tests.helpers import DATA, as_json, write_all

BASE = DATA / "families" / "llama"
PREFIX = "base_model.model."
Q = f"{PREFIX}model.layers.0.self_attn.q_proj"


@cache
def base_shapes():
    return {name.removesuffix(".weight"): tensor.shape for name, tensor in inspector.open(BASE).items()}


def lora(targets=("q_proj", "v_proj"), rank=4, dora=False, **ranks):
    tensors = {}
    for module, shape in base_shapes().items():
        if (kind := module.rpartition(".")[2]) in targets:
            tensors[f"{PREFIX}{module}.lora_A.weight"] = torch.ones(ranks.get(kind, rank), shape[1])
            tensors[f"{PREFIX}{module}.lora_B.weight"] = torch.ones(shape[0], ranks.get(kind, rank))
            tensors |= {f"{PREFIX}{module}.lora_magnitude_vector": torch.ones(shape[0])} if dora else {}
    return tensors


def renamed(old, new):
    return {name.replace(old, new): tensor for name, tensor in lora().items()}


def without(part):
    return {name: tensor for name, tensor in lora().items() if part not in name}


def with_embedding(added=0):
    rows, hidden = base_shapes()["model.embed_tokens"]
    return lora() | {f"{PREFIX}model.embed_tokens.weight": torch.ones(rows + added, hidden)}


def with_biases():
    return lora() | {name.replace(".weight", ".bias"): up[:, 0].clone() for name, up in without("lora_A").items()}


def files(tensors, changes=(), base=BASE):
    """A change to `...` removes the key, and `changes` of None the whole config."""
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
    config |= {"task_type": "CAUSAL_LM", "base_model_name_or_path": str(base), **dict(changes or ())}
    companion = {"adapter_config.json": as_json({key: value for key, value in config.items() if value is not ...})}
    return {"adapter_model.safetensors": save(tensors), **({} if changes is None else companion)}


RANK, TARGETS, CONFIG = (("error", f"adapter-{what}") for what in ("rank", "targets", "config"))
MISSING, SOME = ("error", "missing-tensor"), ("warning", "adapter-targets")
# The tensors, the changes to the config, and the finding. With none, PEFT must use every tensor and miss none.
CASES = {
    "sound": (lora, {}, None),
    "rank pattern": (lambda: lora(v_proj=2), {"rank_pattern": {r"layers\.\d+\.self_attn\.v_proj": 2}}, None),
    "regex targets": (lora, {"target_modules": r".*\.[qv]_proj"}, None),
    "default targets": (lora, {"target_modules": None}, None),
    "a target of other models": (lora, {"target_modules": ["q_proj", "v_proj", "c_attn"]}, None),
    "one layer": (lambda: without("layers.1."), {"layers_to_transform": [0]}, None),
    "excluded": (lambda: without("v_proj"), {"exclude_modules": ["v_proj"]}, None),
    "dora": (lambda: lora(dora=True), {"use_dora": True}, None),
    "saved embedding": (with_embedding, {"modules_to_save": ["embed_tokens", "score"]}, None),
    "no head": (lambda: renamed("model.layers", "layers"), {"task_type": "FEATURE_EXTRACTION"}, None),
    "the default adapter's name": (lambda: renamed(".weight", ".default.weight"), {}, None),
    "biases": (with_biases, {"lora_bias": True}, None),
    "other rank": (lora, {"r": 8}, RANK),
    "lost rank pattern": (lambda: lora(v_proj=2), {}, RANK),
    "stale rank pattern": (lora, {"rank_pattern": {"v_proj": 2}}, RANK),
    "factors disagree": (lambda: lora() | {f"{Q}.lora_B.weight": lora(rank=2)[f"{Q}.lora_B.weight"]}, {}, RANK),
    "lost A": (lambda: without(f"{Q}.lora_A"), {}, MISSING),
    "lost B": (lambda: without("lora_B"), {}, MISSING),
    "lost magnitudes": (lora, {"use_dora": True}, MISSING),
    "lost embedding": (lora, {"modules_to_save": ["embed_tokens"]}, MISSING),
    "one layer's saved norm lost": (
        lambda: lora() | {f"{PREFIX}model.layers.0.input_layernorm.weight": torch.ones(base_shapes()["model.norm"])},
        {"modules_to_save": ["input_layernorm"]},
        MISSING,
    ),
    "no config": (lora, None, CONFIG),
    "no type": (lora, {"peft_type": ...}, CONFIG),
    "rank as text": (lora, {"r": "4"}, CONFIG),
    "broken regex": (lora, {"target_modules": "*_proj"}, CONFIG),
    "a name as regex": (lora, {"target_modules": "q_proj"}, TARGETS),
    "other targets": (lora, {"target_modules": ["k_proj"]}, TARGETS),
    "no prefix": (lambda: renamed(PREFIX, ""), {}, TARGETS),
    "prefix twice": (lambda: renamed(PREFIX, PREFIX * 2), {}, TARGETS),
    "compiled": (lambda: renamed(PREFIX, f"_orig_mod.{PREFIX}"), {}, TARGETS),
    "compiled base": (lambda: renamed(PREFIX, f"{PREFIX}_orig_mod."), {}, TARGETS),
    "adapter's name": (lambda: renamed(".weight", ".other.weight"), {}, TARGETS),
    "one model. less": (lambda: renamed("model.layers", "layers"), {}, TARGETS),
    "a target less": (lora, {"target_modules": ["q_proj"]}, SOME),
    "a target more": (lambda: without("v_proj"), {}, SOME),
    "a deeper base": (lambda: lora() | renamed("layers.0", "layers.9"), {}, SOME),
    "ignored magnitudes": (lambda: lora(dora=True), {}, SOME),
    "a wider base": (lambda: lora() | {f"{Q}.lora_A.weight": torch.ones(4, 999)}, {}, ("error", "adapter-base")),
    "added tokens": (lambda: with_embedding(2), {"modules_to_save": ["embed_tokens"]}, ("warning", "adapter-base")),
}


def by_peft(folder, has_head):
    from peft import PeftModel
    from transformers import AutoModel, AutoModelForCausalLM

    base = (AutoModelForCausalLM if has_head else AutoModel).from_pretrained(BASE)
    try:
        model = PeftModel.from_pretrained(base, folder)
        result = model.load_adapter(folder, "default")
    except Exception as error:
        return f"raises {type(error).__name__}"
    lost, ignored = len(result.missing_keys), len(result.unexpected_keys)
    return f"misses {lost} and ignores {ignored}" if lost or ignored else None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, (tensors, changes, finding) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_all(Path(folder), files(tensors(), changes))
            outcome = by_peft(folder, name != "no head")
        print("agrees" if bool(outcome) == bool(finding) else "DISAGREES", name, outcome, finding, sep=" | ")
