"""torch's zip format, written as a stream. `torch.save` would need the whole tensor in memory."""

import math
import pickle
import struct
import zipfile
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from inspector.checkpoint.tensor import Tensor
from inspector.core.torch_types import TorchForm, torch_form
from inspector.operations.export.stream import row_major_bytes

_ALIGNMENT = 64
_LOCAL_HEADER_BYTES, _ZIP64_EXTRA_BYTES, _EXTRA_HEADER_BYTES = 30, 20, 4
_TYPED_STORAGES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}


def write(file: BinaryIO, tensors: Sequence[Tensor], keyed: bool) -> None:
    """One plain tensor, or with `keyed` a dict of them by name."""
    forms = [torch_form(tensor.full.dtype, tensor.shape) for tensor in tensors]
    body = _rebuild(forms[0], 0)
    if keyed:
        items = (_text(tensor.name) + _rebuild(forms[key], key) for key, tensor in enumerate(tensors))
        body = pickle.EMPTY_DICT + b"".join(item + pickle.SETITEM for item in items)
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, parts: Iterable[bytes | memoryview]) -> None:
            member = zipfile.ZipInfo(f"archive/{name}")
            # torch.load(mmap=True) wants aligned data; torch itself pads with an extra field named FB.
            fixed = _LOCAL_HEADER_BYTES + len(member.filename) + _EXTRA_HEADER_BYTES + _ZIP64_EXTRA_BYTES
            padding = -(file.tell() + fixed) % _ALIGNMENT
            member.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
            with archive.open(member, "w", force_zip64=True) as stream:
                for part in parts:
                    stream.write(part)

        add("data.pkl", [pickle.PROTO + b"\x02" + body + pickle.STOP])
        add("byteorder", [b"little"])
        for key, (tensor, form) in enumerate(zip(tensors, forms, strict=True)):
            add(f"data/{key}", row_major_bytes(tensor, form.stored))
        add("version", [b"3\n"])


def _rebuild(form: TorchForm, key: int) -> bytes:
    """The pickle of a call to torch's own constructor, which `weights_only=True` allows."""
    count = math.prod(form.shape)
    strides = [math.prod(length or 1 for length in form.shape[axis + 1 :]) for axis in range(len(form.shape))]
    if typed := _TYPED_STORAGES.get(form.name):
        function, storage, length, tail = "v2", _name("torch", f"{typed}Storage"), count, []
    else:
        function, storage = "v3", _name("torch.storage", "UntypedStorage")
        length, tail = count * form.stored.block_bytes, [_name("torch", form.name)]
    arguments = _tuple(
        _tuple(_text("storage"), storage, _text(str(key)), _text("cpu"), _integer(length)) + pickle.BINPERSID,
        _integer(0),
        _tuple(*map(_integer, form.shape)),
        _tuple(*map(_integer, strides)),
        pickle.NEWFALSE,
        _name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,
        *tail,
    )
    return _name("torch._utils", f"_rebuild_tensor_{function}") + arguments + pickle.REDUCE


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _text(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _integer(number: int) -> bytes:
    return pickle.dumps(number, protocol=2)[2:-1]
