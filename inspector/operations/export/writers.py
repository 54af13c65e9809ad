"""Tensors to `.pt`, `.safetensors` and `.npy`, in flat memory."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.core import dtypes, words
from inspector.core.atomic import atomic_write, refuse_existing
from inspector.core.job import Job
from inspector.core.torch_types import torch_form
from inspector.errors import OutputError
from inspector.operations.export import pt
from inspector.operations.export.origin import refuse_origin
from inspector.operations.export.stream import row_major_bytes
from inspector.sources.access import Access

_UNFIT_FOR_SAFETENSORS = re.compile(r"\A__metadata__\Z|[\ud800-\udfff]")
"""The format keeps one name for itself, and its names must be valid UTF-8."""


@dataclass(frozen=True)
class Exported:
    path: Path
    nbytes: int
    tensors: tuple[str, ...]
    notes: tuple[str, ...]


def _write_safetensors(file: BinaryIO, tensors: Sequence[Tensor], keyed: bool) -> None:
    forms = {tensor: torch_form(tensor.full.dtype, tensor.shape).stored for tensor in tensors}
    if any(stored.name == "C128" for stored in forms.values()):
        raise OutputError("safetensors has no 128-bit complex type. Export to .pt or .npy.")
    if unfit := [tensor.name for tensor in tensors if _UNFIT_FOR_SAFETENSORS.search(tensor.name)]:
        raise OutputError(f"safetensors cannot hold a tensor named {unfit[0]}. Export to .pt or .npy.")
    # Widest first, as the library writes them, so that every tensor is aligned.
    ordered = sorted(tensors, key=lambda tensor: -forms[tensor].bits)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in ordered:
        start, end = end, end + forms[tensor].nbytes(tensor.count)
        header[tensor.name] = {"dtype": forms[tensor].name, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for tensor in ordered:
        file.writelines(row_major_bytes(tensor, forms[tensor]))


def _write_npy(file: BinaryIO, tensors: Sequence[Tensor], keyed: bool) -> None:
    if len(tensors) > 1:
        raise OutputError(f"A .npy file holds one tensor, but {len(tensors):,} match. Export to .safetensors or .pt.")
    stored = dtypes.builtin(tensors[0].full.dtype)
    header = {"descr": stored.numpy.str, "fortran_order": False, "shape": tensors[0].shape}
    np.lib.format.write_array_header_1_0(file, header)
    file.writelines(row_major_bytes(tensors[0], stored))


_WRITERS = {".pt": pt.write, ".pth": pt.write, ".safetensors": _write_safetensors, ".npy": _write_npy}


def check_destination(path: Path, force: bool) -> None:
    """Fail before anything is read."""
    if path.suffix.lower() not in _WRITERS:
        raise OutputError(f"Cannot tell the format from the name {path.name}. End it in .pt, .safetensors or .npy.")
    refuse_existing(path, force)


def _named(tensors: Mapping[Any, Any]) -> list[Tensor]:
    """Each under its key. Arrays become lazy tensors, so that they too are written a chunk at a time."""
    if isinstance(tensors, Checkpoint):
        return list(tensors.values())
    from inspector.models.live import arrays, modules

    if others := [key for key, value in tensors.items() if not (isinstance(value, Mapping) or hasattr(value, "shape"))]:
        raise OutputError(f"{others[0]} is no tensor or array, so it cannot be saved. Leave it out.")
    found = arrays.by_name(tensors)
    if live := {name: each for name, each in found.items() if not isinstance(each, Tensor)}:
        job = Job()
        found |= Checkpoint.open(modules.source_of(live, job), Access(), job, raw=True)
    return [replace(tensor, info=tensor.info._replace(name=name)) for name, tensor in found.items()]


def save(
    tensors: Tensor | Sequence[Tensor] | Mapping[str, Any], path: str | os.PathLike[str], *, force: bool = False
) -> Exported:
    """In a `.pt` file one tensor is saved plain, and a sequence or a mapping as a dict by name."""
    path = Path(path).expanduser()
    check_destination(path, force)
    if isinstance(tensors, Mapping):
        tensors = _named(tensors)
    chosen = [tensors] if isinstance(tensors, Tensor) else list(tensors) if isinstance(tensors, Iterable) else [tensors]
    if not all(isinstance(each, Tensor) for each in chosen):
        raise OutputError('Arrays need names to be saved. Pass a mapping, such as {"weight": array} or a state_dict().')
    if not chosen or len({tensor.name for tensor in chosen}) < len(chosen):
        raise OutputError("An export needs at least one tensor, and each under its own name.")
    refuse_origin(path, chosen)
    total, suffix = sum(tensor.nbytes for tensor in chosen), path.suffix.lower()
    label = chosen[0].name if len(chosen) == 1 else words.plural(len(chosen), "tensor")
    with (
        chosen[0].job.phase(f"Exporting {words.size(total)} of {label}", total),
        atomic_write(path, force=force) as file,
    ):
        _WRITERS[suffix](file, chosen, not isinstance(tensors, Tensor))
    notes = dict.fromkeys(note for tensor in chosen if (note := _widening(tensor, suffix)))
    return Exported(path, path.stat().st_size, tuple(tensor.name for tensor in chosen), tuple(notes))


def _written_as(tensor: Tensor, suffix: str) -> dtypes.DType:
    dtype = tensor.full.dtype
    return dtypes.builtin(dtype) if suffix == ".npy" else torch_form(dtype, tensor.shape).stored


def size(tensor: Tensor, suffix: str) -> int:
    """Of the values in an export. A quantised weight comes out several times larger than it is stored."""
    return _written_as(tensor, suffix).nbytes(tensor.count)


def _widening(tensor: Tensor, suffix: str) -> str | None:
    dtype, stored = tensor.full.dtype, _written_as(tensor, suffix)
    return None if stored == dtype else f"{dtype} was written as {stored}, which holds its values exactly."


def file_name(*parts: str, suffix: str) -> str:
    """A name that is safe on every system, from text that may come from anywhere."""
    cleaned = [re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "_", part).strip("._-")[-100:] for part in parts]
    return ("__".join(filter(None, cleaned))[:200] or "tensor") + suffix
