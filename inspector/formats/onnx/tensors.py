"""From ONNX's tensor messages to descriptors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from inspector.core import dtypes, limits
from inspector.core.bytefile import ByteFile
from inspector.core.dtypes import DType
from inspector.core.job import Job
from inspector.core.manifest import Entry
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.containers import Inline, Packed, inline_entry
from inspector.formats.onnx.wire import CUT, Payload, sized
from inspector.sources.base import sibling
from inspector.sources.spool import Pull, Spools

_TYPES = (
    *("?", "F32", "U8", "I8", "U16", "I16", "I32", "I64", "STRING", "BOOL", "F16", "F64", "U32", "U64", "C64", "C128"),
    *("BF16", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "U4", "I4", "F4", "F8_E8M0", "U2", "I2"),
    *("F6_E2M3", "F6_E3M2"),
)
_FIXED_WIDTH_FIELDS = (4, 9, 10)
_LONGEST_PATH = 1000
_CONSTANT_NUMBERS = {
    "value_float": ("f", np.float32),
    "value_floats": ("floats", np.float32),
    "value_int": ("i", np.int64),
    "value_ints": ("ints", np.int64),
}


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string field that is not valid UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def type_name(number: int) -> str:
    return _TYPES[number] if 0 <= number < len(_TYPES) else f"ONNX type {number}"


class Graph(NamedTuple):
    """`outer` is the place, among all the graphs, of the one whose names it can see."""

    path: str
    message: Any
    outer: int | None = None


def graphs(model: Any) -> list[Graph]:
    """The main graph, every function and every subgraph. An outer graph comes before those inside it."""
    found = [Graph("", model.graph), *(Graph(text(function.name), function) for function in model.functions)]
    for place, (path, graph, _) in enumerate(found):
        for node in graph.node:
            for attribute in node.attribute:
                if inner := [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    steps = (path, text(node.name or node.op_type), text(attribute.name))
                    inner_path = "/".join(filter(None, steps))[-_LONGEST_PATH:]
                    found += (Graph(inner_path, each, place) for each in inner)
    return found


def _typed_bytes(tensor: Any, dtype: DType) -> bytes:
    """The typed fields as `raw_data` would hold them. `int32_data` carries bit patterns, not values."""
    for field, scalar in (("float_data", "<f4"), ("double_data", "<f8"), ("int64_data", "<i8")):
        if values := getattr(tensor, field):
            return np.array(values, scalar).tobytes()
    codes = np.array(tensor.uint64_data, np.uint64) if tensor.uint64_data else np.array(tensor.int32_data, np.int32)
    if dtype.bits == 6:
        bits = np.unpackbits(codes.astype(np.uint8)[:, None], axis=1, count=6, bitorder="little")
        return np.packbits(bits, bitorder="little").tobytes()
    return codes.astype(f"<u{min(dtype.block_bytes, 8)}").tobytes()


@dataclass(frozen=True)
class Varints:
    """Integer fields have no fixed width, so they are decoded whole when first read."""

    payload: Payload
    dtype: DType

    def span(self) -> tuple[int, int]:
        return self.payload.offset, self.payload.offset + self.payload.length

    def decoder(self, file: ByteFile) -> Pull:
        def pull(position: int, wanted: int, job: Job) -> bytes:
            from google.protobuf.message import DecodeError
            from onnx import TensorProto

            if position:
                return b""
            limits.enforce(file.name, "bytes of variable-width integers", self.payload.length, limits.PICKLE_BYTES)
            data = file.read(self.payload.offset, self.payload.length, job)
            try:
                return _typed_bytes(TensorProto.FromString(sized(self.payload.field, data)), self.dtype)
            except DecodeError:
                raise FormatError(f"{file.name} is damaged or truncated inside a tensor. Download it again.") from None

        return pull


@dataclass(frozen=True)
class TensorFinder:
    file: str
    payloads: Sequence[Payload]
    spools: Spools

    def in_graph(self, graph: Any) -> Iterator[Entry]:
        for tensor in getattr(graph, "initializer", ()):
            yield self._entry(text(tensor.name), tensor)
        for sparse in getattr(graph, "sparse_initializer", ()):
            yield from self._sparse(text(sparse.values.name), sparse)
        for node in graph.node:
            if node.op_type == "Constant" and node.output:
                for attribute in node.attribute:
                    yield from self._constant(text(node.output[0]), attribute)

    def _constant(self, name: str, attribute: Any) -> Iterator[Entry]:
        if attribute.HasField("t"):
            yield self._entry(name, attribute.t)
        elif attribute.HasField("sparse_tensor"):
            yield from self._sparse(name, attribute.sparse_tensor)
        elif attribute.name in _CONSTANT_NUMBERS and not attribute.ref_attr_name:
            field, scalar = _CONSTANT_NUMBERS[attribute.name]
            yield inline_entry(name, self.file, np.array(getattr(attribute, field), scalar))

    def _sparse(self, name: str, sparse: Any) -> Iterator[Entry]:
        yield self._entry(f"{name}.values", sparse.values)
        yield self._entry(f"{name}.indices", sparse.indices)

    def _entry(self, name: str, tensor: Any) -> Entry:
        tag, shape = type_name(tensor.data_type), tuple(tensor.dims)
        dtype = dtypes.DTYPES.get(tag) or dtypes.unknown(tag)
        if not checks.is_shape(shape):
            return Entry(name, dtype, (), self.file, 0, 0, problem="its shape is malformed. Export the model again.")
        if dtype.kind == "unknown":
            return Entry(name, dtype, shape, self.file, 0, 0, problem=f"its type, {tag}, is not a numeric one we know.")
        entry = Entry(name, dtype, shape, self.file, 0, dtype.nbytes(math.prod(shape)))
        extra = {text(item.key): text(item.value) for item in tensor.external_data}
        if tensor.data_location == tensor.EXTERNAL:
            return self._external(entry, extra)
        if (cut := extra.get(CUT, "")).isdecimal() and len(cut) < 10 and int(cut) < len(self.payloads):
            payload = self.payloads[int(cut)]
            if payload.field not in _FIXED_WIDTH_FIELDS:
                return entry._replace(container=Packed(Varints(payload, dtype), entry.nbytes, self.spools))
            return _holding(entry._replace(offset=payload.offset), payload.length)
        data = tensor.raw_data or _typed_bytes(tensor, dtype)
        return _holding(entry._replace(container=Inline(data)), len(data))

    def _external(self, entry: Entry, extra: dict[str, str]) -> Entry:
        location = extra.get("location", "")
        offset, length = extra.get("offset") or "0", extra.get("length") or str(entry.nbytes)
        if not (path := sibling(self.file, location)):
            return entry._replace(
                problem=f"its data is at `{location}`, outside the model's folder. Keep them together."
            )
        if not all(number.isdecimal() and len(number) < 19 for number in (offset, length)):
            return entry._replace(problem="the place of its external data is malformed. Export the model again.")
        return _holding(entry._replace(file=path, offset=int(offset)), int(length) or entry.nbytes)


def _holding(entry: Entry, nbytes: int) -> Entry:
    if nbytes == entry.nbytes:
        return entry
    if not nbytes:
        return entry._replace(
            problem="it has a shape but no data, as in a model stripped of weights. Use the full model."
        )
    return entry._replace(problem=f"its shape needs {entry.nbytes:,} bytes, but it has {nbytes:,}. Export it again.")
