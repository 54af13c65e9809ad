"""A GGUF of F32 tensors as one mapping of its keys and tensors, read and written by the `gguf` package."""

import gguf
import numpy as np

_TYPES = {int: "UINT32", float: "FLOAT32", bool: "BOOL", str: "STRING", list: "ARRAY"}


def read_gguf(path):
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return keys | {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def write_gguf(path, content):
    writer = gguf.GGUFWriter(path, content["general.architecture"])
    for key, value in content.items():
        if isinstance(value, np.ndarray):
            writer.add_tensor(key, np.ascontiguousarray(value))
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType[_TYPES[type(value)]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def changed(old, edits):
    """For each key, `edits` has its new value, None to drop it, or a function of the old value."""
    new = {key: edit(old[key]) if callable(edit) else edit for key, edit in edits.items()}
    return {key: value for key, value in {**old, **new}.items() if value is not None or key not in new}
