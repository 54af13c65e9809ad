"""The tiny models that make_families.py converts: at least one for each record with a GGUF architecture."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    """`model` is a class of transformers, where the causal model of that type is not meant."""

    settings: dict
    model_type: str = ""
    model: str = ""
    converter: str = ""  # Where the converter spells the class differently.
    extras: str = ""  # A function of make_families.py, for what published files hold and transformers does not save.
    mmproj: bool = False
    options: dict = field(default_factory=dict)
    published: dict = field(default_factory=dict)  # Keys of published configs that transformers now omits.


TOKENS = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PLAIN = TOKENS | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
PLAIN |= {"max_position_embeddings": 64}
GROUPED = PLAIN | {"num_key_value_heads": 2}
DENSE = GROUPED | {"head_dim": 8}
TWO = DENSE | {"num_hidden_layers": 2}
GEMMA3 = DENSE | {"sliding_window_pattern": 1}
USED = {"num_experts_per_tok": 2}
LOCAL = USED | {"num_local_experts": 3, "intermediate_size": 8}
QWEN = USED | {"num_experts": 3, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
ROUTED = USED | {"n_routed_experts": 3, "n_shared_experts": 1, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 1, "topk_group": 1, "num_hidden_layers": 2}
LATENT = PLAIN | ROUTED | {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 16, "qk_rope_head_dim": 4}
LATENT |= {"qk_nope_head_dim": 8, "v_head_dim": 6}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 4, "mamba_expand": 2}
GRANITE4 = GROUPED | MAMBA | {"shared_intermediate_size": 16, "position_embedding_type": "rope"}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 16}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}
ATTENTION = {"layer_types": ["attention"]}
LINEAR = TWO | {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
LFM = GROUPED | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
GLOBAL_HEADS = {"global_head_dim": 16}
GEMMA4 = TWO | GLOBAL_HEADS | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 |= {"vocab_size_per_layer_input": 40, "hidden_size_per_layer_input": 0}
ERNIE = {"num_hidden_layers": 2, "moe_num_experts": 3, "moe_k": 2, "moe_intermediate_size": 8}
HUNYUAN = {"moe_intermediate_size": [8], "moe_topk": [2], "num_shared_expert": [1]}
NEMOTRON = DENSE | USED | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 4}
NEMOTRON |= {"n_routed_experts": 3, "moe_intermediate_size": 8, "moe_shared_expert_intermediate_size": 8}
PATTERN = {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3}
GPT2 = TOKENS | {"n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 64, "n_ctx": 64, "n_inner": 128}
T5 = TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
ROBERTA = PLAIN | {"pad_token_id": 1, "bos_token_id": 0, "max_position_embeddings": 66, "type_vocab_size": 1}
LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
NOMIC = {"n_positions": 8192, "activation_function": "swiglu", "causal": False, "prenorm": False, "n_inner": 32}
NOMIC |= dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"), False)
NOMIC |= {"rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None, "num_experts": 0, "head_dim": 8}


def _rope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, **more}}


SECTIONS = _rope(mrope_section=[2, 1, 1])
SIGLIP = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"image_size": 8, "patch_size": 2}
DEEPER = {"num_hidden_layers": 3}  # The converter names a projector's modules only up to the number of layers.
PIXTRAL = SIGLIP | DEEPER | {"model_type": "pixtral", "head_dim": 8, "hidden_act": "silu"}
QWEN_EYE = {"depth": 3, "num_heads": 2, "patch_size": 2, "hidden_size": 8, "intermediate_size": 12}
QWEN_EYE |= {"out_hidden_size": 32}
QWEN3_EYE = QWEN_EYE | {"num_position_embeddings": 16, "deepstack_visual_indexes": [1]}
QWEN35_EYE = QWEN3_EYE | {"deepstack_visual_indexes": []}
QWEN35 = LINEAR | _rope(mrope_section=[2, 1, 1], partial_rotary_factor=1.0) | {"mtp_num_hidden_layers": 1}
LLAMA4 = DENSE | LOCAL | {"num_experts_per_tok": 1, "intermediate_size_mlp": 24, "intermediate_size": 32}
LLAMA4_EYE = SIGLIP | DEEPER | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
GLM4V = GROUPED | {"num_attention_heads": 2, "num_key_value_heads": 1}
GLM4V |= _rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.5)
LLAMA_TEXT = DENSE | {"model_type": "llama"}


def _seeing(model, text, vision, model_type="", mmproj=True, extras="", **more):
    settings = {"text_config": text, "vision_config": vision, **more}
    return Case(settings, model_type, f"{model}ForConditionalGeneration", mmproj=mmproj, extras=extras)


_DENSE_TYPES = "mistral qwen2 qwen3 gemma nemotron granite smollm3 arcee ernie4_5 seed_oss glm glm4"
_GROUPED_TYPES = "olmo olmo2 cohere starcoder2 stablelm phi3 exaone4"
CASES = {
    **dict.fromkeys(_DENSE_TYPES.split(), Case(DENSE)),
    **dict.fromkeys(_GROUPED_TYPES.split(), Case(GROUPED)),
    "llama": Case(TWO | {"attention_bias": True}),
    "ministral3": Case(DENSE),
    "gemma2": Case(TWO),
    "gemma3_text": Case(GEMMA3),
    "phi": Case(PLAIN | {"intermediate_size": 128}),
    "cohere2": Case(GROUPED | {"num_hidden_layers": 4}, published={"rotary_pct": 1.0}),
    "olmo3": Case(GROUPED),
    "hunyuan_v1_dense": Case(DENSE),
    "mixtral": Case(DENSE | LOCAL),
    "phimoe": Case(
        GROUPED | LOCAL | {"attention_bias": True, "lm_head_bias": True},
        converter="PhiMoEForCausalLM",
        published={"original_max_position_embeddings": 64},
    ),
    "minimax_m2": Case(DENSE | LOCAL | {"rotary_dim": 8, "scoring_func": "sigmoid"}),
    "olmoe": Case(PLAIN | QWEN | {"intermediate_size": 8}),
    "qwen2_moe": Case(DENSE | QWEN),
    "qwen3_moe": Case(DENSE | QWEN),
    "granitemoe": Case(GROUPED | LOCAL),
    "granitemoeshared": Case(GROUPED | LOCAL | {"shared_intermediate_size": 16}),
    "granitemoehybrid": Case(GRANITE4 | HYBRID | LOCAL, published=HYBRID),
    "granitemoehybrid-dense": Case(GRANITE4 | HYBRID | NO_EXPERTS, published=HYBRID),
    "granitemoehybrid-micro": Case(GRANITE4 | NO_EXPERTS | ATTENTION, published=ATTENTION),
    "deepseek": Case(DENSE | ROUTED | {"scoring_func": "softmax"}, "glm4_moe", "", "DeepseekForCausalLM", "deepseek"),
    "deepseek_v2": Case(LATENT),
    "deepseek_v3": Case(LATENT, extras="next_token_layer"),
    "dots1": Case(PLAIN | ROUTED | {"num_key_value_heads": 4}),
    "glm4_moe": Case(DENSE | ROUTED | {"num_nextn_predict_layers": 1}, extras="next_token_layer"),
    "glm4_moe_lite": Case(LATENT | {"num_nextn_predict_layers": 1}, extras="next_token_layer"),
    "gpt_oss": Case(TWO | LOCAL | {"intermediate_size": 32}),
    "gpt_oss-mxfp4": Case(TWO | LOCAL | {"intermediate_size": 32}, extras="mxfp4"),
    "llama4_text": Case(LLAMA4 | {"num_hidden_layers": 4, "intermediate_size": 8, "num_local_experts": 2}),
    "qwen3_next": Case(LINEAR | QWEN, extras="mtp_module", options={"fuse_gate_up_exps": True}),
    "qwen3_5_text": Case(QWEN35, options={"no_mtp": True}, extras="mtp_module"),
    "gemma3_text-embedding": Case(DENSE | {"use_bidirectional_attention": True}, model="Gemma3TextModel"),
    "gemma4_text": Case(GEMMA4 | {"hidden_size_per_layer_input": 4}, published=GLOBAL_HEADS),
    "gemma4_text-moe": Case(GEMMA4 | {"enable_moe_block": True, "top_k_experts": 2} | QWEN, published=GLOBAL_HEADS),
    "ernie4_5_moe": Case(GROUPED | ERNIE),
    "hunyuan_v1_moe": Case(DENSE | {"num_experts": 3, "moe_topk": 2, "intermediate_size": 8}, published=HUNYUAN),
    "nemotron_h": Case(NEMOTRON | PATTERN, published=PATTERN),
    "gpt2": Case(GPT2),
    "gpt_bigcode": Case(GPT2),
    "gpt_neox": Case(PLAIN, published={"rotary_pct": 0.25}),
    "bloom": Case(TOKENS | {"hidden_size": 32, "n_layer": 1, "n_head": 4}),
    "falcon": Case(PLAIN | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-7b": Case(PLAIN | {"multi_query": True, "num_kv_heads": 1}),
    "mpt": Case(TOKENS | {"d_model": 32, "n_heads": 4, "n_layers": 1, "max_seq_len": 64}, converter="MPTForCausalLM"),
    "mamba": Case(TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "falcon_mamba": Case(TOKENS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
    "mamba2": Case(
        TOKENS
        | {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 2}
    ),
    "jamba": Case(
        GROUPED
        | USED
        | {
            "num_hidden_layers": 2,
            "num_experts": 3,
            "intermediate_size": 8,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        }
        | {"attn_layer_period": 2, "attn_layer_offset": 1}
    ),
    "lfm2": Case(LFM | {"block_auto_adjust_ff_dim": False}),
    "lfm2_moe": Case(LFM | QWEN | {"num_dense_layers": 1}),
    "t5": Case(T5, model="T5ForConditionalGeneration"),
    "t5-encoder": Case(T5 | {"feed_forward_proj": "gated-gelu"}, model="T5EncoderModel"),
    "bert": Case(PLAIN, model="BertModel"),
    "bert-pretraining": Case(PLAIN, model="BertForPreTraining", converter="BertForMaskedLM"),
    "bert-classifier": Case(PLAIN | LABELS, model="BertForSequenceClassification"),
    "distilbert": Case(
        TOKENS | {"dim": 32, "hidden_dim": 24, "n_layers": 1, "n_heads": 4, "max_position_embeddings": 64},
        model="DistilBertForMaskedLM",
    ),
    "roberta": Case(ROBERTA, model="RobertaModel"),
    "xlm-roberta": Case(ROBERTA | LABELS, "xlm-roberta", "XLMRobertaForSequenceClassification"),
    "nomic_bert": Case(PLAIN | NOMIC, model="NomicBertModel"),
    "modernbert": Case(PLAIN | {"num_hidden_layers": 2, "cls_token_id": 1, "sep_token_id": 2}, model="ModernBertModel"),
    "modernbert-classifier": Case(
        PLAIN | LABELS | {"cls_token_id": 1, "sep_token_id": 2}, model="ModernBertForSequenceClassification"
    ),
    "glm4v": _seeing("Glm4v", GLM4V, QWEN_EYE | {"depth": 1, "image_size": 8}, mmproj=False),
    "qwen2_vl": _seeing("Qwen2VL", GROUPED | SECTIONS, QWEN_EYE | {"embed_dim": 8, "hidden_size": 32}),
    "qwen2_5_vl": _seeing("Qwen2_5_VL", GROUPED | SECTIONS, QWEN_EYE | {"fullatt_block_indexes": [2]}),
    "qwen3_vl": _seeing("Qwen3VL", DENSE | SECTIONS, QWEN3_EYE),
    "qwen3_vl_moe": _seeing("Qwen3VLMoe", DENSE | QWEN | SECTIONS, QWEN3_EYE, extras="transposed_experts"),
    "qwen3_5": _seeing("Qwen3_5", QWEN35, QWEN35_EYE, extras="mtp_module"),
    "qwen3_5_moe": _seeing("Qwen3_5Moe", QWEN35 | QWEN, QWEN35_EYE, extras="mtp_module"),
    "gemma3": _seeing("Gemma3", GEMMA3, SIGLIP, extras="nested_siglip", mm_tokens_per_image=4),
    "mistral3": _seeing("Mistral3", DENSE | {"model_type": "mistral"}, PIXTRAL),
    "llava": _seeing("Llava", LLAMA_TEXT, SIGLIP | {"model_type": "clip_vision_model"}, mmproj=False),
    "llava-pixtral": _seeing("Llava", DENSE | {"model_type": "mistral"}, PIXTRAL),
    "idefics3": _seeing("Idefics3", LLAMA_TEXT | {"architectures": ["VLlama3ForCausalLM"]}, SIGLIP, pad_token_id=0),
    "smolvlm": _seeing("SmolVLM", LLAMA_TEXT | {"architectures": ["VLlama3ForCausalLM"]}, SIGLIP, pad_token_id=0),
    "llama4": _seeing("Llama4", LLAMA4, LLAMA4_EYE),
}
IN_MLX = ("gpt_oss-mxfp4", "llama4")
