"""From the calls that would rebuild tensors and arrays, to descriptors."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inspector.core import dtypes, limits
from inspector.core.dtypes import DTYPES, DType
from inspector.core.manifest import Container, Entry, Scaled
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.arrays import array_entry
from inspector.formats.containers import Inline, inline_entry
from inspector.formats.pytorch.unpickle import Call, Global, Persistent

BY_TORCH_NAME = {dtype.torch: dtype for dtype in DTYPES.values() if dtype.torch} | {"float4_e2m1fn_x2": DTYPES["F4"]}
_STORAGE_TYPES = {
    "Double": "F64",
    "Float": "F32",
    "Half": "F16",
    "BFloat16": "BF16",
    "Bool": "BOOL",
    "Untyped": "U8",
    "Long": "I64",
    "Int": "I32",
    "Short": "I16",
    "Char": "I8",
    "Byte": "U8",
    "ComplexFloat": "C64",
    "ComplexDouble": "C128",
    "QInt8": "I8",
    "QUInt8": "U8",
    "QInt32": "I32",
    "QUInt4x2": "U4",
    "QUInt2x4": "U2",
}
_DENSE = ("tensor", "tensor_v2", "tensor_v3", "qtensor")
_WRAPPING = ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor", "device_tensor_from_numpy")
_MALFORMED = (ValueError, TypeError, IndexError, KeyError, AttributeError, OverflowError)
_MOST_EXPANDED = 1 << 30


@dataclass(frozen=True)
class Storage:
    """A storage as a pickle refers to it."""

    key: str
    dtype: DType
    device: str
    nbytes: int
    view_offset: int = 0

    @classmethod
    def of(cls, reference: Any) -> "Storage | None":
        match reference.id if isinstance(reference, Persistent) else None:
            case ("storage", Global(path), str(key) | int(key), device, int(count), *view) if 0 <= count < 2**62:
                kind = path.rpartition(".")[2].removesuffix("Storage").lstrip("_")
                dtype = DTYPES.get(_STORAGE_TYPES.get(kind, "")) or dtypes.unknown(path[:40])
                start = view[0][1] if view and isinstance(view[0], tuple) and checks.is_shape(view[0][1:2]) else 0
                place = device if isinstance(device, str) else "cpu"
                return cls(plain_text(key), dtype, place, count * dtype.block_bytes, start * dtype.block_bytes)
        return None


@dataclass(frozen=True)
class Place:
    """Where a storage's bytes are, and how many of them there are."""

    container: Container | None = None
    offset: int = 0
    nbytes: int = 0
    problem: str | None = None


@dataclass(frozen=True)
class Found:
    entry: Entry
    device: str | None = None
    requires_grad: bool | None = None
    scaled: Scaled | None = None


def plain_text(value: str | int) -> str:
    """Python refuses to print a huge integer."""
    return "a huge integer" if isinstance(value, int) and value.bit_length() > 256 else str(value)


def as_bytes(value: Any) -> bytes | None:
    """Protocol 2 has no bytes, and spells them as text to be encoded."""
    if isinstance(value, Call) and value.path in ("_codecs.encode", "__builtin__.bytes", "builtins.bytes"):
        value = value.arguments[0] if value.arguments else b""
    return value.encode("latin-1") if isinstance(value, str) else value if isinstance(value, bytes) else None


def numpy_dtype(call: Call) -> np.dtype[Any]:
    code = call.arguments[0]
    if not isinstance(code, str):
        return np.dtype("V2" if isinstance(code, Global) and code.path.endswith("bfloat16") else "O")
    return np.dtype((">" if call.state[1] == ">" else "<") + code if re.fullmatch(r"[biufc]\d{1,2}", code) else "O")


def boxed_objects(call: Call) -> list[tuple[str, Any]]:
    """The labelled items of a NumPy array of objects, if any of them might be or hold an array."""
    match call.state if call.path.endswith("multiarray._reconstruct") else None:
        case (*_, shape, _, _, list(items)) if any(isinstance(item, Call | dict | list | tuple) for item in items):
            return [("" if shape == () else str(number), item) for number, item in enumerate(items)]
    return []


def _size(value: Any) -> Any:
    return value.arguments[0] if isinstance(value, Call) and value.path == "torch.Size" else value


