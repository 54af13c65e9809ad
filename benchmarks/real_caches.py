"""The caches that transformers and llama.cpp really make, as the judges of `info --context`."""

import re
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np

LLAMA_CPP = "llama-batched-bench"


def of_transformers(config: dict[str, Any], context: int) -> int:
    """Bytes of keys and values at 16 bits, after a forward pass on the meta device."""
    import torch
    import transformers

    parsed = transformers.AutoConfig.for_model(**config)
    kind = transformers.AutoModel if "vision_config" in config else transformers.AutoModelForCausalLM
    with torch.device("meta"), torch.no_grad():
        model = kind.from_config(parsed, dtype=torch.bfloat16).eval()
        cache = transformers.DynamicCache(config=parsed)
        model.config.pad_token_id = None  # Some models would look for it among the values.
        model(input_ids=torch.zeros(1, context, dtype=torch.long), past_key_values=cache, use_cache=True)
    values = 0
    for layer in cache.layers:
        for held in (getattr(layer, "keys", None), getattr(layer, "values", None)):
            if held is not None and held.numel():
                # Between steps a full window is one token short: the next one completes it.
                values += held.numel() // held.shape[-2] * min(held.shape[-2] + 1, context)
    return 2 * values


def with_keys(source: Path, target: Path, changes: dict[str, int], repeats: int = 1) -> Path:
    """A copy with its layers repeated, and without the tokenizer that the tiny files have only in name."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    tokens = next(int(each.shape[1]) for each in reader.tensors if each.name == "token_embd.weight")
    layers = reader.fields[f"{architecture}.block_count"].contents()
    changes = changes | {"vocab_size": tokens, "block_count": layers * repeats}
    changes = {f"{architecture}.{key}": value for key, value in changes.items()}
    writer = gguf.GGUFWriter(target, architecture)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "tokenizer.", "general.architecture")) and key not in changes:
            value = field.contents()
            value = value * repeats if isinstance(value, list) and len(value) == layers and "rope" not in key else value
            writer.add_key_value(key, value, field.types[0], field.types[-1] if field.types[1:] else None)
    writer.add_tokenizer_model("none")
    for key, value in changes.items():
        writer.add_uint32(key, value)
    for_all_layers = {"per_layer_token_embd.weight": (1, repeats), "per_layer_model_proj.weight": (repeats, 1)}
    for tensor in reader.tensors:
        data = np.tile(tensor.data, for_all_layers.get(tensor.name, 1))
        match = re.fullmatch(r"blk\.(\d+)(.+)", tensor.name)
        for name in [f"blk.{int(match[1]) + n * layers}{match[2]}" for n in range(repeats)] if match else [tensor.name]:
            writer.add_tensor(name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def of_llama_cpp(path: Path, context: int) -> float | None:
    """The MiB that its log gives, or None if it does not get as far."""
    command = [LLAMA_CPP, "-m", str(path), "-c", str(context), "-t", "1", "-fit", "off", "-v"]
    for _ in range(4):  # Its logging thread may lose the last lines at exit.
        log = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60).stderr
        if "graph splits" in log:
            return sum(map(float, re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", log)))
    return None
