"""Writes tests/data/transformers_ports.tar.xz: `python tests/formats/make_transformers_ports.py`.

transformers 5 no longer writes `tf_model.h5` and `flax_model.msgpack`, so this needs transformers 4.49, with
tensorflow, tf-keras and flax.
"""

import tarfile
import tempfile
from pathlib import Path

import torch
import transformers

SIZES = {"vocab_size": 24, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "bert": transformers.BertConfig(intermediate_size=12, max_position_embeddings=8, **SIZES),
    "gpt2": transformers.GPT2Config(n_positions=10, bos_token_id=0, eos_token_id=0, **SIZES),
}


def main():
    torch.manual_seed(0)
    target = Path(__file__).parents[1] / "data/transformers_ports.tar.xz"
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(target, "w:xz") as archive:
        for name, config in MODELS.items():
            folder, model = Path(scratch, name), transformers.AutoModel.from_config(config)
            for each in model.parameters():
                each.data += 0.1 * torch.randn_like(each)
            model.save_pretrained(folder, safe_serialization=False)
            for port in (transformers.TFAutoModel, transformers.FlaxAutoModel):
                port.from_pretrained(folder, from_pt=True).save_pretrained(folder)
            archive.add(folder, name)


if __name__ == "__main__":
    main()
