"""`--set` and `--unset` on a GGUF's metadata."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inspector.errors import UsageError
from inspector.formats.gguf.fields import Metadata
from inspector.formats.gguf.header import ARRAY_OF, SCALAR_TYPES, Encoding
from inspector.models import families
from inspector.models.llama_cpp import gguf_keys
from inspector.operations.convert import edits
from inspector.operations.convert.edits import Edit, shown
from inspector.operations.convert.plan import Change

ALIGNMENT = "general.alignment"
_ALIGNMENTS = [1 << power for power in range(5, 21)]
"""The format allows less, but llama.cpp aborts on tensors that are not aligned to 32 bytes."""
_TEMPLATE = "tokenizer.chat_template"
_GENERAL_TYPES = {
    **{f"general.sampling.{name}": "i32" for name in ("top_k", "penalty_last_n", "mirostat")},
    **dict.fromkeys(("general.tags", "general.languages"), "array of string"),
    **dict.fromkeys(("general.quantization_version", "general.base_model.count", "general.dataset.count"), "u32"),
    "general.sampling.sequence": "string",
}


@dataclass(frozen=True)
class Keys:
    """`pairs` are as they will be stored. `values` and `types` say the same, decoded."""

    encoding: Encoding
    pairs: Mapping[str, bytes]
    values: Mapping[str, Any]
    types: Mapping[str, str]
    changes: tuple[Change, ...] = ()

    @classmethod
    def of(cls, encoding: Encoding, pairs: Mapping[str, bytes], metadata: Metadata) -> "Keys":
        return cls(encoding, pairs, {key: metadata[key] for key in pairs}, metadata.types)

    def noting(self, kind: str, message: str) -> "Keys":
        return replace(self, changes=(*self.changes, Change(kind, message)))

    def without(self, key: str) -> "Keys":
        pairs = {name: pair for name, pair in self.pairs.items() if name != key}
        return replace(self, pairs=pairs, values={name: self.values[name] for name in pairs})


def apply(keys: Keys, asked: Sequence[Edit], kind_of_change: str = "set") -> Keys:
    for edit in asked:
        key = edit.key
        if edit.file or key.startswith(("split.", "GGUF.")):
            why = f"has no {edit.file}" if edit.file else f"gets its {key} from how it is stored"
            raise UsageError(f"A GGUF {why}. `info` lists the keys that can be set.")
        if key not in keys.pairs:
            edits.refuse_unknown(edit, "The GGUF", _meant(key, keys))
        old = _shown(keys, key) if key in keys.pairs else None
        if edit.removes:
            keys = keys.without(key).noting(kind_of_change, f"Removed {key}; it was {old}.")
            continue
        keys = _with(keys, edit)
        new = _shown(keys, key)
        message = f"Set {key} to {new}; it was {old}." if old else f"Added the new key {key}, as {new}."
        keys = keys.noting(kind_of_change, message)
    return keys


def _shown(keys: Keys, key: str) -> str:
    value, kind = keys.values[key], keys.types[key]
    return f"{shown(np.float32(value) if kind == 'f32' else value)} ({kind})"


def _with(keys: Keys, edit: Edit) -> Keys:
    key = edit.key
    kind = keys.types[key] if key in keys.pairs else _usual_type(key, keys)
    if edit.kind:
        kind = ARRAY_OF + edit.kind[:-2] if edit.kind.endswith("[]") else edit.kind
    value = edit.value if kind == "string" else edit.parsed()
    if kind == "u32" and not edit.kind and isinstance(value, list) and key.endswith(gguf_keys.PER_LAYER):
        kind = ARRAY_OF + kind
    kind = kind or _inferred_type(value)
    item = kind.removeprefix(ARRAY_OF)
    if item not in SCALAR_TYPES:
        raise UsageError(f"Cannot write {key} as {kind}. The types are {', '.join(SCALAR_TYPES)}, and TYPE[].")
    try:
        if (item != kind) != isinstance(value, list):
            raise ValueError
        value = _as(item, value) if item == kind else [_as(item, each) for each in value]
        pair = keys.encoding.pair(key, kind, value)
    except (ValueError, OverflowError, struct.error):
        fitting = f"a value that fits, an array as JSON, or another type as in {key}:f32=VALUE"
        raise UsageError(
            f"{key} has the type {kind}, which cannot hold {shown(value)}. "
            f"Write {'true or false' if kind == 'bool' else fitting}."
        ) from None
    if key == ALIGNMENT and (kind != "u32" or value not in _ALIGNMENTS):
        raise UsageError(f"{key} must be a u32 and a power of two, from {_ALIGNMENTS[0]} to {_ALIGNMENTS[-1]:,}.")
    pairs, values = {**keys.pairs, key: pair}, {**keys.values, key: value}
    return replace(keys, pairs=pairs, values=values, types={**keys.types, key: kind})


def _as(kind: str, value: Any) -> Any:
    """Raises `ValueError` rather than change what the value says."""
    if type(value) is {"string": str, "bool": bool}.get(kind):
        return value
    if type(value) in (int, float):
        if kind[0] in "ui" and value == int(value):
            return int(value)
        if kind == "f64" or (kind == "f32" and (value == 0 or struct.unpack("<f", struct.pack("<f", value))[0])):
            return float(value)
    raise ValueError


def _usual_type(key: str, keys: Keys) -> str | None:
    """llama.cpp converts no types, so a key that it knows gets the one that it reads."""
    architecture = str(keys.values.get("general.architecture"))
    family = families.of(architecture)
    wanted = gguf_keys.types(architecture, family.gguf_needs if family.gguf == architecture else None)
    if kind := (wanted | _GENERAL_TYPES).get(key):
        return kind
    if key.startswith("general.sampling."):
        return "f32"
    is_known_text = key.startswith("general.") and key in _known_keys(architecture)
    return "string" if is_known_text or key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.") else None


def _inferred_type(value: Any) -> str:
    if isinstance(value, list):
        kinds = {_inferred_type(each).replace("u32", "i32") for each in value}
        return ARRAY_OF + next((kind for kind in ("f32", "i64") if kind in kinds), min(kinds, default="string"))
    if type(value) is int:
        return "u32" if 0 <= value < 2**32 else "i32" if -(2**31) <= value < 0 else "i64"
    return {bool: "bool", float: "f32"}.get(type(value), "string")


def _meant(key: str, keys: Keys) -> list[str]:
    architecture = str(keys.values.get("general.architecture"))
    known = _known_keys(architecture)
    if key in known or key.startswith(f"{_TEMPLATE}."):
        return []
    # A key without its start, or under another architecture's name.
    ending = key.partition(".")[2]
    moved = [each for each in (*keys.pairs, *known) if each.endswith(f".{key}") or each == f"{architecture}.{ending}"]
    return moved or edits.alike(key, keys.pairs) or edits.alike(key, known)


def _known_keys(architecture: str) -> list[str]:
    import gguf

    def constants(holder: type) -> Iterator[str]:
        for name, value in vars(holder).items():
            if isinstance(value, type):
                yield from constants(value)
            elif name.isupper() and isinstance(value, str):
                yield value

    patterns = [each.replace("{arch}", architecture) for each in constants(gguf.Keys)]
    return list(dict.fromkeys(each.replace("{id}", str(number)) for each in patterns for number in range(10)))