class TensorReader:
    def __init__(self, file: str, locate: Callable[[Storage], Place], big_endian: bool = False) -> None:
        self._file = file
        self._locate = locate
        self._big_endian = big_endian

    def read(self, name: str, value: Any, depth: int = 0) -> Found | None:
        """None if `value` is not a tensor."""
        limits.enforce(self._file, "levels of nesting", depth, limits.NESTING)
        try:
            if storage := Storage.of(value):
                count = storage.nbytes // storage.dtype.block_bytes
                return Found(self.strided(name, storage, storage.dtype, 0, (count,), (1,)), storage.device)
            return self._from_call(name, value, depth) if isinstance(value, Call) else None
        except (*_MALFORMED, FormatError):
            problem = "its description in the pickle is malformed. Save the file again."
            return Found(Entry(name, dtypes.unknown("?"), (), self._file, 0, 0, problem=problem))

    def _from_call(self, name: str, call: Call, depth: int) -> Found | None:
        module, _, function = call.path.rpartition(".")
        arguments = call.arguments
        if module.startswith("numpy") and function in ("_reconstruct", "_frombuffer"):
            return None if boxed_objects(call) else Found(self._array(name, call))
        if call.path == "torch.nn.parameter.Parameter":
            function = "_rebuild_parameter"
        elif not module.startswith("torch") or not function.startswith("_rebuild_"):
            return None
        kind = function.removeprefix("_rebuild_")
        if kind in ("from_type", "from_type_v2"):
            return self.read(name, Call(arguments[0], arguments[2]), depth + 1)
        if kind in _WRAPPING:
            inner = self.read(name, arguments[0], depth + 1)
            return inner and replace(inner, requires_grad=arguments[1 if "parameter" in kind else 3] is True)
        if kind == "meta_tensor_no_storage" and checks.is_shape(shape := _size(arguments[1])):
            problem = "it was saved from the meta device, so it has no values. Load the weights before saving."
            return Found(
                Entry(name, self._named(arguments[0]), tuple(shape), self._file, 0, 0, problem=problem), "meta"
            )
        return self._dense(name, kind, arguments, depth) if kind in _DENSE else None

    def _named(self, dtype: Global) -> DType:
        return BY_TORCH_NAME.get(dtype.path.removeprefix("torch.")) or dtypes.unknown(dtype.path[:40])

    def _dense(self, name: str, kind: str, arguments: Any, depth: int) -> Found:
        reference, offset, shape, strides, *rest = arguments
        if not (storage := Storage.of(reference)):
            problem = "it was saved with plain pickle, which nests each tensor's bytes. Save it with torch.save."
            return Found(Entry(name, dtypes.unknown("nested"), (), self._file, 0, 0, problem=problem))
        dtype = self._named(rest.pop(2)) if kind == "tensor_v3" else storage.dtype
        entry = self.strided(name, storage, dtype, offset, _size(shape), strides)
        if kind == "qtensor":
            return Found(entry, storage.device, False, self._scaled(entry, rest[0], depth))
        if len(rest) > 2 and isinstance(rest[2], dict):
            entry = entry._replace(negated=rest[2].get("neg") is True, conjugated=rest[2].get("conj") is True)
        return Found(entry, storage.device, bool(rest) and rest[0] is True)

    def strided(self, name: str, storage: Storage, dtype: DType, offset: Any, shape: Any, strides: Any) -> Entry:
        if not checks.is_shape(shape) or len(strides) != len(shape):
            raise ValueError
        if not all(type(number) is int and 0 <= number < 2**62 for number in (offset, *strides)):
            raise ValueError
        if dtype.name == "F4":
            # torch counts pairs; everywhere else a shape counts values.
            if shape and shape[-1] > 1 and strides[-1] != 1:
                dtype = dtypes.unknown("transposed F4")
            else:
                shape, strides = (*shape[:-1], 2 * math.prod(shape[-1:])), (*(2 * step for step in strides[:-1]), 1)
        place, start = self._locate(storage), storage.view_offset + offset * dtype.block_bytes
        nbytes = dtype.nbytes(math.prod(shape))
        entry = Entry(
            name,
            dtype,
            tuple(shape),
            self._file,
            place.offset + start,
            nbytes,
            tuple(strides),
            self._big_endian,
            place.container,
        )
        problem = place.problem
        if dtype.kind == "unknown":
            problem = f"its dtype {dtype} is not supported. Convert it to a common one."
        elif not problem and nbytes and start + checks.extent(entry) > place.nbytes:
            problem = "it reaches past the end of its storage. Save the file again."
        elif nbytes > max(place.nbytes, _MOST_EXPANDED) and not problem:
            problem = "it repeats a few values over more than the limit of 1 GiB. Save it contiguous."
        return entry._replace(problem=problem)

    def _scaled(self, codes: Entry, parameters: Any, depth: int) -> Scaled:
        def part(value: Any) -> Entry:
            found = self.read(codes.name, value, depth + 1)
            numbers = value if isinstance(value, list) else [value]
            return found.entry if found else inline_entry(codes.name, self._file, np.array(list(map(float, numbers))))

        _, scale, zero, *axis = parameters
        return Scaled(codes.name, codes, part(scale), part(zero), int(axis[0]) if axis else 0)

    def _array(self, name: str, call: Call) -> Entry:
        if call.path.endswith("_frombuffer"):
            data, dtype, shape, order = call.arguments
            fortran = order == "F"
        else:
            shape, dtype, fortran, data = call.state[-4:]
        entry = array_entry(name, self._file, numpy_dtype(dtype), shape, bool(fortran))
        if entry.problem:
            return entry
        if (content := as_bytes(data)) is None or len(content) != entry.nbytes:
            raise ValueError
        return entry._replace(container=Inline(content))
