"""The cases that make_families.py packed, and ways to spoil their GGUFs that owe nothing to our own readers."""

import tarfile
from pathlib import Path

import gguf
import numpy as np

ARCHIVE = Path(__file__).parent.parent / "data/families/converted.tar.xz"


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


class Gguf:
    """`keys` holds each value with its types, and `tensors` real values as float32. Both may be changed."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        fields = (field for field in reader.fields.values() if not field.name.startswith("GGUF."))
        self.keys = {field.name: (field.contents(), *field.types) for field in fields}
        self.architecture = self.keys.pop("general.architecture")[0]
        self.tensors = {each.name: np.array(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors}

    def write(self, path, tensors=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, typed in self.keys.items():
            writer.add_key_value(key, *typed)
        for name, values in (self.tensors if tensors is None else tensors).items():
            writer.add_tensor(name, np.ascontiguousarray(values))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def untransformed(converted, originals, pairs):
    """For each tensor that the converter changed, the first values of its original, in their own order."""
    sources = {}
    for pair in pairs:
        sources.setdefault(pair.b, set()).add(pair.a)
    naive = {}
    for name, values in converted.items():
        source, *others = sources.get(name) or (None, None)
        if not others and (flat := originals[source].reshape(-1)[: values.size]).size == values.size:
            naive[name] = flat.reshape(values.shape)
    return {name: values for name, values in naive.items() if not np.array_equal(values, converted[name])}


def floats(folder):
    """A model's tensors, of which one packed in MXFP4 is left empty."""
    from safetensors.torch import load_file

    tensors = {name: each.float().numpy() for name, each in load_file(folder / "model.safetensors").items()}
    return tensors | {name.removesuffix("_blocks"): np.empty(0) for name in tensors if name.endswith("_blocks")}
