"""A shard index, made from what the shards' headers say."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import words
from inspector.errors import FormatError
from inspector.operations.convert.plan import Change, json_bytes
from inspector.sources.documents import parse_object


def indexes(checkpoint: Checkpoint) -> tuple[dict[str, bytes], list[Change]]:
    """Those that differ from the stored ones, by their paths. A pipeline has one for each sharded model."""
    files, changes = {}, []
    sets, manifests = checkpoint.catalog.sets, checkpoint.files.manifests
    for weights in dict.fromkeys(sets.values()):
        own = [manifest for manifest in manifests if sets[manifest.file] == weights]
        if not weights.index and len(own) == 1:
            continue
        path = weights.index or posixpath.join(weights.folder, f"{weights.plain_name}.index.json")
        stored = checkpoint.files.read(path)
        old = _readable(path, stored)
        entries = [(each.file, entry) for each in own for entry in each.entries]
        homes = {
            entry.name.removeprefix(weights.prefix): posixpath.relpath(f"/{file}", f"/{posixpath.dirname(path)}")
            for file, entry in entries
        }
        metadata = {**_object(old, "metadata"), "total_size": sum(entry.nbytes for _, entry in entries)}
        content = json_bytes({**old, "metadata": metadata, "weight_map": dict(sorted(homes.items()))})
        details = tuple(_differences(_object(old, "weight_map"), homes))
        if (
            details
            or "metadata" not in old
            or not (stored or b"").lstrip().startswith(b"{")
            or b"\0" in (stored or b"")
        ):
            how = (
                f"changing {words.plural(len(details), 'entry', 'entries')}" if details else "as transformers reads it"
            )
            files[path] = content
            changes.append(Change("fix", f"Wrote {path} from the shards' headers, {how}.", details))
    return files, changes


def _readable(path: str, data: bytes | None) -> dict[str, Any]:
    with suppress(FormatError):
        return parse_object(path, data or b"")
    return {}


def _object(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := document.get(key), dict) else {}


def _differences(old: Mapping[str, Any], new: Mapping[str, str]) -> Iterator[str]:
    for name in sorted({*old, *new}):
        if old.get(name) != new.get(name):
            yield f"{name}: {old.get(name, 'not listed')} → {new.get(name, 'not listed')}"
