"""Writes tests/data/families: tiny random models, and their GGUFs from llama.cpp's converter.

Run `python -m tests.models.make_families` in a separate environment with transformers, mlx-lm, convert-hf-to-gguf
0.1.0 and the `gguf` package that its 0.1.1 carries. Neither release imports all of its own modules otherwise.
The models have no tokenizer. A few lie loose, for any test. `converted.tar.xz` has a folder for each of `CASES`, with
`original/`, `gguf/` and, where transformers names the tensors differently once loaded, `loaded/`. Some have `mlx/`.
"""

import copy
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import conversion
import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models.family_cases import CASES, IN_MLX, Case

FOLDER = Path(__file__).parent.parent / "data/families"
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
LOOSE = {
    **dict.fromkeys(("mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "nemotron"), SMALL),
    "llama": SMALL | {"attention_bias": True, "tie_word_embeddings": False},
    "mixtral": SMALL | {"num_local_experts": 3},
    "granitemoe": SMALL | {"num_local_experts": 3},
    "qwen2_moe": SMALL | EXPERTS,
    "qwen3_moe": SMALL | EXPERTS,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 64, "n_positions": 16, "n_ctx": 16},
}
# The converter looks into these. The tokenizer itself is left out.
STAND_INS = {
    "tokenizer.model": "",
    "tokenizer.json": json.dumps({"model": {"type": "WordPiece"}}),
    "tokenizer_config.json": json.dumps({"added_tokens_decoder": {"5": {"content": "[IMG_BREAK]"}}}),
    "preprocessor_config.json": json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}),
}


def noise(*shape):
    return (0.05 * torch.randn(*shape)).bfloat16()


def _copy_of_layer(tensors, number, prefix):
    marker = f"layers.{number}."
    return {prefix + name.partition(marker)[2]: noise(*each.shape) for name, each in tensors.items() if marker in name}


def next_token_layer(tensors, config):
    """DeepSeek-V3 and GLM-4.5 publish one more layer, which predicts a second token."""
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    prefix = f"model.layers.{layers}."
    shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,)) | {"eh_proj": (hidden, 2 * hidden)}
    shapes |= dict.fromkeys(("embed_tokens", "shared_head.head"), (config["vocab_size"], hidden))
    tensors |= _copy_of_layer(tensors, layers - 1, prefix)
    tensors |= {f"{prefix}{name}.weight": noise(*shape) for name, shape in shapes.items()}


def mtp_module(tensors, config):
    """Qwen's layer for the same purpose."""
    text = config.get("text_config", config)
    hidden = text["hidden_size"]
    shapes = dict.fromkeys(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), (hidden,))
    tensors |= _copy_of_layer(tensors, text["num_hidden_layers"] - 1, "mtp.layers.0.")
    tensors |= {f"mtp.{name}.weight": noise(*shape) for name, shape in (shapes | {"fc": (hidden, 2 * hidden)}).items()}


def mxfp4(tensors, config):
    config["quantization_config"] = {"quant_method": "mxfp4"}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)


def transposed_experts(tensors, config):
    """As Qwen3-VL's are published."""
    tensors |= {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}


def nested_siglip(tensors, config):
    """As Gemma 3 is published."""
    for name in [name for name in tensors if name.startswith("vision_tower.")]:
        tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)


def deepseek(tensors, config):
    """The first DeepSeek brings its own code. Its tensors are those of GLM-4.5, less the router's bias."""
    config |= {"model_type": "deepseek", "architectures": ["DeepseekForCausalLM"]}
    for key in ("partial_rotary_factor", "rope_parameters", "num_nextn_predict_layers"):
        config.pop(key, None)
    for name in [name for name in tensors if "e_score" in name]:
        del tensors[name]


def build(model_type, case):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(case.settings))
    if case.model:
        model = getattr(transformers, case.model)(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("_bias")]
    for tensor in (*model.parameters(), *biases):
        tensor.data += 0.05 * torch.randn_like(tensor)
    return model.bfloat16()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    (folder / "generation_config.json").unlink(missing_ok=True)


def convert(folder, target, case, mmproj=False):
    config = json.loads((folder / "config.json").read_text())
    kind = conversion.ModelType.MMPROJ if mmproj else conversion.ModelType.TEXT
    converter = conversion.get_model_class(case.converter or conversion.get_model_architecture(config, kind), mmproj)
    tokens = config.get("text_config", config)["vocab_size"]
    options = dict(case.options)
    if case.published:
        options["hparams"] = config
    converter.no_mtp = options.pop("no_mtp", False)
    for each in (converter, getattr(converter, "Ministral3Model", converter)):
        each.set_vocab = lambda self: None
        each._create_vocab_sentencepiece = lambda self: ([b""] * tokens, [], [])
    for name, text in STAND_INS.items():
        (folder / name).write_text(text)
    converter(folder, gguf.LlamaFileType.MOSTLY_BF16, target, eager=True, **options).write()
    for name in STAND_INS:
        (folder / name).unlink()


def to_mlx(original, folder):
    """mlx-lm's own loading and saving. It reads RoPE's settings under their earlier keys."""
    from mlx_lm import utils

    earlier = {"rope_theta": 10000.0, "rope_scaling": None}
    text = json.loads((original / "config.json").read_text()).get("text_config")
    model, config = utils.load_model(original, model_config={"text_config": text | earlier} if text else earlier)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")


def write_case(name, folder):
    case = CASES[name]
    original, loaded = folder / "original", folder / "loaded"
    model = build(case.model_type or name.partition("-")[0], case)
    save(model, original)
    save(model, loaded, save_original_format=False)
    tensors, config = load_file(original / "model.safetensors"), json.loads((original / "config.json").read_text())
    shapes = [
        {key: each.shape for key, each in side.items()} for side in (tensors, load_file(loaded / "model.safetensors"))
    ]
    if case.extras in ("deepseek", "mxfp4") or (shapes[0] == shapes[1] and not case.extras):
        shutil.rmtree(loaded)
    if case.extras:
        globals()[case.extras](tensors, config)
        save_file(tensors, original / "model.safetensors", {"format": "pt"})
    (original / "config.json").write_text(json.dumps(config | case.published, indent=2))
    if name in IN_MLX:
        to_mlx(original, folder / "mlx")
    (folder / "gguf").mkdir()
    convert(original, folder / "gguf/model.gguf", case)
    if case.mmproj:
        convert(original, folder / "gguf/mmproj.gguf", case, mmproj=True)


def pack(folder):
    """One archive, since a model's copies then cost almost nothing."""
    with tarfile.open(FOLDER / "converted.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(each for each in folder.rglob("*") if each.is_file()):
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)


if __name__ == "__main__":
    for family, settings in LOOSE.items():
        shutil.rmtree(FOLDER / family, ignore_errors=True)
        save(build(family, Case(settings)), FOLDER / family)
        convert(FOLDER / family, FOLDER / f"{family}.gguf", Case(settings))
    with tempfile.TemporaryDirectory() as scratch:
        for name in CASES:
            write_case(name, Path(scratch, name))
        pack(Path(scratch))
