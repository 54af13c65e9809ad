"""Results as strict JSON. These field names are a public contract: add to them, never rename."""

import dataclasses
import json
import math
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inspector.checkpoint.checkpoint import TensorList
from inspector.checkpoint.tensor import TensorInfo
from inspector.core import dtypes
from inspector.core.dtypes import Array
from inspector.core.manifest import Table
from inspector.operations.info.overview import Overview
from inspector.operations.show import Detail

SCHEMA = 1
Document = dict[str, Any]


def plain(value: Any) -> Any:
    """The same data in JSON's types, with non-finite numbers as strings."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return (
            value if math.isfinite(value) else "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        )
    if isinstance(value, TensorInfo):
        return tensor_fields(value)
    if isinstance(value, list | tuple | array):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def document(source: Any, bytes_read: int, fields: Document) -> Document:
    return {"schema": SCHEMA, "source": source, "bytes_read": bytes_read, **fields}


def dumps(content: Document) -> str:
    return json.dumps(content, allow_nan=False)


def tensor_fields(info: TensorInfo) -> Document:
    fields = {
        "name": info.name,
        "shape": list(info.shape),
        "dtype": info.dtype,
        "nbytes": info.nbytes,
        "file": info.file,
    }
    if info.problem:
        fields["problem"] = info.problem
    if info.scheme:
        fields |= {"scheme": info.scheme, "parts": list(info.parts)}
    return fields


def listing(result: TensorList) -> Document:
    tensors = [tensor_fields(info) for info in result.tensors]
    for fields in tensors if result.stored_as else ():
        if stored := result.stored_as.get(fields["name"]):
            fields |= {"stored_as": stored.name, "transposed": stored.transposed}
    return {
        "tensors": tensors,
        "findings": plain(result.findings),
        "alternatives": plain(result.alternatives),
    }


def numbers(values: Array) -> list[Any]:
    return list(plain(dtypes.to_real(values) if values.dtype.kind == "c" else values))


def detail(result: Detail) -> Document:
    tensor = result.tensor
    fields = {
        **tensor_fields(tensor.info),
        "shape": list(tensor.shape),
        "nbytes": tensor.nbytes,
        "full_shape": list(tensor.info.shape),
        "slice": tensor.selection and str(tensor.selection),
        "stats": plain(result.stats),
        "first": numbers(result.first),
        "last": numbers(result.last),
        "findings": plain([tensor.caveat] if tensor.caveat else []),
    }
    if result.usage:
        bits = 8 * tensor.info.nbytes / tensor.info.numel if tensor.info.numel else None
        fields["quantisation"] = {
            "scheme": tensor.info.scheme,
            "bits": bits,
            "parts": plain(tensor.parts),
            **plain(result.usage),
        }
    if result.first.dtype.kind == "c":
        fields["first_complex"] = plain([(value.real, value.imag) for value in result.first.tolist()])
    return fields


def overview(result: Overview) -> Document:
    details: Document = {}
    for section in result.sections:
        if isinstance(section, Table):
            rows = [dict(zip(section.columns, row, strict=True)) for row in section.rows]
        else:
            rows = [{"name": section.title, "text": section.text}]
        details.setdefault(section.key, []).extend(rows)
    line = result.headline
    fields = {
        "format": result.files[0].format,
        "architecture": line.architecture,
        "parameters": line.parameters,
        "tensor_count": len(result.tensors),
        "nbytes": line.nbytes,
        **{
            key: getattr(result, key)
            for key in ("files", "metadata", "config", "dtypes", "modules", "tied", "findings")
        },
        "details": details,
    }
    if result.memory:
        fields |= {"memory": result.memory, "quants": result.quants}
    return dict(plain(fields))


def described(infos: Sequence[TensorInfo], details: Mapping[str, Detail | str] | None) -> list[Document]:
    def fields(info: TensorInfo) -> Document:
        found = details[info.name] if details is not None else None
        if isinstance(found, str):
            return {**tensor_fields(info), "problem": found, "stats": None, "first": None, "last": None}
        return detail(found) if found else tensor_fields(info)

    return list(map(fields, infos))
