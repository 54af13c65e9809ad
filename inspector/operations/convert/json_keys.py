"""The usual keys of transformers' files, by which a new key is told from a mistyped one and finds its file."""

from collections.abc import Mapping
from typing import Any

CONFIG, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer_config.json"
_OF_CONFIG = """
    architectures attention_bias attention_dropout dtype head_dim max_position_embeddings mlp_bias num_key_value_heads
    quantization_config rope_parameters rope_scaling rope_theta sliding_window tie_word_embeddings torch_dtype
    use_sliding_window
"""
_IDS = "bos_token_id eos_token_id pad_token_id decoder_start_token_id"
_OF_GENERATION = """
    bad_words_ids begin_suppress_tokens cache_implementation do_sample early_stopping forced_bos_token_id
    forced_eos_token_id length_penalty max_length max_new_tokens min_length min_new_tokens min_p no_repeat_ngram_size
    num_beams num_return_sequences repetition_penalty stop_strings suppress_tokens temperature top_k top_p typical_p
"""
_TOKENIZER_TEXTS = """
    bos_token chat_template cls_token eos_token mask_token pad_token padding_side sep_token tokenizer_class
    truncation_side unk_token
"""
_OF_TOKENIZER = "add_bos_token add_eos_token add_prefix_space clean_up_tokenization_spaces model_max_length"
_HOMES = {
    CONFIG: f"{_OF_CONFIG} {_IDS} use_cache".split(),
    GENERATION: _OF_GENERATION.split(),
    TOKENIZER: f"{_OF_TOKENIZER} {_TOKENIZER_TEXTS}".split(),
}
KNOWN = tuple(key for keys in _HOMES.values() for key in keys)


def home(key: str) -> str | None:
    return next((file for file, keys in _HOMES.items() if key in keys), None)


def is_text(key: str) -> bool:
    return key in _TOKENIZER_TEXTS.split()


def generation_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a new generation_config.json must repeat, since transformers then no longer looks in the config."""
    places = [config.get(name) for name in ("text_config", "generator", "decoder")] + [config]
    keys = (*_IDS.split(), *_HOMES[GENERATION], "use_cache")
    return {key: each[key] for each in places if isinstance(each, Mapping) for key in keys if each.get(key) is not None}
