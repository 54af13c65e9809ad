"""From bytes to descriptors. A file is recognised by its content, never by its name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from inspector.core.manifest import Manifest, Section
from inspector.errors import FormatError
from inspector.formats import archive, gguf, impostors, in_memory, numpy, onnx, pytorch, safetensors, zipped
from inspector.formats.gguf import tokenizer as gguf_tokenizer
from inspector.formats.trainers import flax, hdf5
from inspector.sources.header import HeaderReader
from inspector.sources.in_memory import ArrayFile

_HEAD_BYTES = 4096
_TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_ZIP_SUFFIXES = (*_TORCH_SUFFIXES, ".pt2", ".jit", ".npz", ".keras")


@dataclass(frozen=True)
class Format:
    """All that the rest of the package may know of a format. `suffixes` only find its files in a folder."""

    name: str
    suffixes: tuple[str, ...]
    recognises: Callable[[bytes], bool]
    parse: Callable[[HeaderReader], Manifest]
    explain: Callable[[HeaderReader, Manifest], list[Section]] | None = None  # More structure, for the overview.
    settings: Callable[[Manifest], Mapping[str, Any]] | None = None  # transformers' keys; replaces a config beside it.
    tokenizer: Callable[[HeaderReader], Mapping[str, Any] | None] | None = None  # The fields of a `Tokenizer`.
    dialect: str = "transformers"  # Whose tensor names it uses.
    implied_head: str | None = None  # The name of a head that is tied to the embedding by being left out.
    declares_quantisation: bool = False  # A quantisation config beside it is another file's.
    holds_graph: bool = False  # Some of its tensors are the graph's constants, not weights.
    shares_storage: bool = True  # Two names for the same bytes are tied weights, not damage.


def _starts_with(magic: bytes) -> Callable[[bytes], bool]:
    return lambda head: head.startswith(magic)


def _not_alone(reader: HeaderReader) -> Manifest:
    raise FormatError(f"{reader.name} is part of a split checkpoint. Open its folder.")


# The longer a format's signature, the earlier it is tried.
FORMATS = (
    Format(
        "GGUF",
        (".gguf",),
        _starts_with(gguf.MAGIC),
        gguf.parse,
        gguf.explain,
        settings=gguf.settings,
        tokenizer=gguf_tokenizer.describe,
        dialect="gguf",
        implied_head="output.weight",
        declares_quantisation=True,
    ),
    Format("HDF5", (".h5", ".hdf5"), _starts_with(hdf5.MAGIC), hdf5.parse),
    Format("NumPy", (".npy",), _starts_with(numpy.MAGIC), numpy.parse_npy),
    Format("safetensors", (".safetensors", ".sft"), safetensors.recognises, safetensors.parse, shares_storage=False),
    Format("PyTorch or NumPy zip", _ZIP_SUFFIXES, _starts_with(archive.MAGIC), zipped.parse, zipped.explain),
    Format("PyTorch legacy", _TORCH_SUFFIXES, pytorch.is_pickle, pytorch.parse_pickle, pytorch.explain_pickle),
    Format("Flax msgpack", (".msgpack",), flax.recognises, flax.parse),
    Format(
        "ONNX", (".onnx",), onnx.wire.recognises, onnx.parse, onnx.explain, declares_quantisation=True, holds_graph=True
    ),
)
SPLIT = Format("split", (), lambda head: False, _not_alone)
"""Of every manifest that was put together from several files. `formats.split` finds and parses those."""
IN_MEMORY = Format("in memory", (), lambda head: False, in_memory.parse)


def suffixes() -> tuple[str, ...]:
    return tuple(suffix for each in FORMATS for suffix in each.suffixes)


def of(manifest: Manifest) -> Format:
    return next(each for each in (*FORMATS, SPLIT, IN_MEMORY) if each.name == manifest.parser)


def _recognise(reader: HeaderReader) -> Format:
    if isinstance(reader.file, ArrayFile):
        return IN_MEMORY
    head = reader.read(0, _HEAD_BYTES)
    for candidate in FORMATS:
        if candidate.recognises(head):
            return candidate
    known = ", ".join(candidate.name for candidate in FORMATS)
    cause = impostors.explain(head) or f"is in none of the formats that can be read ({known}). Check the file."
    raise FormatError(f"{reader.name} {cause}")


def parse(reader: HeaderReader) -> Manifest:
    found = _recognise(reader)
    manifest = replace(found.parse(reader), parser=found.name)
    reader.save()
    return manifest


def explain(reader: HeaderReader, manifest: Manifest) -> list[Section]:
    describe = of(manifest).explain
    sections = describe(reader, manifest) if describe else []
    reader.save()
    return sections
