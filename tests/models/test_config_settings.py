import json
import random

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from inspector.models import config_defaults, config_settings, meta_loader, rope

VARIANTS = (
    {},
    {"rope_theta": 77.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "num_hidden_layers": 7},
    {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 3, "sliding_window_pattern": 3},
    {"hidden_act": "gelu", "num_attention_heads": 4, "num_key_value_heads": 2, "left_over": 1},
)
USUAL = {"is_causal": True, "sliding_window": None, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}


@pytest.mark.parametrize("model_type", config_defaults.DEFAULTS)
def test_the_defaults_are_those_of_transformers(model_type):
    for variant in VARIANTS:
        if "rope_theta" in variant and model_type in ("phi3", "gpt2", "bert", "roberta"):
            continue
        given = {
            key: value for key, value in variant.items() if key != "num_key_value_heads" or "bert" not in model_type
        }
        config = {"model_type": model_type, **(given if model_type != "gpt2" else {})}
        answer = meta_loader._answer({"settings_of": config})["answer"]
        expected = USUAL | config_settings.flat(json.loads(json.dumps(answer)))
        assert USUAL | config_settings.flat(config_defaults.completed(config)) == expected


def test_scalings_come_to_what_transformers_computes():
    dice = random.Random(0)
    for _ in range(30):
        factor, original, width = dice.choice([2.0, 8.0, 32.0]), dice.choice([64, 8192]), dice.choice([16, 64, 128])
        shared = {"rope_theta": dice.choice([1e4, 5e5]), "factor": factor, "original_max_position_embeddings": original}
        for kind, own in {
            "llama3": {"low_freq_factor": dice.choice([1.0, 2.0]), "high_freq_factor": 4.0},
            "yarn": dice.choice([{}, {"mscale": 1.0, "mscale_all_dim": 0.7}]),
            "longrope": dict.fromkeys(("long_factor", "short_factor"), [1.0] * (width // 2)),
        }.items():
            given = {"rope_parameters": {"rope_type": kind, **shared, **own}, "head_dim": width}
            given["max_position_embeddings"] = int(original * factor)
            found = rope.settings(given)
            frequencies, gain = ROPE_INIT_FUNCTIONS[kind](transformers.LlamaConfig(**given))
            assert found.get("rope_scaling.attention_factor", 1) == pytest.approx(gain)
            if kind == "llama3":
                plain = shared["rope_theta"] ** (-np.arange(0, width, 2) / width)
                np.testing.assert_allclose(rope.llama3_divisors(found, width), plain / frequencies.numpy(), rtol=1e-5)
