"""One small valid file of each format, with the tensors `first` and `last` in that order."""

import io
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from onnx import numpy_helper
from safetensors.torch import save

from tests.helpers import onnx_model, randn, torch_bytes, write_gguf

TENSORS = {"first": randn(30, 20), "last": randn(40, 50, seed=1)}


def _numpy(write, *arrays, **named):
    buffer = io.BytesIO()
    write(buffer, *arrays, **named)
    return buffer.getvalue()


@cache
def seeds():
    arrays = {name: tensor.numpy() for name, tensor in TENSORS.items()}
    with tempfile.TemporaryDirectory() as folder:
        gguf = write_gguf(Path(folder) / "m", arrays, metadata={"tokens": ["a", "bc"] * 150}).read_bytes()
    return {
        "safetensors": save(TENSORS, {"format": "pt"}),
        "gguf": gguf,
        "pytorch-zip": torch_bytes(TENSORS),
        "pytorch-legacy": torch_bytes(TENSORS, _use_new_zipfile_serialization=False),
        "onnx": onnx_model(numpy_helper.from_array(array, name) for name, array in arrays.items()).SerializeToString(),
        "npz": _numpy(np.savez, **arrays),
        "deflated": _numpy(np.savez_compressed, **arrays),
        "npy": _numpy(np.save, arrays["first"]),
    }
