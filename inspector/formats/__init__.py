"""From bytes to descriptors. A file is recognised by its content, never by its name."""

from collections.abc import Callable
from dataclasses import dataclass

from inspector.core.manifest import Manifest, Section
from inspector.errors import FormatError
from inspector.formats import archive, gguf, impostors, numpy, onnx, pytorch, safetensors, zipped
from inspector.sources.header import HeaderReader

_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Format:
    """`explain` tells more of the file's structure than a manifest holds; only the overview asks."""

    name: str
    recognises: Callable[[bytes], bool]
    parse: Callable[[HeaderReader], Manifest]
    explain: Callable[[HeaderReader, Manifest], list[Section]] | None = None


def _starts_with(magic: bytes) -> Callable[[bytes], bool]:
    return lambda head: head.startswith(magic)


# The longer a format's signature, the earlier it is tried.
FORMATS = (
    Format("GGUF", _starts_with(gguf.MAGIC), gguf.parse, gguf.explain),
    Format("NumPy", _starts_with(numpy.MAGIC), numpy.parse_npy),
    Format("safetensors", safetensors.recognises, safetensors.parse),
    Format("PyTorch or NumPy zip", _starts_with(archive.MAGIC), zipped.parse, zipped.explain),
    Format("PyTorch legacy", pytorch.is_pickle, pytorch.parse_pickle, pytorch.explain_pickle),
    Format("ONNX", onnx.wire.recognises, onnx.parse, onnx.explain),
)


def _recognise(reader: HeaderReader) -> Format:
    head = reader.read(0, _HEAD_BYTES)
    for candidate in FORMATS:
        if candidate.recognises(head):
            return candidate
    known = ", ".join(candidate.name for candidate in FORMATS)
    cause = impostors.explain(head) or f"is in none of the formats that can be read ({known}). Check the file."
    raise FormatError(f"{reader.name} {cause}")


def parse(reader: HeaderReader) -> Manifest:
    manifest = _recognise(reader).parse(reader)
    reader.save()
    return manifest


def explain(reader: HeaderReader, manifest: Manifest) -> list[Section]:
    describe = _recognise(reader).explain
    sections = describe(reader, manifest) if describe else []
    reader.save()
    return sections
