"""GGUF, versions 1 to 3, in either byte order."""

import math
from typing import Any

from inspector.core import limits, words
from inspector.core.manifest import Entry, Manifest, Section, Text
from inspector.core.mends import REPACK
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.checks import TRAILING_BYTES
from inspector.formats.cursor import EndOfFileError
from inspector.formats.gguf.blocks import dtype_of
from inspector.formats.gguf.fields import Fields, Metadata
from inspector.sources.header import HeaderReader

MAGIC = b"GGUF"
_TEMPLATE = "tokenizer.chat_template"
_SETTINGS = {
    "num_hidden_layers": "{}.block_count",
    "hidden_size": "{}.embedding_length",
    "intermediate_size": "{}.feed_forward_length",
    "num_attention_heads": "{}.attention.head_count",
    "num_key_value_heads": "{}.attention.head_count_kv",
    "head_dim": "{}.attention.key_length",
    "model_type": "general.architecture",
    "pad_token_id": "tokenizer.ggml.padding_token_id",
    "base_model_name_or_path": "general.base_model.0.repo_url",
}


def parse(reader: HeaderReader) -> Manifest:
    file = reader.name
    try:
        fields = Fields(reader)
        tensors = fields.length()
        limits.enforce(file, "tensors", tensors, limits.TENSORS)
        pairs = list(fields.pairs())
        infos = [_tensor_info(fields) for _ in range(tensors)]
    except EndOfFileError:
        raise FormatError(
            f"{file} is truncated or damaged: its header goes on past its {words.size(reader.size)}. Download it again."
        ) from None
    metadata = dict(pairs)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise FormatError(f"{file} gives an alignment that is not a power of two. Convert the model again.")
    start = -(-fields.cursor.position // alignment) * alignment
    entries = [_entry(file, start, fields.big_endian, *info) for info in infos]
    findings = [
        *checks.repeated(file, "metadata key", [key for key, _ in pairs]),
        *checks.repeated(file, "tensor name", [entry.name for entry in entries]),
        *checks.unreadable(entries),
        *checks.overlaps(entries),
    ]
    end = max((entry.offset + entry.nbytes for entry in entries), default=start)
    if reader.size - end >= alignment and not any(entry.problem for entry in entries):
        message = f"{file} has {reader.size - end:,} trailing bytes after its last tensor."
        findings.append(TRAILING_BYTES.found(message, mend=REPACK))
    entries, truncation = checks.mark_truncated(checks.uniquely_named(entries), file, reader.size)
    metadata = {"GGUF.version": fields.version, "GGUF.byte_order": "big" if fields.big_endian else "little", **metadata}
    return Manifest(
        "gguf",
        file,
        reader.size,
        tuple(entries),
        Metadata(metadata, fields.types, fields.spans),
        (*truncation, *findings),
    )


def _tensor_info(fields: Fields) -> tuple[str, tuple[int, ...], int, int]:
    name, rank = fields.string(), fields.number("I")
    limits.enforce(fields.cursor.reader.name, "axes for one tensor", rank, limits.RANK)
    return name, tuple(fields.length() for _ in range(rank))[::-1], fields.number("I"), fields.number("Q")


def _entry(file: str, start: int, big: bool, name: str, shape: tuple[int, ...], type_id: int, offset: int) -> Entry:
    dtype = dtype_of(type_id, big)
    if not checks.is_shape(shape):
        return Entry(name, dtype, (), file, start, 0, problem="its shape is past the limit. Download the file again.")
    if dtype.kind == "unknown":
        problem = f"its block type ({dtype}) is unknown. Updating the gguf package may help."
        return Entry(name, dtype, shape, file, start + offset, 0, problem=problem)
    ragged = (shape[-1] if shape else 1) % dtype.block_values
    why = f"its rows are not whole {dtype} blocks. Convert the model again." if ragged else None
    return Entry(name, dtype, shape, file, start + offset, dtype.nbytes(math.prod(shape)), big_endian=big, problem=why)


def settings(manifest: Manifest) -> dict[str, Any]:
    metadata = manifest.metadata
    keys = {ours: theirs.format(metadata.get("general.architecture")) for ours, theirs in _SETTINGS.items()}
    return {ours: metadata[theirs] for ours, theirs in keys.items() if theirs in metadata}


def explain(reader: HeaderReader, manifest: Manifest) -> list[Section]:
    return [
        Text(key.removeprefix("tokenizer."), f"Chat template {key.removeprefix(_TEMPLATE).lstrip('.')}".strip(), value)
        for key, value in manifest.metadata.items()
        if key.startswith(_TEMPLATE) and isinstance(value, str)
    ]
