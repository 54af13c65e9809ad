"""Writes tests/data/quantisation_losses.json: what compressed-tensors' own presets lose on seeded weights.

Run it as `python -m tests.quant.make_losses` where compressed-tensors is installed.
"""

import json
from pathlib import Path

import numpy as np

FILE = Path(__file__).parent.parent / "data" / "quantisation_losses.json"
PRESETS = {"fp8": "FP8_DYNAMIC", "int8": "W8A8", "int4_g32": "W4A16", "int4_g128": "W4A16", "nvfp4": "NVFP4A16"}


def weights():
    random = np.random.RandomState(0)
    uneven = random.standard_t(3, (48, 384)) * np.exp(2 * random.randn(48, 1))
    uneven[:, 7] *= 80
    uneven[5], uneven[9, :128] = 0, 0
    cases = {"gaussian": 0.02 * random.randn(300, 256), "uneven": uneven, "tiny": 1e-5 * random.randn(16, 128)}
    return {name: values.astype(np.float32) for name, values in cases.items()}


def figures(original, rounded):
    original, rounded = np.asarray(original, np.float64), np.asarray(rounded, np.float64)
    return {
        "rel_error": float(np.linalg.norm(rounded - original) / np.linalg.norm(original)),
        "max_abs_error": float(np.abs(rounded - original).max()),
        "zeroed": float(((rounded == 0) & (original != 0)).mean()),
    }


def by_compressed_tensors(values, key):
    import torch
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, settings = torch.from_numpy(values), preset_name_to_scheme(PRESETS[key], ["Linear"]).weights
    if key == "int4_g32":
        settings = settings.model_copy(update={"group_size": 32})
    groups = weight.reshape(len(weight), -1, settings.group_size or weight.shape[1])
    overall = generate_gparam(weight.min(), weight.max()) if key == "nvfp4" else None
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), settings, overall)
    return fake_quantize(weight, scale, zero, settings, global_scale=overall).numpy()


if __name__ == "__main__":
    found = {
        name: {key: figures(values, by_compressed_tensors(values, key)) for key in PRESETS}
        for name, values in weights().items()
    }
    FILE.write_text(json.dumps(found, indent=1) + "\n")
