"""From bytes to descriptors. A file is recognised by its content, never by its name."""

from collections.abc import Callable
from dataclasses import dataclass

from inspector.errors import FormatError
from inspector.formats import impostors, safetensors
from inspector.manifest import Manifest
from inspector.sources.header import HeaderReader

_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Format:
    name: str
    recognises: Callable[[bytes], bool]
    parse: Callable[[HeaderReader], Manifest]


FORMATS = (Format("safetensors", safetensors.recognises, safetensors.parse),)


def parse(reader: HeaderReader) -> Manifest:
    head = reader.read(0, _HEAD_BYTES)
    for candidate in FORMATS:
        if candidate.recognises(head):
            manifest = candidate.parse(reader)
            reader.save()
            return manifest
    known = ", ".join(candidate.name for candidate in FORMATS)
    cause = impostors.explain(head) or f"is in none of the formats that can be read ({known}). Check the file."
    raise FormatError(f"{reader.name} {cause}")
