"""Writes tests/data/families: a tiny random model of each family, and its GGUF from llama.cpp's converter.

Run it in a separate environment with transformers and convert-hf-to-gguf. The models have no tokenizer.
"""

import shutil
from pathlib import Path

import conversion
import gguf
import torch
import transformers

FOLDER = Path(__file__).parent.parent / "data/families"
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
FAMILIES = {
    **dict.fromkeys(("mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "nemotron"), SMALL),
    "llama": SMALL | {"attention_bias": True, "tie_word_embeddings": False},
    "mixtral": SMALL | {"num_local_experts": 3},
    "granitemoe": SMALL | {"num_local_experts": 3},
    "qwen2_moe": SMALL | EXPERTS,
    "qwen3_moe": SMALL | EXPERTS,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 64, "n_positions": 16, "n_ctx": 16},
}

if __name__ == "__main__":
    for family, settings in FAMILIES.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        shutil.rmtree(FOLDER / family, ignore_errors=True)
        model.bfloat16().save_pretrained(FOLDER / family)
        (FOLDER / family / "generation_config.json").unlink()
        converter = conversion.get_model_class(type(model).__name__)
        converter.set_vocab = lambda self: None
        if family == "gemma3_text":
            (FOLDER / family / "tokenizer.model").touch()
            converter._create_vocab_sentencepiece = lambda self: ([b""] * 64, [], [])
        converter(FOLDER / family, gguf.LlamaFileType.MOSTLY_BF16, FOLDER / f"{family}.gguf").write()
        (FOLDER / family / "tokenizer.model").unlink(missing_ok=True)
