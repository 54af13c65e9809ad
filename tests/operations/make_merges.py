"""Writes tests/data/merges: tiny models, adapters for them, and what PEFT itself makes of the two.

Each adapter is saved, loaded again and merged, as a user would. Run it in a separate environment with peft.
"""

import shutil
from pathlib import Path

import torch
import transformers as tf
from peft import IA3Config, LoraConfig, PeftModel, TrainableTokensConfig, get_peft_model
from safetensors.torch import save_file

FOLDER = Path(__file__).parent.parent / "data/merges"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 40, "num_key_value_heads": 1, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
SMALL = TEXT | {"num_hidden_layers": 1, "pad_token_id": 0}
VISION = SIZES | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
EXPERTS = SMALL | {"num_local_experts": 3, "num_experts_per_tok": 2}


class Convolutions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.image = torch.nn.Conv1d(4, 6, 3), torch.nn.Conv2d(4, 4, (3, 2))
        self.point = torch.nn.Conv2d(5, 6, 1)


BASES = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, attention_bias=True, tie_word_embeddings=False)),
    "tied": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SMALL, tie_word_embeddings=True)),
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=40, n_positions=8)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**EXPERTS | {"intermediate_size": 16})),
    "gpt-oss": lambda: tf.GptOssForCausalLM(tf.GptOssConfig(**EXPERTS | {"intermediate_size": 16})),
    "gemma3": lambda: tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(text_config=SMALL, vision_config=VISION, mm_tokens_per_image=4)
    ),
    "mistral3": lambda: tf.Mistral3ForConditionalGeneration(
        tf.Mistral3Config(text_config=SMALL | {"model_type": "mistral"}, vision_config=VISION | {"head_dim": 8})
    ),
    "llava": lambda: tf.LlavaForConditionalGeneration(
        tf.LlavaConfig(text_config=tf.LlamaConfig(**SMALL), vision_config=tf.CLIPVisionConfig(**VISION))
    ),
    "convolutions": Convolutions,
}


def lora(*targets, **options):
    return LoraConfig(**{"r": 2, "lora_alpha": 4, "target_modules": list(targets)} | options)


STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADAPTERS = {
    "llama/plain": lora("q_proj", "k_proj", "v_proj", "down_proj"),
    "llama/patterns": lora(
        "q_proj",
        "v_proj",
        "up_proj",
        use_rslora=True,
        alpha_pattern={r"layers\.[1-9]\..*_proj": 32, "q_proj": 1, "^v_proj": 99},
        rank_pattern={r"0\.self_attn\.(q|v)_proj": 3},
    ),
    "llama/dora": lora("q_proj", "down_proj", "embed_tokens", use_dora=True),
    "llama/embeddings": lora("embed_tokens", "lm_head"),
    "llama/saved-whole": lora("v_proj", modules_to_save=["lm_head", "input_layernorm"], bias="all"),
    "llama/factor-bias": lora("q_proj", lora_bias=True),
    "llama/tokens": lora("q_proj", trainable_token_indices=[7, 3, 39]),
    "llama/tokens-alone": TrainableTokensConfig(token_indices=[5, 1], target_modules=["embed_tokens"]),
    "llama/ia3": IA3Config(target_modules=["q_proj", "v_proj", "o_proj"], feedforward_modules=["o_proj"]),
    "llama/parameter": lora(target_parameters=["self_attn.q_proj.weight"]),
    "llama/pissa": lora("q_proj", init_lora_weights="pissa"),
    "tied/head": lora("lm_head"),
    "tied/embedding": lora("embed_tokens"),
    "tied/both": lora("embed_tokens", "lm_head"),
    "tied/ensured": lora("embed_tokens", ensure_weight_tying=True),
    "tied/saved-whole": lora("q_proj", modules_to_save=["lm_head", "embed_tokens"]),
    "tied/tokens": lora("q_proj", trainable_token_indices={"embed_tokens": [2, 9]}),
    "gpt2/plain": lora("c_attn", "c_proj"),
    "gpt2/dora": lora("c_attn", "c_proj", use_dora=True),
    "gpt2/ia3": IA3Config(target_modules=["c_attn", "attn.c_proj", "mlp.c_proj"], feedforward_modules=["mlp.c_proj"]),
    "mixtral/experts": lora("q_proj", target_parameters=STACKS, alpha_pattern={"experts.down_proj": 10}),
    "gpt-oss/experts": lora(target_parameters=STACKS),
    "gpt-oss/square": lora(target_parameters=STACKS[1:]),
    "gemma3/plain": lora("q_proj", "down_proj"),
    "mistral3/plain": lora("q_proj", "linear_1"),
    "llava/plain": lora("q_proj", "linear_1", "lm_head"),
    "convolutions/plain": lora("line", "image", "point"),
    "convolutions/dora": lora("line", "image", "point", use_dora=True),
}


def shake(parameters):
    for parameter in parameters:
        parameter.data += 0.03 * torch.randn_like(parameter)


def save(model, folder):
    if isinstance(model, tf.PreTrainedModel):
        model.save_pretrained(folder)
        (folder / "generation_config.json").unlink()
    else:
        folder.mkdir(parents=True)
        save_file(model.state_dict(), folder / "model.safetensors")


def base(name):
    torch.manual_seed(0)
    model = BASES[name]()
    shake(model.parameters())
    return model


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name in BASES:
        save(base(name), FOLDER / name / "base")
    for case, config in ADAPTERS.items():
        name, adapter = case.partition("/")[0], FOLDER / case / "adapter"
        adapted = get_peft_model(base(name), config)
        shake(parameter for parameter in adapted.parameters() if parameter.requires_grad)
        adapted.save_pretrained(adapter)
        (adapter / "README.md").unlink()
        save(PeftModel.from_pretrained(base(name), adapter).merge_and_unload(), FOLDER / case / "merged")
