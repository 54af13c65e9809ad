"""Is an optimiser's state named as the optimiser itself has it? Over many architectures, groupings and savers."""

import json
import random
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import inspector
from benchmarks.measure import Row
from inspector.core.job import Job
from inspector.models.authority import Transformers
from inspector.sources.access import Access
from tests import optimisers

MODELS = {
    "AutoModelForCausalLM": "llama qwen2 qwen3 gemma2 gemma3_text phi phi3 olmo2 mixtral qwen3_moe gpt2 gpt_neox gptj "
    "opt bloom falcon mamba",
    "AutoModelForMaskedLM": "bert roberta distilbert albert deberta-v2 electra",
    "AutoModelForSeq2SeqLM": "t5 bart",
    "AutoModelForImageClassification": "vit resnet convnext",
}
SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"), 16),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "ffn_dim", "d_ff", "hidden_dim"), 24),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "max_position_embeddings", "image_size"), 32),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_decoder_layers"), 3),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1),
    "vocab_size": 40,
    "head_dim": 8,
    "d_kv": 8,
    "rotary_dim": 4,
    "num_experts": 8,
    "num_local_experts": 8,
    "hidden_sizes": [8, 8, 16, 16],
    "depths": [1, 2, 1, 1],
}


def build(auto: str, model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    usual = kind().to_dict()
    keys = {kind.attribute_map.get(key, key): size for key, size in SIZES.items()}
    return getattr(transformers, auto).from_config(kind(**{key: size for key, size in keys.items() if key in usual}))


def as_trainer(model: Any) -> list[dict[str, Any]]:
    decays = set(transformers.Trainer.get_decay_parameter_names(None, model))
    trained = [(name in decays, each) for name, each in model.named_parameters() if each.requires_grad]
    return [{"params": [each for decays, each in trained if decays == wanted]} for wanted in (True, False)]


def outcomes(model: Any, folder: Path, authority: Transformers) -> Iterator[tuple[str, tuple[int, int, int]]]:
    model.save_pretrained(folder)
    (folder / "trainer_state.json").write_text("{}")
    # One child answers for all the models, and opening then finds the answer in the cache.
    config = json.loads((folder / "config.json").read_text())
    authority.consult({"parameters_of": config}, "", Access().cache, Job())
    rng = random.Random(0)
    for frozen in (0, 0.2):
        for each in model.parameters():
            each.requires_grad = rng.random() >= frozen
        for groups in (
            as_trainer,
            torch.nn.Module.parameters,
            optimisers.by_rank,
            optimisers.by_name,
            optimisers.top_down,
        ):
            optimisers.step_at_random(model, optimiser := torch.optim.AdamW(groups(model)))
            is_usual = not frozen and groups not in (optimisers.by_name, optimisers.top_down)
            saves = {"ckpt.pt": {"model": model.state_dict(), "optimizer": optimiser.state_dict()}}
            if groups is as_trainer:
                saves["optimizer.pt"] = optimiser.state_dict()
            for name, content in saves.items():
                torch.save(content, folder / name)
                with inspector.open(folder / name) as checkpoint:
                    yield name if is_usual else "other", optimisers.judge(checkpoint, model, optimiser)
    shutil.rmtree(folder)


def run(folder: Path) -> Iterator[Row]:
    transformers.logging.set_verbosity_error()
    models = [(auto, each) for auto, listed in MODELS.items() for each in listed.split()]
    totals: dict[str, Counter[str]] = {}
    with Transformers() as authority:
        for auto, model_type in models:
            for kind, counts in outcomes(build(auto, model_type), folder / model_type, authority):
                totals.setdefault(kind, Counter()).update(dict(zip(("right", "wrong", "left"), counts, strict=True)))
    works = {
        "optimizer.pt": "a Trainer's `optimizer.pt` beside safetensors",
        "ckpt.pt": "one file with the model",
        "other": "sorted groups, a group for each module, or a fifth frozen at random",
    }
    for kind, work in works.items():
        counts = totals[kind]
        measured = f"{counts['right']:,} named, {counts['left']:,} left numbered, {counts['wrong']} wrong"
        yield Row(
            f"Parameters' state in {len(models)} architectures: {work}", measured, "none wrong", not counts["wrong"]
        )
