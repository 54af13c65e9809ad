"""A tiny random model of any family, built and saved by transformers itself."""

from pathlib import Path
from typing import Any

import torch
import transformers

CAUSAL = """
apertus arcee bamba bloom codegen cohere cohere2 deepseek_v2 deepseek_v3 dots1 ernie4_5 ernie4_5_moe exaone4 falcon
falcon_mamba gemma gemma2 gemma3_text glm glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe helium
hunyuan_v1_dense jamba lfm2 llama llama4_text mamba minimax_m2 ministral mistral mixtral mpt nemotron olmo olmo2 olmo3
olmoe opt persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next rwkv seed_oss smollm3 stablelm starcoder2
xglm
"""
HEADS = {
    "AutoModelForCausalLM": CAUSAL,
    "AutoModelForMaskedLM": "albert bert deberta-v2 distilbert electra modernbert mpnet roberta xlm-roberta",
    "AutoModelForSeq2SeqLM": "bart m2m_100 mbart mt5 pegasus t5",
    "AutoModelForImageClassification": "beit dinov2 vit",
    "AutoModelForImageTextToText": "gemma3 llava mistral3 paligemma",
    "AutoModelForSpeechSeq2Seq": "whisper",
    "AutoModel": "clip siglip",
}
FAMILIES = {family: head for head, listed in HEADS.items() for family in listed.split()}
_SIZES = {
    "hidden_size d_model n_embd dim attention_hidden_size projection_dim projection_size word_embed_proj_dim": 32,
    "pooler_hidden_size": 32,
    "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp": 48,
    "moe_intermediate_size shared_expert_intermediate_size embedding_size": 24,
    "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers": 4,
    "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads num_experts_per_tok linear_num_key_heads linear_num_value_heads": 2,
    "head_dim d_kv rotary_dim qk_rope_head_dim qk_nope_head_dim v_head_dim": 8,
    "linear_key_head_dim linear_value_head_dim": 8,
    "num_experts num_local_experts n_routed_experts mamba_n_heads": 4,
    "kv_lora_rank q_lora_rank mamba_d_state": 16,
    "first_k_dense_replace n_group topk_group n_shared_experts bos_token_id decoder_start_token_id": 1,
    "moe_num_experts": 8,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "vocab_size": 96,
    "max_position_embeddings n_positions max_source_positions max_target_positions max_seq_len": 64,
}
_TINY = {key: size for keys, size in _SIZES.items() for key in keys.split()}


def _shrunk(kind: Any) -> dict[str, Any]:
    usual = kind()
    settings = {key: size for key, size in _TINY.items() if key in vars(usual)}
    for name in kind.sub_configs:
        if isinstance(inner := getattr(usual, name, None), transformers.PreTrainedConfig):
            settings[name] = _shrunk(type(inner)) | {"model_type": inner.model_type}
    if "qk_rope_head_dim" in settings:
        settings["num_key_value_heads"] = 4
    return settings


def save_tiny(family: str, folder: Path, seed: int) -> Path:
    kind = transformers.CONFIG_MAPPING[family]
    torch.manual_seed(seed)
    getattr(transformers, FAMILIES[family]).from_config(kind(**_shrunk(kind))).save_pretrained(folder)
    return folder
